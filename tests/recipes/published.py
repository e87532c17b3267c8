"""Tiny copies of the layouts that each dataset's own instructions describe.

Most are the layout that the recipe names, with its files moved.
"""

import base64
import json
import shutil

from tests.datasets import region_files
from tests.io.containers import write_tsv
from tests.recipes import test_image_text as image_text
from tests.recipes import test_regions as regions
from tests.recipes import test_video as video
from tests.recipes.test_image_text import TEXTS, jpeg, write


def move(root, places):
    """Move files or folders, and remove the folders that this empties."""
    for old, new in places.items():
        (root / new).parent.mkdir(parents=True, exist_ok=True)
        (root / old).rename(root / new)
    for folder in sorted(filter(lambda path: path.is_dir(), root.rglob("*")), reverse=True):
        if not any(folder.iterdir()):
            folder.rmdir()


def coco(root):
    """As its archives unpack."""
    names = [f"captions_{split}2017.json" for split in ("train", "val")]
    move(root, {f"coco/{name}": f"coco/annotations/{name}" for name in names})


def coco_api(root):
    """The README of cocodataset/cocoapi."""
    coco(root)
    move(root, {f"coco/{split}2017": f"coco/images/{split}2017" for split in ("train", "val")})


def img2dataset(root):
    """dataset_examples/cc3m.md of rom1504/img2dataset."""
    shutil.rmtree(root / "cc3m/val")
    move(root, {f"cc3m/train/{number:05}.tar": f"cc3m/{number:05}.tar" for number in range(2)})
    for number in range(2):
        write(root / f"cc3m/{number:05}.parquet", b"")
        write(root / f"cc3m/{number:05}_stats.json", "{}")


def cc3m_on_the_hub(root):
    """pixparse/cc3m-wds, where the two splits share a folder."""
    names = {"train": "train", "val": "validation"}
    shards = [(file.parent.name, file.name) for file in root.glob("cc3m/*/*.tar")]
    move(root, {f"cc3m/{split}/{name}": f"cc3m/cc3m-{names[split]}-{name[1:]}" for split, name in shards})


def lavender(root):
    """The README of microsoft/LAVENDER."""
    names = [file.name for file in (root / "lavender").iterdir()]
    renamed = {name: name.replace("2.5m", "2.5").replace("train_0", "train_1") for name in names}
    move(root, {f"lavender/{old}": f"lavender/{new}" for old, new in renamed.items()})


def lavender_cc3m(root):
    """The same README."""
    shutil.rmtree(root / "lavender")
    (root / "lavender").mkdir()
    rows = [[str(i), base64.b64encode(jpeg(i)).decode()] for i in range(4)]
    for part, held in {"train_1": rows[:2], "train_2": rows[2:], "val": rows}.items():
        write_tsv(root / f"lavender/cc3m_{part}.tsv", held)
    captions = {i: [" ".join([text] * 5)] for i, text in enumerate(TEXTS)}
    write(root / "lavender/txt_cc3m.json", json.dumps({"train": captions, "val": captions}))


def clip4clip(root):
    """The README of ArrowLuo/CLIP4Clip. The list of ids leaves out a video, and crosses the JSON's splits."""
    (root / "msrvtt/train.csv").unlink()
    ids = [f"video{i}" for i in range(5)]
    videos = [{"video_id": name, "split": "train" if i < 2 else "test"} for i, name in enumerate(ids)]
    sentences = [{"sen_id": i, "video_id": name, "caption": TEXTS[i % 4]} for i, name in enumerate(ids)]
    write(root / "msrvtt/MSRVTT_data.json", json.dumps({"videos": videos, "sentences": sentences}))
    write(root / "msrvtt/MSRVTT_train.9k.csv", "\n".join(["video_id", *ids[:4], ""]))
    move(root, {"msrvtt/videos": "msrvtt/MSRVTT_Videos"})


def clip4clip_unzipped(root):
    """msrvtt_data.zip and the videos' MSRVTT.zip, as they unpack."""
    clip4clip(root)
    move(root, {"msrvtt": "msrvtt_data", "msrvtt_data/MSRVTT_Videos": "MSRVTT/videos/all"})


def nvvl(root):
    """examples/pytorch_superres/README.md of NVIDIA/nvvl."""
    move(root, {"nvvl/videos": "nvvl/720p/scenes", "nvvl/frames": "nvvl/720p/frames"})
    write(root / "nvvl/orig/scenes/train/a.mp4", "not transcoded")


def refer(root):
    """refer.py of lichengunc/refer."""
    move(root, {"coco/train2014": "images/mscoco/images/train2014"})


def graph_rcnn(root):
    """The README of jwyang/graph-rcnn.pytorch."""
    move(root, {f"vg/{name}": f"vg_bm/{name}" for name in ("VG-SGG.h5", "VG-SGG-dicts.json", "imdb_1024.h5")})


def uni_perceiver(root):
    """data/prepare_data.md of fundamentalvision/Uni-Perceiver, beside other copies of COCO and VG."""
    names = [f"captions_{split}.json" for split in ("train113k", "val5k", "test5k")]
    places = {f"coco/{name}": f"mscoco_dataset/new_annotations/{name}" for name in names} | {
        "coco/val2014": "mscoco_dataset/coco_origin/val2014",
        "flickr30k/images": "flickr30k_images/flickr30k_images/flickr30k_images",
        "vg/vg_captions_128filter.json": "visual_genome/annotations/vg_captions_128filter.json",
        "vg/VG_100K": "visual_genome/images/VG_100K",
        "sbu/subcaption.json": "sbucaption/annotations/subcaption.json",
        "sbu/images": "sbucaption/images",
        "cc12m": "c12m",
        "bookswiki": "bert_pretrain_data/bookswiki",
    }
    move(root, places)
    for other in ("coco/train2017/9.jpg", "vg/VG-SGG.h5"):
        write(root / other, b"")


def uni_perceiver_as_drawn(root):
    """The trees in that file: Flickr30k in COCO's format, another name for SBU's file, and CC3M unpacked."""
    uni_perceiver(root)
    move(root, {"sbucaption/annotations/subcaption.json": "sbucaption/annotations/sbucaptions.json"})
    shutil.unpack_archive(archive := root / "cc3m/train_image.zip", root / "cc3m/train_image")
    archive.unlink()
    for file in list((root / "flickr30k").iterdir()):
        entries = [json.loads(line) for line in file.read_text().splitlines()]
        images = [{"id": entry["id"], "filename": entry["img_path"]} for entry in entries]
        pairs = enumerate((entry["id"], text) for entry in entries for text in entry["sentences"])
        texts = [{"id": number, "image_id": image, "caption": text} for number, (image, text) in pairs]
        document = json.dumps({"images": images, "annotations": texts})
        write(root / f"flickr30k/captions_{file.name.split('_')[3]}.json", document)
        file.unlink()


def as_root(publish, folder):
    """The same layout, for one who points DATA_ROOT at the `folder` itself."""

    def lay_out(root):
        publish(root)
        move(root, {f"{folder}/{path.name}": path.name for path in (root / folder).iterdir()})

    lay_out.__name__ = f"{publish.__name__}_as_root"
    return lay_out


def unchanged(root):
    """The recipe names the published layout."""


def draw_coco_mini(root):
    image_text.draw_coco(root, "coco-mini", "coco-mini/annotations", ("train2017", "val2017", "extra"))
    write(root / "wikitext-2/valid.txt", "\n".join(" ".join([text] * 5) for text in TEXTS))


def draw_four_tasks(root):
    draw_coco_mini(root)
    scenes = region_files.scenes(2)
    region_files.write_images(root / "vg-scene-graphs/images", scenes)
    graph = {"height": 64, "width": 128, "bboxes": scenes[0].boxes, "labels": scenes[0].labels}
    graph["relations"] = [[a, predicate, b] for a, b, predicate in scenes[0].relations]
    entries = [{"data_path": f"{scene.image_id}.jpg", "annotation": graph} for scene in scenes]
    write(root / "vg-scene-graphs/scene-graph-annotations.json", json.dumps(entries))


def draw_vg150(root):
    region_files.write_visual_genome_h5(root / "vg", regions.VG_SCENES, attributes=True)


LAYOUTS = {
    "clip_webdataset": (image_text.draw_clip_webdataset, [img2dataset, cc3m_on_the_hub]),
    "coco": (image_text.draw_coco, [coco, coco_api]),
    "coco_mini": (draw_coco_mini, [unchanged]),
    "four_tasks_mini": (draw_four_tasks, [unchanged]),
    "gqa": (regions.draw_gqa, [unchanged]),
    "lavender": (video.draw_lavender, [lavender, as_root(lavender, "lavender")]),
    "lavender_pretrain": (
        image_text.draw_lavender_pretrain,
        [lavender_cc3m, as_root(lavender_cc3m, "lavender")],
    ),
    "lavender_qa": (video.draw_lavender_qa, [unchanged, as_root(unchanged, "lavender")]),
    "msrvtt_retrieval": (video.draw_msrvtt, [clip4clip, clip4clip_unzipped, as_root(clip4clip, "msrvtt")]),
    "nvvl_super_resolution": (video.draw_nvvl, [nvvl, as_root(nvvl, "nvvl")]),
    "refcoco": (regions.draw_refcoco, [refer]),
    "uni_perceiver": (image_text.draw_uni_perceiver, [uni_perceiver, uni_perceiver_as_drawn]),
    "vcr": (regions.draw_vcr, [unchanged]),
    "vg150_graph_rcnn": (regions.draw_graph_rcnn, [graph_rcnn]),
    "vg150_sgb": (draw_vg150, [unchanged]),
}
"""For each recipe that trains: what draws the layout that it names, and what makes published ones of it."""
