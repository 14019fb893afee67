"""The model folder: weights in safetensors, and all else that prediction needs in JSON."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from flaxcnn import files
from flaxcnn.config import DataConfig, ModelConfig, validate
from flaxcnn.console import say
from flaxcnn.data.dataset import Framing
from flaxcnn.data.listing import digest, name_for
from flaxcnn.errors import UserError
from flaxcnn.models import portable, registry
from flaxcnn.models.classifier import Variables, pixel_statistics
from flaxcnn.models.novelty import Novelty
from flaxcnn.models.spec import ModelSpec
from flaxcnn.tasks import Task, task_of

# Version 2 added a temperature and thresholds, which a reader of version 1 would silently ignore.
MODEL_FORMAT = 2
WEIGHTS, DESCRIPTION, PROGRAM = "model.safetensors", "model.json", "model.stablehlo"
EMBEDDING_PROGRAM = "embedding.stablehlo"
NOVELTY = "novelty.safetensors"


@dataclass(frozen=True)
class SavedModel:
    spec: ModelSpec
    variables: Variables
    precision: str
    task: Task
    # The share of its schedule that the model has trained for.
    trained: float = 1.0
    # Of the split that it trained on. Some models of format 1 do not give it.
    split_seed: int | None = None
    # A user's module as it was when it trained. The name may since have gone to another class.
    program: bytes | None = None
    novelty: Novelty | None = None
    # The `split_options` that it trained with.
    split: dict[str, Any] = field(default_factory=dict)

    def has_other_module(self) -> bool:
        """Whether the model's name is now registered for a module that computes something else."""
        if self.program is None or self.spec.options.name not in registry.REGISTERED:
            return False
        return not portable.matches_module(self.program, self.spec, self.variables)

    def require_module(self) -> None:
        """For uses that the stored program cannot serve, such as training on and ONNX export."""
        name = self.spec.options.name
        if not registry.is_known(name):
            raise UserError(f"Give --config with the file that registers {name!r}.")
        if self.has_other_module():
            raise UserError(
                f"The module registered as {name!r} is not the one that these weights were "
                "trained with. Register that one again."
            )


def split_options(config: DataConfig) -> dict[str, Any]:
    """What decides the split beside its seed. Empty for the default split."""
    if config.folds:
        return {"folds": config.folds, "fold": config.fold}
    return {"validation_fraction": share} if (share := config.validation_fraction) else {}


def save_model(folder: Path, model: SavedModel) -> None:
    spec = model.spec
    folder.mkdir(exist_ok=True)
    learned = {name: tree for name, tree in model.variables.items() if name != "pixels"}
    _write_tensors(folder / WEIGHTS, traverse_util.flatten_dict(learned, sep="/"))
    if novelty := model.novelty:
        _write_tensors(folder / NOVELTY, {"mean": novelty.mean, "directions": novelty.directions})
    if spec.options.name in registry.REGISTERED:
        with files.replacing(folder / PROGRAM) as partial:
            partial.write_bytes(portable.serialize(spec, model.variables))
        if program := portable.serialize_embedding(spec, model.variables):
            with files.replacing(folder / EMBEDDING_PROGRAM) as partial:
                partial.write_bytes(program)
    # Where the weights came from may be a path on this machine, and prediction does not need it.
    options = dataclasses.replace(spec.options, pretrained=None)
    description = {
        "format_version": MODEL_FORMAT if model.task.fitted else 1,
        "task": model.task.name,
        "classes": spec.classes,
        "fitted": model.task.fitted,
        "preprocessing": dataclasses.asdict(spec.framing) | {"mean": spec.mean, "std": spec.std},
        "model": dataclasses.asdict(options),
        "small_stem": spec.small_stem,
        "precision": model.precision,
        "trained": model.trained,
        "split_seed": model.split_seed,
        "split": model.split,
        "novelty_threshold": novelty.threshold if novelty else None,
    }
    files.write_json(folder / DESCRIPTION, description)


def load_model(folder: Path, *, quiet: bool = False) -> SavedModel:
    description = files.read_versioned(folder / DESCRIPTION, MODEL_FORMAT)
    try:
        spec = _read_spec(description)
        precision, trained = description["precision"], description["trained"]
        task = dataclasses.replace(
            task_of(description, spec.classes), **description.get("fitted", {})
        )
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / DESCRIPTION} is damaged ({error!r}). Copy it again.") from None
    variables = traverse_util.unflatten_dict(read_tensors(folder / WEIGHTS), sep="/")
    output = variables.get("params", {}).get("head", {}).get("output")
    if "params" not in variables or (output and len(output["bias"]) != len(spec.classes)):
        raise UserError(f"{WEIGHTS} and {DESCRIPTION} in {folder} are not from the same model.")
    if trained < 1 and not quiet:
        say(
            f"The model in {folder} is unfinished: it stopped at {trained:.0%} of its run.",
            "yellow",
        )
    program = _read_program(folder / PROGRAM, spec.options.name)
    variables |= {"pixels": pixel_statistics(spec)}
    split_seed, split = description.get("split_seed"), description.get("split", {})
    novelty = None
    if (threshold := description.get("novelty_threshold")) is not None:
        novelty = Novelty(**read_tensors(folder / NOVELTY), threshold=threshold)
    return SavedModel(
        spec, variables, precision, task, trained, split_seed, program, novelty, split
    )


def embedding_program(folder: Path, model: SavedModel) -> bytes:
    """For a registered model: the stored one, or else a new one from the module."""
    path = folder / EMBEDDING_PROGRAM
    if path.exists() and portable.is_readable(stored := path.read_bytes()):
        return stored
    model.require_module()
    if not (program := portable.serialize_embedding(model.spec, model.variables)):
        raise UserError(
            f"{model.spec.options.name} has no features to give. End it with an nn.Dense of "
            "num_classes units, or let it return a feature map."
        )
    return program


def fingerprint_weights(variables: Variables) -> str:
    tensors = traverse_util.flatten_dict(variables)
    return name_for([digest(np.ascontiguousarray(tensors[path])) for path in sorted(tensors)])


def load_options(folder: Path) -> ModelConfig:
    description = files.read_versioned(folder / DESCRIPTION, MODEL_FORMAT)
    return validate({"model": description.get("model")}).model


def _read_program(path: Path, name: str) -> bytes | None:
    if name in registry.BUILT_IN and not path.exists():
        return None
    if path.exists() and portable.is_readable(program := path.read_bytes()):
        return program
    problem = f"{path} is missing, damaged or too old for this JAX"
    if name not in registry.REGISTERED:
        raise UserError(f"{problem}. Copy it again, or register the module {name!r} first.")
    say(f"{problem}, so the module now registered as {name!r} is used unchecked.", "yellow")
    return None


def _write_tensors(path: Path, tensors: dict[str, Any]) -> None:
    with files.replacing(path) as partial:
        contiguous = {name: np.asarray(x, order="C") for name, x in tensors.items()}
        # Not `save_file`, whose errors hide a full disk and whose files only the owner can read.
        partial.write_bytes(safetensors.numpy.save(contiguous))


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(
            f"{path} is missing, damaged or not a safetensors file ({error})."
        ) from None


def _read_spec(description: dict[str, Any]) -> ModelSpec:
    framing = {"rules": 1} | description["preprocessing"]
    if framing.get("pixel_range"):
        framing["pixel_range"] = tuple(framing["pixel_range"])
    mean, std, size = (tuple(framing.pop(key)) for key in ("mean", "std", "size"))
    return ModelSpec(
        options=validate({"model": description["model"]}).model,
        classes=tuple(description["classes"]),
        framing=Framing(size, **framing),
        mean=mean,
        std=std,
        small_stem=description["small_stem"],
    )
