"""The run folder: the names and formats of its files. docs/runs.md describes them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flaxcnn import files
from flaxcnn.data.dataset import NO_DIGESTS, Copies, Kept
from flaxcnn.errors import UserError

RUN_FORMAT = 1


class TrainedOn(NamedTuple):
    """The user's images that some weights have trained on, in any run."""

    digests: np.ndarray = NO_DIGESTS
    is_complete: bool = True

    def union(self, other: "TrainedOn") -> "TrainedOn":
        digests = np.union1d(self.digests, other.digests)
        return TrainedOn(digests, self.is_complete and other.is_complete)


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        run = cls(files.local_path(path))
        if not run.exists():
            raise UserError(
                f"{path} is not a run: it has no run.json. Give a folder that `train` wrote."
            )
        run.record()
        return run

    @classmethod
    def around(cls, model: Path) -> "Run":
        """The run that made a model folder. For a copied folder, it does not exist."""
        run = cls((model := model.resolve()).parent)
        return run if run.model == model else cls(model)

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def record(self) -> dict[str, Any]:
        """What was known before the first step: the data, the model's size, the machine."""
        return files.read_versioned(self.path / "run.json", RUN_FORMAT)

    def config(self) -> dict[str, Any]:
        return files.read_json(self.path / "config.json")

    def history(self) -> list[dict[str, Any]]:
        """One row per finished epoch."""
        path = self.path / "metrics.jsonl"
        lines = path.read_bytes().splitlines() if path.exists() else []
        return [files.parse_json(line, path) for line in lines]

    def summary(self) -> dict[str, Any] | None:
        """About the saved model; None until there is one."""
        path = self.path / "summary.json"
        return files.read_json(path) if path.exists() else None

    def is_finished(self) -> bool:
        return bool((self.summary() or {}).get("finished"))

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """The arrays of "predictions", "samples", "trained_on" or "copies"; empty until written."""
        path = self.path / f"{name}.npz"
        if not path.exists():
            return {}
        with np.load(path) as archive:
            return dict(archive)

    def trained_on(self) -> TrainedOn:
        # A model folder lists no images, so that sharing it does not reveal them.
        if not (self.exists() and (arrays := self.arrays("trained_on"))):
            return TrainedOn(is_complete=False)
        if "is_complete" in arrays:
            return TrainedOn(arrays["digests"], bool(arrays["is_complete"]))
        # Some runs of format 1 list only their own images.
        had_no_parent = self.config()["model"]["pretrained"] in (None, "", "imagenet")
        return TrainedOn(arrays["digests"], had_no_parent)

    def kept(self) -> Kept:
        """How this run read its data."""
        data, found = self.record()["data"], self.arrays("copies")
        copies = Copies(int(found["of"]), found["near"], found["same"]) if found else None
        return Kept(data.get("rules", 1), tuple(data["image_size"]), copies)

    def write_json(self, name: str, value: Any) -> None:
        files.write_json(self.path / f"{name}.json", value)

    def write_history(self, rows: list[dict[str, Any]]) -> None:
        files.write_text(self.path / "metrics.jsonl", "".join(json.dumps(r) + "\n" for r in rows))

    def write_arrays(self, name: str, arrays: Mapping[str, Any]) -> None:
        with files.replacing(self.path / f"{name}.npz") as partial, partial.open("wb") as file:
            np.savez(file, **arrays)


def find_model(path: str | Path) -> Path:
    """The model folder of a run, or `path` itself if it is one."""
    run = Run(files.local_path(path))
    for folder in (run.model, run.path):
        if (folder / "model.json").is_file():
            return folder
    if run.exists():
        raise UserError(f"{path} has no model yet. Run its `flaxcnn train` command to finish it.")
    raise UserError(f"{path} is neither a run nor a model folder: it has no model.json.")


def count_images(data: Mapping[str, Any], part: str) -> int:
    """In the "train" or "test" part of a record's data. The first release gave only the counts."""
    return data.get(f"{part}_images", sum(data[f"{part}_counts"]))
