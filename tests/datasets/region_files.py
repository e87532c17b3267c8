"""Writers that lay out scenes as the real files of each region format, and return its options."""

import json
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import numpy as np
from PIL import Image, ImageDraw

CLASSES = ["cup", "desk", "person"]
PREDICATES = ["on", "to the left of", "to the right of"]
ATTRIBUTES = ["red", "tall"]
COLOURS = {"cup": (230, 30, 30), "desk": (30, 200, 30), "person": (30, 30, 230)}


@dataclass
class Scene:
    image_id: int
    size: tuple = (64, 128)  # height, width
    boxes: list = field(default_factory=lambda: [(8, 8, 40, 32), (16, 24, 64, 56), (80, 4, 120, 60)])
    labels: list = field(default_factory=lambda: list(CLASSES))
    relations: list = field(default_factory=lambda: [(0, 1, "on"), (1, 2, "to the left of")])
    split: str = "train"

    def objects(self):
        """Each object's number, its id in the file, its class, and its x, y, width and height."""
        for i, (label, (x1, y1, x2, y2)) in enumerate(zip(self.labels, self.boxes, strict=True)):
            yield i, self.object_id(i), label, [x1, y1, x2 - x1, y2 - y1]

    def object_id(self, number):
        return self.image_id * 100 + number

    def draw(self):
        image = Image.new("RGB", self.size[::-1], "white")
        for label, (x1, y1, x2, y2) in zip(self.labels, self.boxes, strict=True):
            ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), COLOURS.get(label, "black"))
        return image


def scenes(count, split="train", first_id=10):
    return [Scene(first_id + i, split=split) for i in range(count)]


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return str(path)


def write_images(folder, scenes, pattern="{}.jpg"):
    folder.mkdir(parents=True, exist_ok=True)
    for scene in scenes:
        scene.draw().save(folder / pattern.format(scene.image_id), quality=95)
    return str(folder)


def write_image_data(folder, scenes):
    entries = [{"image_id": s.image_id, "height": s.size[0], "width": s.size[1]} for s in scenes]
    return write_json(folder / "image_data.json", entries)


def write_visual_genome_h5(folder: Path, scenes, attributes=False):
    """Scenes of the split "test" get the code 2, and all others 0."""
    images = write_images(folder / "VG_100K", scenes)
    names = ["split", "boxes_1024", "labels", "relationships", "predicates"]
    names += [f"img_to_{end}_{kind}" for end in ("first", "last") for kind in ("box", "rel")]
    arrays = {name: [] for name in names}
    for scene in scenes:
        first_box, first_relation = len(arrays["labels"]), len(arrays["predicates"])
        arrays["split"].append(2 if scene.split == "test" else 0)
        for _, _, label, box in scene.objects():
            x, y, w, h = (round(value * 1024 / max(scene.size)) for value in box)
            arrays["boxes_1024"].append([x + w // 2, y + h // 2, w, h])
            arrays["labels"].append([CLASSES.index(label) + 1])
        for subject, target, predicate in scene.relations:
            arrays["relationships"].append([first_box + subject, first_box + target])
            arrays["predicates"].append([PREDICATES.index(predicate) + 1])
        for kind, first, items in (("box", first_box, scene.boxes), ("rel", first_relation, scene.relations)):
            arrays[f"img_to_first_{kind}"].append(first if items else -1)
            arrays[f"img_to_last_{kind}"].append(first + len(items) - 1 if items else -1)
    tables = {"label": CLASSES, "predicate": PREDICATES}
    if attributes:
        arrays["attributes"] = [[1 if label == [1] else 0] + [0] * 9 for label in arrays["labels"]]
        tables["attribute"] = ATTRIBUTES
    suffix = "-with-attri" if attributes else ""
    with h5py.File(graphs := folder / f"VG-SGG{suffix}.h5", "w") as file:
        for name, values in arrays.items():
            file[name] = np.array(values, np.int32)
    dicts = {}
    for kind, listed in tables.items():
        dicts[f"{kind}_to_idx"] = {name: i for i, name in enumerate(listed, 1)}
        dicts[f"idx_to_{kind}"] = {str(i): name for i, name in enumerate(listed, 1)}
    return {
        "graphs": str(graphs),
        "dicts": write_json(folder / f"VG-SGG-dicts{suffix}.json", dicts),
        "image_data": write_image_data(folder, scenes),
        "image_root": images,
    }


def write_imdb(folder: Path, scenes):
    """The path of an `imdb_1024.h5`."""
    sizes = np.array([[round(side * 1024 / max(s.size)) for side in s.size] for s in scenes], np.int32)
    with h5py.File(path := folder / "imdb_1024.h5", "w") as file:
        images = file.create_dataset("images", (len(scenes), 3, 1024, 1024), np.uint8)
        for row, (scene, (height, width)) in enumerate(zip(scenes, sizes, strict=True)):
            rgb = np.asarray(scene.draw().resize((width, height), Image.Resampling.NEAREST))
            images[row, :, :height, :width] = rgb[:, :, ::-1].transpose(2, 0, 1)
        file["image_heights"], file["image_widths"] = sizes.T
        file["image_ids"] = np.array([scene.image_id for scene in scenes], np.int32)
    return str(path)


def write_visual_genome_json(folder: Path, scenes, name="scene_graphs.json"):
    """`name` also chooses the form: relationships.json, region_descriptions.json, or else scene graphs."""
    entries = []
    for scene in scenes:
        objects, regions, relationships = [], [], []
        for _, object_id, label, (x, y, w, h) in scene.objects():
            objects.append({"object_id": object_id, "names": [label], "x": x, "y": y, "w": w, "h": h})
            objects[-1].update({"attributes": ["Red "]} if label == "cup" else {})
            regions.append({"region_id": object_id, "phrase": f"a {label}", "x": x, "y": y})
            regions[-1].update(width=w, height=h)
        for number, (subject, target, predicate) in enumerate(scene.relations):
            if name == "relationships.json":
                ends = {"subject": objects[subject], "object": objects[target]}
            else:
                ends = {"subject_id": scene.object_id(subject), "object_id": scene.object_id(target)}
            relationships.append({"relationship_id": number, "predicate": predicate.upper(), **ends})
        graph = {"image_id": scene.image_id, "relationships": relationships}
        forms = {"region_descriptions.json": {"id": scene.image_id, "regions": regions}}
        forms["relationships.json"] = graph
        entries.append(forms.get(name, {**graph, "objects": objects}))
    return {
        "annotations": write_json(folder / name, entries),
        "image_root": write_images(folder / "VG_100K", scenes),
        "image_data": write_image_data(folder, scenes),
    }


def write_gqa(folder: Path, scenes, name="train_sceneGraphs.json"):
    document = {}
    for scene in scenes:
        objects = {}
        for number, object_id, label, box in scene.objects():
            own = [(target, predicate) for subject, target, predicate in scene.relations if subject == number]
            objects[str(object_id)] = {
                "name": label,
                **dict(zip("xywh", box, strict=True)),
                "attributes": ["red"] if label == "cup" else [],
                "relations": [{"name": name, "object": str(scene.object_id(to))} for to, name in own],
            }
        document[str(scene.image_id)] = {"height": scene.size[0], "width": scene.size[1], "objects": objects}
    annotations = write_json(folder / name, document)
    return {"annotations": annotations, "image_root": write_images(folder / "images", scenes)}


COCO_NAME = "COCO_train2014_{:012}.jpg"


def write_coco_instances(folder: Path, scenes, name="instances.json"):
    """As in COCO, the category ids have gaps."""
    ids = {label: 3 * i + 1 for i, label in enumerate(CLASSES)}
    images, annotations = [], []
    for scene in scenes:
        images.append({"id": scene.image_id, "file_name": COCO_NAME.format(scene.image_id)})
        images[-1].update(height=scene.size[0], width=scene.size[1])
        annotations += [
            {"id": id_, "image_id": scene.image_id, "category_id": ids[label], "bbox": box, "iscrowd": 0}
            for _, id_, label, box in scene.objects()
        ]
    categories = [{"id": ids[label], "name": label} for label in reversed(CLASSES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    image_root = write_images(folder / "train2014", scenes, COCO_NAME)
    return {"annotations": write_json(folder / name, document), "image_root": image_root}


def write_refcoco(folder: Path, scenes, name="refs(unc).p"):
    """Two sentences for each object."""
    options = write_coco_instances(folder, scenes)
    refs = []
    for scene in scenes:
        for _, object_id, label, _ in scene.objects():
            texts = enumerate([f"the {label}", f"a {label}"], 2 * len(refs))
            refs.append({"ref_id": len(refs), "ann_id": object_id, "image_id": scene.image_id})
            refs[-1].update(split=scene.split, file_name=f"COCO_train2014_{scene.image_id:012}_0.jpg")
            refs[-1]["sentences"] = [{"sent_id": i, "raw": f"{text}!", "sent": text} for i, text in texts]
    (folder / name).write_bytes(pickle.dumps(refs, protocol=2))
    return {**options, "annotations": str(folder / name)}


def write_flat_refcoco(folder: Path, scenes, name="refcocog_val.json"):
    entries = [
        {"img_id": f"COCO_train2014_{scene.image_id:012}_{object_id}", "sents": f"the {label}", "bbox": box}
        | {"height": scene.size[0], "width": scene.size[1]}
        for scene in scenes
        for _, object_id, label, box in scene.objects()
    ]
    image_root = write_images(folder / "train2014", scenes, COCO_NAME)
    return {"annotations": write_json(folder / name, entries), "image_root": image_root}


def write_vcr(folder: Path, scenes, name="train.jsonl"):
    """One question for each scene, which needs two objects. test.jsonl gets no labels."""
    write_images(folder / "vcr1images/film", scenes, "s{}@0.jpg")
    lines = []
    for scene in scenes:
        stem = f"film/s{scene.image_id}@0"
        metadata = {"height": scene.size[0], "width": scene.size[1], "names": scene.labels}
        metadata["boxes"] = [[*box, 0.99] for box in scene.boxes]
        write_json(folder / f"vcr1images/{stem}.json", metadata)
        entry = {
            "annot_id": f"{Path(name).stem}-{scene.image_id}",
            "img_fn": f"{stem}.jpg",
            "metadata_fn": f"{stem}.json",
            "objects": scene.labels,
            "question": ["Where", "is", [0], "?"],
            "answer_choices": [["On", [1], "."], ["Outside", "."], ["Nowhere", "."], ["Gone", "."]],
            "rationale_choices": [["No", "idea"], [[0, 1], "touch"], ["It", "fell"], ["It", "rains"]],
        }
        if name != "test.jsonl":
            entry.update(answer_label=0, rationale_label=1)
        lines.append(json.dumps(entry) + "\n")
    (folder / name).write_text("".join(lines))
    return {"annotations": str(folder / name), "image_root": str(folder / "vcr1images")}
