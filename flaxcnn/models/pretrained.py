"""Starting weights: timm's, from the Hugging Face hub or a file, or those of a flaxcnn run."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from flax import traverse_util

from flaxcnn import files
from flaxcnn.config import ModelConfig
from flaxcnn.data.listing import digest, name_for
from flaxcnn.errors import UserError
from flaxcnn.models import storage
from flaxcnn.models.classifier import Variables
from flaxcnn.models.registry import BUILT_IN
from flaxcnn.runs import Run, TrainedOn

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Pretrained:
    """Weights, with the input that they were trained on."""

    name: str
    variables: Variables
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: Literal["bilinear", "bicubic"]
    small_stem: bool = False
    # None for ImageNet's, whose names timm's files do not give.
    classes: tuple[str, ...] | None = None
    # None for ImageNet's, which suit any shape of about `data.auto_size` squared pixels.
    image_size: tuple[int, int] | None = None
    # Only for flaxcnn's own weights.
    split_seed: int | None = None
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    options: ModelConfig = field(default_factory=ModelConfig)

    @property
    def fingerprint(self) -> str:
        tensors = traverse_util.flatten_dict(self.variables)
        return name_for([digest(np.ascontiguousarray(tensors[path])) for path in sorted(tensors)])

    def fitted_to(self, shapes: Variables, classes: tuple[str, ...]) -> Variables:
        """The part of a model with these `shapes` that the weights supply.

        That is the whole backbone, and the head too if it is for the same classes.
        """
        have, want = map(traverse_util.flatten_dict, (self.variables, shapes))

        def part(tree: dict[tuple[str, ...], Any], name: str) -> dict[tuple[str, ...], Any]:
            return {path: leaf.shape for path, leaf in tree.items() if path[1] == name}

        if misfits := part(have, "backbone").items() ^ part(want, "backbone").items():
            raise UserError(
                f"The weights in {self.name} do not fit this model: "
                f"{'/'.join(min(misfits)[0][2:])} differs. Use the model.name, depth, width, "
                "skips and batch_norm that they were trained with."
            )
        head_fits = self.classes in (None, classes) and part(have, "head") == part(want, "head")
        parts = ("backbone", "head") if head_fits else ("backbone",)
        return traverse_util.unflatten_dict({p: x for p, x in have.items() if p[1] in parts})


def load_pretrained(options: ModelConfig) -> Pretrained | None:
    name = options.pretrained
    if not name:
        if options.frozen or options.frozen_layers:
            raise UserError("Frozen layers would keep random weights. Set model.pretrained too.")
        return None
    found = _find(name, options)
    # These change what the weights mean, and leave their shapes alone.
    for option in ("activation", "pooled_shortcuts"):
        if (needed := getattr(found.options, option)) != getattr(options, option):
            raise UserError(f"The weights in {name} need model.{option}={needed}.")
    return found


def _find(name: str, options: ModelConfig) -> Pretrained:
    path = Path(name).expanduser()
    if name == "imagenet":
        return _from_hub(_imagenet_weights_for(options.name))
    if path.is_file() and not path.with_name(storage.DESCRIPTION).exists():
        return _from_timm(name, path, path.with_name("config.json"))
    if path.exists():
        return _from_run(name, path if path.is_dir() else path.parent, options)
    if HUB_NAME.fullmatch(name) and path.suffix != ".safetensors" and not path.parent.exists():
        return _from_hub(name)
    raise UserError(
        f"model.pretrained={name!r} does not exist. Give 'imagenet', a Hugging Face name such as "
        "'timm/resnet18.a1_in1k', a safetensors file or a run."
    )


def _imagenet_weights_for(model: str) -> str:
    names = {name: entry.imagenet for name, entry in BUILT_IN.items() if entry.imagenet}
    if model not in names:
        raise UserError(f"There are ImageNet weights for {', '.join(names)}, but not for {model}.")
    return names[model]


def _from_run(name: str, path: Path, options: ModelConfig) -> Pretrained:
    saved = storage.load_model(path)
    spec = saved.spec
    if spec.options.name != options.name:
        raise UserError(f"{name} holds a {spec.options.name}. Set model.name={spec.options.name}.")
    run = Run(storage.find_model(path).resolve().parent)
    return Pretrained(
        name,
        saved.variables,
        spec.mean,
        spec.std,
        spec.framing.interpolation,
        spec.small_stem,
        spec.classes,
        spec.framing.size,
        run.record()["data"]["split_seed"] if run.exists() else saved.split_seed,
        run.trained_on(),
        spec.options,
    )


def _from_hub(name: str) -> Pretrained:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetch(file: str) -> Path:
        cached = try_to_load_from_cache(name, file)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, file))

    try:
        weights, config = fetch("model.safetensors"), fetch("config.json")
    except Exception as error:  # The hub's client passes on its HTTP library's errors as well.
        raise UserError(
            f"Could not download {name} from the Hugging Face hub ({type(error).__name__}). Check "
            "the name and the network, or set model.pretrained to a local model.safetensors."
        ) from error
    return _from_timm(name, weights, config)


def _from_timm(name: str, weights: Path, config: Path) -> Pretrained:
    """Convert a PyTorch state dict. A lone file is taken to expect ImageNet's normalisation."""
    trained_on = files.read_json(config).get("pretrained_cfg", {}) if config.exists() else {}
    tensors = storage.read_tensors(weights)
    converted = dict(
        _convert(key, tensor) for key, tensor in tensors.items() if "num_batches" not in key
    )
    return Pretrained(
        name,
        traverse_util.unflatten_dict(converted),
        tuple(trained_on.get("mean", IMAGENET_MEAN)),
        tuple(trained_on.get("std", IMAGENET_STD)),
        "bilinear" if trained_on.get("interpolation") == "bilinear" else "bicubic",
    )


def _convert(key: str, tensor: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    module, _, kind = key.rpartition(".")
    if module in ("fc", "classifier"):
        path = ["head", "output"]
    else:
        # A block's name ends in its index, as in "layer1.0" and "blocks.2.1".
        block = re.fullmatch(r"((?:layer\d|blocks\.\d+)\.\d+)\.(.+)", module)
        path = ["backbone", *(block.groups() if block else [module])]
    tensor = tensor.astype(np.float32, copy=False)
    if kind.startswith("running_"):
        return ("batch_stats", *path, kind.removeprefix("running_")), tensor
    if kind == "weight" and tensor.ndim > 1:
        axes = (*range(2, tensor.ndim), 1, 0)
        return ("params", *path, "kernel"), np.ascontiguousarray(tensor.transpose(axes))
    return ("params", *path, "scale" if kind == "weight" else kind), tensor
