"""Every option, its default and its check. The defaults are the study's recipe (docs/results.md).

Users edit the `ConfigDict` from `default_config`. `validate` turns it into the frozen, typed
`Config` that the rest of the package reads.
"""

import dataclasses
import difflib
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ml_collections import ConfigDict

from flaxcnn.errors import UserError, brief, suggest

# What messages and run.json call a source that is given from Python.
IN_MEMORY = "the data in memory"


def option(
    default: Any,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    recipe: bool = True,
) -> Any:
    """Declare bounds. `recipe=False` marks an option that may change when a run resumes."""
    bounds = {"at least": least, "above": above, "at most": most, "below": below}
    given = {words: bound for words, bound in bounds.items() if bound is not None}
    return dataclasses.field(default=default, metadata={"bounds": given, "recipe": recipe})


@dataclass(frozen=True)
class ModelConfig:
    # Unless you set it, `pretrained` brings its own, and its `depth` and `width` too.
    name: str = "resnet18"
    # "imagenet", a Hugging Face name, a safetensors file, or a flaxcnn run.
    pretrained: str | None = None
    # Train the head alone. BatchNorm in the backbone keeps its statistics.
    frozen: bool = False
    # Freeze only these layers or stages of the backbone, named as `flaxcnn inspect` names them.
    # "early" stands for the stages that work on an eighth of the image's size or more.
    frozen_layers: tuple[str, ...] = ()
    # None keeps the model's own rate.
    dropout: float | None = option(None, least=0, below=1)
    # Units of a hidden dense layer in the head: 0 for none, None for the model's own.
    head_units: int | None = option(None, least=0)
    skips: bool = True
    # In ResNets and the hybrid, shortcuts shrink the image by averaging, and not by a stride.
    pooled_shortcuts: bool = False
    # None keeps the model's own choice.
    batch_norm: bool | None = None
    # "hard_gelu" replaces every activation in the backbone. "relu" keeps the model's own.
    activation: Literal["relu", "hard_gelu"] = "relu"
    # Start each convolution by passing its input on, which shortens short runs.
    identity_init: bool = False
    # Saves two all-reduces per layer, but makes the result depend on the device count.
    per_device_batch_norm: bool = False
    # Multipliers on the blocks per stage and on the channels.
    depth: float = option(1.0, above=0, most=16)
    width: float = option(1.0, above=0, most=16)
    # The chance of skipping the last residual block; earlier blocks' chances rise to it.
    stochastic_depth: float = option(0.0, least=0, below=1)


@dataclass(frozen=True)
class DataConfig:
    # "digits", "cifar10", "cifar100", "tfds:NAME" or a path.
    source: str = option("cifar10", recipe=False)
    # A table's image paths are relative to this folder, and by default to the table.
    image_folder: str | None = option(None, recipe=False)
    # A table's columns. None finds each by its name or content; "" is no group or split column.
    image_column: str | None = None
    label_column: str | None = None
    # Rows with one value, such as a patient or a day, stay on one side of every split.
    group_column: str | None = None
    # The table's own parts: train, val and test.
    split_column: str | None = None
    # A regular expression whose first group takes the label from a file's name.
    label_pattern: str | None = None
    # "separate" keeps copies and near-copies of a picture from being both trained and scored on.
    # "keep" uses the images as they are, as a benchmark needs.
    duplicates: Literal["separate", "keep"] = "separate"
    # The values that become black and white in 16-bit and float images. None measures them.
    pixel_range: tuple[float, float] | None = None
    # One side, or (height, width). None keeps the size of arrays; photos get their median shape,
    # scaled down to `auto_size` squared pixels.
    image_size: int | tuple[int, int] | None = option(None, least=1, most=4096)
    auto_size: int = option(224, least=8, most=4096)
    # "stretch" and "pad" keep the whole picture; "crop" fills the frame and cuts the overhang.
    resize: Literal["stretch", "pad", "crop"] = "stretch"
    # Images are stored at image_size / crop_fraction, and evaluated on their centre.
    crop_fraction: float = option(1.0, least=0.5, most=1)
    # Evaluate on this share of the training set, leaving any test set unread. None uses the
    # source's own held-out set, or 0.2 where it has none.
    validation_fraction: float | None = option(None, above=0, below=1)
    # Or divide the training set into this many folds, and evaluate on the one numbered `fold`.
    folds: int | None = option(None, least=2)
    fold: int = option(1, least=1)
    # None follows `seed`, or the run that `model.pretrained` or `train.teacher` names.
    split_seed: int | None = option(None, least=0, below=2**32)
    # Keep only these classes.
    classes: tuple[str, ...] | None = None
    # Keep a stratified sample of this many images.
    train_examples: int | None = option(None, least=1)
    test_examples: int | None = option(None, least=1)
    # The version of the rules for reading and splitting. None is the newest; runs and sweeps that
    # have begun keep their own.
    rules: int | None = option(None, least=1, most=2, recipe=False)
    # Photos are decoded once into a cache on disk up to this size, and on every pass beyond it.
    # None is half of the free disk.
    cache_gb: float | None = option(None, least=0, recipe=False)
    # Images stay in device memory up to this size, and stream from the host beyond it.
    device_gb: float = option(1.0, least=0, recipe=False)
    # Grain worker processes for streamed data; 0 reads in threads. None chooses from the cores.
    workers: int | None = option(None, least=0, recipe=False)


@dataclass(frozen=True)
class AugmentConfig:
    # Mirror half of the images.
    flip: bool = True
    # Mirror each image in every other epoch, in place of at random.
    alternate_flip: bool = False
    # Pad with this many black pixels, then crop at random.
    crop_padding: int = option(4, least=0)
    # Brightness, contrast and saturation factors are drawn from 1 ± this.
    color_jitter: float = option(0.2, least=0, most=1)
    # The largest angle, in degrees.
    rotation: float = option(15.0, least=0, most=180)
    # The least share of the area that a random resized crop keeps; None turns it off.
    resized_crop: float | None = option(None, above=0, most=1)
    # One TrivialAugment (wide) operation per image.
    trivial: bool = False
    # The probability of erasing a random rectangle.
    erasing: float = option(0.0, least=0, most=1)
    # Beta-distribution parameters; 0 turns one off. With both on, each image gets one of them.
    mixup: float = option(0.0, least=0)
    cutmix: float = option(0.0, least=0)


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["sgd", "adam", "adamw", "muon", "normalized_muon"] = "sgd"
    learning_rate: float = option(0.1, above=0)
    # The backbone's rate as a multiple of the head's.
    backbone_rate: float = option(1.0, above=0)
    momentum: float = option(0.9, least=0, below=1)
    nesterov: bool = False
    # As in PyTorch: added to the gradient for sgd and adam, decoupled for the others.
    weight_decay: float = option(5e-4, least=0)
    schedule: Literal["step", "cosine", "linear", "constant"] = "step"
    # Shares of the run after which the step schedule divides the rate by 10.
    milestones: tuple[float, ...] = option((0.3, 0.6, 0.8), above=0, below=1)
    # The share of the run over which the rate rises from zero.
    warmup: float = option(0.0, least=0, below=1)


@dataclass(frozen=True)
class TrainConfig:
    epochs: int = option(200, least=1)
    # Over all devices.
    batch_size: int = option(128, least=1)
    # Split each batch into this many passes, to save memory. BatchNorm sees one pass at a time.
    accumulate: int = option(1, least=1)
    label_smoothing: float = option(0.0, least=0, below=1)
    # A run or a model folder to distil from: the model also learns to give its probabilities.
    teacher: str | None = None
    # The teacher's share of the loss. The labels have the rest.
    teacher_weight: float = option(0.7, above=0, most=1)
    # Both models' logits are divided by this, so that unlikely classes count for more.
    teacher_temperature: float = option(2.0, least=0.1, most=100)
    # How the loss treats unequal classes, and how strongly (1 is the textbook correction).
    imbalance: Literal["none", "logit_adjustment", "class_weights"] = "none"
    imbalance_strength: float = option(1.0, least=0, most=2)
    # Decay of an average of the weights, which is then what is evaluated and saved; 0 for none.
    ema: float = option(0.0, least=0, below=1)
    # Train at these multiples of the image size, in turn, for equal shares of the epochs.
    resize_schedule: tuple[float, ...] = option((), above=0, most=1)
    # At the end, also score the training set without augmentation.
    score_training_set: bool = False
    # Epochs between evaluations. The last epoch is always evaluated.
    evaluate_every: int = option(1, least=1)
    # Which epoch's weights are saved. "best" and `patience` choose on validation images.
    keep: Literal["last", "best"] = "last"
    # Stop after this many epochs without a better score.
    patience: int | None = option(None, least=1)
    # Probabilities are calibrated on validation images, never on a test set. Where a source has
    # only a test set, "set_aside" takes validation images out of training, and "auto" does not.
    calibrate: Literal["auto", "set_aside", "off"] = "auto"
    # Checkpoint and stop after this many seconds.
    time_limit: float | None = option(None, above=0, recipe=False)
    checkpoint_seconds: float = option(120.0, least=0, recipe=False)


@dataclass(frozen=True)
class RuntimeConfig:
    # "plain" uses the stock XLA operations that the tuned ones are tested against.
    lowering: Literal["tuned", "plain"] = option("tuned", recipe=False)
    # In place of `lowering`: exactly these forms of ops/lowering.py, to time them one by one.
    forms: tuple[str, ...] | None = option(None, recipe=False)
    # None uses every accelerator. A CPU is one device that uses all its cores; a number splits it
    # into that many.
    devices: int | None = option(None, least=1, recipe=False)
    # Steps sent to the device at once. None chooses by platform.
    steps_per_dispatch: int | None = option(None, least=1, recipe=False)
    # Bit-for-bit repeatable results on a GPU, at some cost in speed. A CPU always gives them.
    deterministic: bool = option(False, recipe=False)
    # Replay a whole step, convolutions included, as one CUDA graph.
    cuda_graphs: bool = option(False, recipe=False)
    tensorboard: bool = option(True, recipe=False)
    # Write a JAX profile of a few steps to RUN/profile.
    profile: bool = option(False, recipe=False)


@dataclass(frozen=True)
class Config:
    seed: int = option(0, least=0, below=2**32)
    # Of the arithmetic; parameters are float32. "auto" is bfloat16 where the hardware has it.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    # "classification" gives each image one class, and "multilabel" any number of labels.
    task: str = "classification"
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    # The settings, as "key=value", that came from a shipped config or a stored run. Unlike the
    # user's own, they are not refused when they have no effect. `load_config` fills this in.
    # A model's name is listed even at its default, so that pretrained weights may replace it.
    inherited: tuple[str, ...] = option((f"model.name={ModelConfig.name!r}",), recipe=False)


def default_config() -> ConfigDict:
    # `validate` checks types, with better messages than ConfigDict's.
    return ConfigDict(dataclasses.asdict(Config()), type_safe=False)


def validate(config: ConfigDict | Mapping[str, Any] | Config) -> Config:
    """Check every option. Those that are absent take their defaults."""
    if isinstance(config, Config):
        config = dataclasses.asdict(config)
    return _build(Config, config, prefix="")


def options(section: Any = None, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field, Any]]:
    """The dotted key, declaration and value of every option."""
    section = section or Config()
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from options(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


def recipe(config: Config) -> dict[str, Any]:
    """The options that could change the result."""
    return {
        key: value for key, field, value in options(config) if field.metadata.get("recipe", True)
    }


def recipe_differences(old: Config, new: Config) -> list[str]:
    before, after = recipe(old), recipe(new)
    return [
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in after.items()
        if value != before[key]
    ]


def as_setting(key: str, value: Any) -> str:
    return f"{key}={value!r}"


def unknown_option(key: str) -> UserError:
    """The error for a mistyped key. Suggestions compare names without their shared section."""
    section, _, name = key.rpartition(".")
    keys = [known for known, _, _ in options()]
    beside = [known for known in keys if known.rpartition(".")[0] == section]
    # Of two options with one name, the one in the section that is most like the typed one.
    keys.sort(key=lambda known: difflib.SequenceMatcher(None, key, known).ratio())
    by_name = {known.rpartition(".")[2]: known for known in keys}
    nearest = difflib.get_close_matches(name, by_name, n=1, cutoff=0.7)
    if name in ("loss", "optimizer", "transforms", "callbacks"):
        hint = f"Give your own from Python, as in flaxcnn.train(config, workdir, {name}=...)."
    elif name in ("num_classes", "n_classes"):
        hint = "The number of classes comes from the data."
    elif nearest := nearest or [each for each in by_name if name in each.split("_")][-1:]:
        hint = f"Did you mean {by_name[nearest[0]]!r}?"
    else:
        sections = dict.fromkeys(re.sub(r"\..*", ".*", known) for known, _, _ in options())
        hint = f"Choose from: {', '.join(beside if section and beside else sections)}."
    return UserError(f"There is no option {key!r}. {hint}")


def _build(section: type, values: Any, prefix: str) -> Any:
    if not isinstance(values, ConfigDict | Mapping):
        raise UserError(f"{prefix[:-1] or 'A config'} must be a ConfigDict, not {brief(values)}.")
    fields = {field.name: field for field in dataclasses.fields(section)}
    checked = {}
    for name, value in values.items():
        if name not in fields:
            raise unknown_option(f"{prefix}{name}")
        field = fields[name]
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            checked[name] = _build(field.type, value, f"{prefix}{name}.")
        else:
            checked[name] = _check(prefix + name, field, value)
    return section(**checked)


_WITHIN = {
    "at least": lambda value, bound: value >= bound,
    "above": lambda value, bound: value > bound,
    "at most": lambda value, bound: value <= bound,
    "below": lambda value, bound: value < bound,
}


def _check(key: str, field: dataclasses.Field, value: Any) -> Any:
    if typing.get_origin(field.type) is Literal:
        text, choices = value if isinstance(value, str) else "", typing.get_args(field.type)
        if text not in choices:
            raise UserError(f"{key} cannot be {brief(value)}. {suggest(text, choices)}")
    try:
        value = _convert(field.type, value)
    except TypeError:
        hint = " Give arrays to flaxcnn.train as data=." if key == "data.source" else ""
        wanted = _describe(field.type)
        raise UserError(f"{key} must be {wanted}, not {brief(value)}.{hint}") from None
    bounds = field.metadata.get("bounds", {})
    for number in value if isinstance(value, tuple) else (value,):
        if number is not None and not all(_WITHIN[w](number, b) for w, b in bounds.items()):
            wanted = " and ".join(f"{words} {bound}" for words, bound in bounds.items())
            raise UserError(f"{key} must be {wanted}, not {brief(value)}.")
    return value


def _convert(kind: Any, value: Any) -> Any:
    """`value` as the annotated type, or a TypeError."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if origin in (types.UnionType, typing.Union):
        for member in members:
            try:
                return _convert(member, value)
            except TypeError:
                continue
    elif origin is tuple and isinstance(value, list | tuple):
        if members[-1] is ... or len(members) == len(value):
            return tuple(_convert(members[0], item) for item in value)
    elif kind in (int, float):
        if is_number and math.isfinite(value) and kind(value) == value:
            return kind(value)
    elif kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif origin is Literal or (origin is None and isinstance(value, kind)):
        return value
    raise TypeError


def _describe(kind: Any) -> str:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        return f"a {'list' if members[-1] is ... else 'pair'} (each {_describe(members[0])})"
    if members:
        return " or ".join(_describe(member) for member in members)
    words = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}
    return words.get(kind, "None")
