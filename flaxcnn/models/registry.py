"""The models that `model.name` can name."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import flax.linen as nn

from flaxcnn.config import ModelConfig
from flaxcnn.errors import UserError, suggest
from flaxcnn.models.mobilenet import MobileNetV2
from flaxcnn.models.plain import PlainNet
from flaxcnn.models.resnet import ResNet
from flaxcnn.models.spec import ModelSpec
from flaxcnn.models.swift import Swift


@dataclass(frozen=True)
class Architecture:
    """A backbone, and the head and switches that it has unless the config says otherwise."""

    backbone: Callable[[ModelSpec], nn.Module]
    # Whether the head sees every position of the feature map, or their average.
    flatten: bool = False
    head_units: int = 0
    dropout: float = 0.0
    batch_norm: bool = True
    # The Hugging Face model that `model.pretrained="imagenet"` means.
    imagenet: str | None = None


VGG16 = ((64,) * 2, (128,) * 2, (256,) * 3, (512,) * 3, (512,) * 3)

BUILT_IN = {
    "baseline": Architecture(
        partial(PlainNet, stages=((64,), (128,), (256,))),
        flatten=True,
        head_units=512,
        dropout=0.5,
        batch_norm=False,
    ),
    "small_cnn": Architecture(
        partial(PlainNet, stages=((32, 64), (64,), (128,)), stage_dropout=0.5),
        flatten=True,
        head_units=128,
        dropout=0.5,
        batch_norm=False,
    ),
    "vgg": Architecture(partial(PlainNet, stages=VGG16)),
    "resnet18": Architecture(
        partial(ResNet, depths=(2, 2, 2, 2)), imagenet="timm/resnet18.a1_in1k"
    ),
    "resnet34": Architecture(
        partial(ResNet, depths=(3, 4, 6, 3)), imagenet="timm/resnet34.a1_in1k"
    ),
    "resnet50": Architecture(
        partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True), imagenet="timm/resnet50.a1_in1k"
    ),
    "resnet101": Architecture(partial(ResNet, depths=(3, 4, 23, 3), bottleneck=True)),
    "resnet152": Architecture(partial(ResNet, depths=(3, 8, 36, 3), bottleneck=True)),
    "hybrid": Architecture(
        partial(ResNet, depths=(2, 2, 6, 2), widths=(64, 128, 256, 576), squeeze=4)
    ),
    "swift": Architecture(partial(Swift, widths=(64, 192, 384))),
    "swift_lean": Architecture(partial(Swift, widths=(32, 128, 384))),
    "mobilenet_v2": Architecture(MobileNetV2, imagenet="timm/mobilenetv2_100.ra_in1k"),
}

REGISTERED: dict[str, type[nn.Module]] = {}


def register_model(name: str, module: type[nn.Module]) -> None:
    """Make a Linen module of your own available as `model.name`.

    It gets normalised NHWC images and, if it takes it, `train`. With a `num_classes` field it
    returns logits; without one it returns a feature map, and gets the standard head.
    """
    if name in BUILT_IN:
        raise UserError(f"{name!r} is a built-in model. Register yours under another name.")
    if not (isinstance(module, type) and issubclass(module, nn.Module)):
        raise UserError(f"register_model needs a subclass of flax.linen.Module, not {module!r}.")
    REGISTERED[name] = module


def is_known(name: str) -> bool:
    return name in BUILT_IN or name in REGISTERED


def with_defaults(options: ModelConfig) -> ModelConfig:
    """Fill in the options that were left to the model."""
    if not is_known(options.name):
        hint = suggest(options.name, [*BUILT_IN, *REGISTERED])
        raise UserError(f"There is no model {options.name!r}. {hint}")
    if options.name not in BUILT_IN:
        return options
    own = {
        name: getattr(BUILT_IN[options.name], name)
        for name in ("head_units", "dropout", "batch_norm")
        if getattr(options, name) is None
    }
    return dataclasses.replace(options, **own)
