"""Where a run's weights and data come from, so that held-out images stay unseen across runs."""

import dataclasses
import importlib.metadata
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from flaxcnn import effects
from flaxcnn.config import Config, ModelConfig, as_setting, validate
from flaxcnn.console import say
from flaxcnn.data import sources
from flaxcnn.data.dataset import Dataset
from flaxcnn.data.listing import some_of
from flaxcnn.errors import UserError
from flaxcnn.models.pretrained import Pretrained, load_pretrained, network_in
from flaxcnn.models.registry import BUILT_IN
from flaxcnn.models.storage import DESCRIPTION, WEIGHTS
from flaxcnn.runs.folder import Run, TrainedOn, find_model
from flaxcnn.runtime.devices import Devices
from flaxcnn.tasks import Task

PACKAGES = ("flaxcnn", "jax", "jaxlib", "flax", "optax", "grain", "orbax-checkpoint", "numpy")


class Earlier(Protocol):
    """Weights that a run learns from: those that it starts with, or its teacher's."""

    @property
    def name(self) -> str: ...

    @property
    def folder(self) -> Path | None: ...

    @property
    def split_seed(self) -> int | None: ...


@dataclass(frozen=True)
class Provenance:
    # As `recorded_source` gives it.
    source: str
    split_seed: int
    # Once this run has trained.
    trained_on: TrainedOn
    # How many held-out images the weights train on, here or before.
    repeats: int
    pretrained_fingerprint: str | None
    # Whether held-out images chose the epoch of weights that this run learns from.
    inherits_choice: bool

    def describe_data(self, dataset: Dataset, task: Task) -> dict[str, Any]:
        """The "data" section of run.json."""
        validation = dataset.validation
        return {
            "source": self.source,
            "classes": list(dataset.classes),
            "train_images": len(dataset.train),
            "test_images": len(dataset.test),
            "validation_images": len(validation or ()),
            "train_counts": task.counts(dataset.train.labels).tolist(),
            "test_counts": task.counts(dataset.test.labels).tolist(),
            "image_size": list(dataset.framing.size),
            "channels": dataset.framing.channels,
            "rules": dataset.framing.rules,
            "held_out": dataset.held_out,
            "split_seed": self.split_seed,
            "train_fingerprint": dataset.train.fingerprint,
            "test_fingerprint": dataset.test.fingerprint,
            "validation_fingerprint": validation and validation.fingerprint,
            "repeats": self.repeats,
            "skipped": [dataclasses.asdict(file) for file in dataset.skipped],
            "notes": list(dataset.notes),
        }


def describe_environment(devices: Devices) -> dict[str, Any]:
    versions = {package: importlib.metadata.version(package) for package in PACKAGES}
    return {
        "device": devices.describe(),
        "precision": devices.dtype.name,
        "versions": {"python": platform.python_version()} | versions,
    }


def recorded_source(source: str) -> str:
    return source if sources.is_name(source) else str(Path(source).expanduser().resolve())


def find_pretrained(options: ModelConfig, *, resuming: bool = False) -> Pretrained | None:
    """Like `load_pretrained`, and `model.pretrained` may also name a run."""
    return load_pretrained(_located(options), resuming=resuming)


def _located(options: ModelConfig) -> ModelConfig:
    name = options.pretrained
    if not name or name == "imagenet" or not Path(name).expanduser().is_dir():
        return options
    folder = Path(name).expanduser()
    # A download from the hub has the same file of weights as a model folder, but no model.json.
    if (
        (folder / WEIGHTS).is_file()
        and (folder / "config.json").is_file()
        and not (folder / DESCRIPTION).exists()
    ):
        return dataclasses.replace(options, pretrained=str(folder / WEIGHTS))
    return dataclasses.replace(options, pretrained=str(find_model(name)))


def following_weights(config: Config, begun: Run | None = None) -> Config:
    """`config` with the network that `model.pretrained` holds, unless the user has named one."""
    options = config.model
    if options.pretrained in (None, "", "imagenet") or options.name not in BUILT_IN:
        return config
    stored = validate(begun.config()).model if begun else None
    if stored and stored.pretrained == options.pretrained:
        held: ModelConfig | None = stored
    else:
        try:
            held = network_in(_located(options))
        except UserError:  # Loading the weights will give the reason, if they are needed.
            return config
    is_named = as_setting("model.name", options.name) not in config.inherited
    if not held or (is_named and options.name != held.name):
        return config
    changes = {"name": held.name} | {
        name: getattr(held, name)
        for name in ("depth", "width")
        if not effects.is_set(config, f"model.{name}")
    }
    settings = [as_setting(f"model.{name}", value) for name, value in changes.items()]
    return dataclasses.replace(
        config,
        model=dataclasses.replace(options, **changes),  # type: ignore[arg-type]
        inherited=tuple(dict.fromkeys([*config.inherited, *settings])),
    )


def seen_by(weights: Earlier | None) -> TrainedOn:
    if weights and weights.folder:
        return Run.around(weights.folder).trained_on()
    return TrainedOn()


def was_chosen_on(data: Dataset, weights: Earlier | None) -> bool:
    """Whether images that `data` holds out chose the epoch of `weights`, or of their ancestors."""
    if not (weights and weights.folder and (run := Run.around(weights.folder)).exists()):
        return False
    if not (run.summary() or {}).get("chosen_on_scored_images"):
        return False
    # A new split of the same images avoids those trained on, and so holds out the old ones again.
    is_split_again = np.isin(data.train.digests, run.trained_on().digests).any()
    is_same = run.record()["data"]["test_fingerprint"] == data.test.fingerprint
    return bool(is_same or (is_split_again and not data.is_test_set))


def split_seed_for(config: Config, *earlier: Earlier | None) -> int:
    """The split's seed. An earlier run passes its own on, so held-out images stay held out."""
    choices = config.data.split_seed, *map(_split_seed_of, filter(None, earlier))
    return next((seed for seed in choices if seed is not None), config.seed)


def _split_seed_of(weights: Earlier) -> int | None:
    if weights.folder and (run := Run.around(weights.folder)).exists():
        return run.record()["data"]["split_seed"]
    return weights.split_seed


def warn_of_no_record(weights: Earlier) -> None:
    say(
        f"There is no full record of the images that {weights.name} trained on. If any of them is "
        "held out now, the score will be too high.",
        "yellow",
    )


def count_repeats(source: str, data: Dataset, pretrained: Pretrained | None) -> int:
    """Count the held-out images that are also trained on, and warn of them."""
    seen = seen_by(pretrained)
    if pretrained and not seen.is_complete:
        warn_of_no_record(pretrained)
    is_own = np.isin(data.test.digests, data.train.digests)
    is_earlier = np.isin(data.test.digests, seen.digests)
    # A published set's few duplicates are part of the benchmark; a user's files can be fixed.
    is_repeat = is_earlier & ~is_own if sources.is_name(source) else is_earlier | is_own
    if rows := np.flatnonzero(is_repeat).tolist():
        whose = f" of this run or of {pretrained.name}" if pretrained and is_earlier.any() else ""
        names = f": {some_of(data.test.names[row] for row in rows)}" if data.test.names else ""
        say(
            f"Warning: the {data.held_out} repeats {len(rows):,} of the training images{whose}, "
            f"which flatters the score{names}.",
            "yellow",
        )
    return len(rows)
