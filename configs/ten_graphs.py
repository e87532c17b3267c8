"""A dataset of your own, in one short file: a JSON list of scene graphs that no built-in format reads."""

import json
from pathlib import Path

from uniloader import DATASETS, CfgNode, Metadata, Record, configurable

MIRRORED = {"to the left of": "to the right of", "to the right of": "to the left of"}


@DATASETS.register()
class TenGraphs:
    """`folder` holds `scene-graph-annotations.json` and `images/`."""

    @configurable
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.entries = json.loads((self.folder / "scene-graph-annotations.json").read_bytes())
        graphs = [entry["annotation"] for entry in self.entries]
        classes = {label for graph in graphs for label in graph["labels"]}
        predicates = {name for graph in graphs for _, name, _ in graph["relations"]} | set(MIRRORED)
        # A name's position is its id, and 0 is the background.
        self.classes = ["__background__", *sorted(classes)]
        self.predicates = ["__background__", *sorted(predicates)]
        flip_map = {self.predicates.index(a): self.predicates.index(b) for a, b in MIRRORED.items()}
        self.metadata = Metadata(class_names=self.classes, predicate_names=self.predicates, flip_map=flip_map)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, str]:
        return {"folder": cfg.path("FOLDER")}

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Record:
        name, graph = self.entries[index]["data_path"], self.entries[index]["annotation"]
        return Record(
            key=Path(name).stem,
            image=str(self.folder / "images" / name),
            size=(graph["height"], graph["width"]),
            boxes=graph["bboxes"],
            labels=[self.classes.index(label) for label in graph["labels"]],
            relations=[(a, b, self.predicates.index(predicate)) for a, predicate, b in graph["relations"]],
        )
