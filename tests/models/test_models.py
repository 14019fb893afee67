import dataclasses
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest

from flaxcnn.config import ModelConfig, RuntimeConfig
from flaxcnn.data.dataset import Framing
from flaxcnn.inference.forward import Forward
from flaxcnn.models import costs, registry
from flaxcnn.models.classifier import Classifier, pixel_statistics
from flaxcnn.models.layers import Dropout
from flaxcnn.models.spec import ModelSpec
from flaxcnn.runtime.devices import Devices
from tests.helpers import random_variables, relative_error


def spec(name, classes=10, side=32, **options):
    options = registry.with_defaults(ModelConfig(name, **options))
    names = tuple(map(str, range(classes)))
    return ModelSpec(options, names, Framing((side, side)), (0.5,) * 3, (0.25,) * 3, side <= 64)


@pytest.mark.parametrize(
    ("name", "classes", "side", "parameters", "gmac"),
    [
        ("baseline", 10, 32, 2_473_610, 0.042),
        ("vgg", 10, 32, 14_724_042, 0.313),
        ("resnet18", 10, 32, 11_173_962, 0.555),
        ("resnet34", 10, 32, 21_282_122, 1.159),
        ("resnet50", 10, 32, 23_520_842, 1.298),
        ("hybrid", 100, 32, 18_546_468, 0.891),
        ("small_cnn", 24, 224, 12_978_456, 1.675),
        # torchvision's published figures.
        ("resnet101", 1000, 224, 44_549_160, 7.801),
        ("resnet152", 1000, 224, 60_192_808, 11.514),
        ("mobilenet_v2", 1000, 224, 3_504_872, 0.301),
        ("mobilenet_v3_large", 1000, 224, 5_483_032, 0.217),
        ("efficientnet_b0", 1000, 224, 5_288_548, 0.386),
        ("convnext_tiny", 1000, 224, 28_589_128, 4.456),
    ],
)
def test_published_sizes(name, classes, side, parameters, gmac):
    measured = costs.measure(spec(name, classes, side))
    assert measured.parameters == parameters
    assert measured.macs / 1e9 == pytest.approx(gmac, abs=6e-4)


@pytest.mark.parametrize("name", ["baseline", "vgg", "hybrid", "small_cnn"])
def test_sizes_equal_those_of_the_pytorch_model_in_the_benchmarks(name):
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    from benchmarks.torch_models import build

    theirs = build(name, (32, 32), 3, 10).eval()
    with FlopCounterMode(display=False) as counter:
        theirs(torch.zeros(1, 3, 32, 32))
    measured = costs.measure(spec(name))
    assert measured.parameters == sum(weight.numel() for weight in theirs.parameters())
    assert measured.macs == counter.get_total_flops() // 2


def test_whitening_adds_no_work_per_image():
    layers = {layer.name: layer for layer in costs.measure(spec("swift_v2")).layers}
    assert layers["backbone/stage1.conv0"].macs == 32 * 32 * 27 * 32


class Factored(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        left = self.param("left", nn.initializers.orthogonal(), (3, 7))
        return x @ (left @ self.param("right", nn.initializers.normal(), (7, 3))), None


Stacked = nn.scan(Factored, variable_axes={"params": 0}, split_rngs={"params": True}, length=5)


def either(x):
    return jax.lax.cond(x.sum() > 0, lambda: x @ np.ones((3, 3)), lambda: x @ np.eye(3))


@pytest.mark.parametrize(
    ("layer", "per_pixel"),
    [
        (lambda x: Factored()(x)[0], 9),
        (lambda x: Stacked()(x, None)[0], 5 * 9),
        (lambda x: nn.WeightNorm(nn.Conv(3, (3, 3)))(x), 81),
        (lambda x: nn.SpectralNorm(nn.Dense(3))(x, update_stats=False), 9),
        (lambda x: nn.ConvTranspose(3, (2, 2), (2, 2))(x), 4 * 9),
        (either, 9),
    ],
)
def test_a_registered_model_counts_only_the_work_of_each_image(monkeypatch, layer, per_pixel):
    class Mine(nn.Module):
        @nn.compact
        def __call__(self, x):
            return layer(x)

    monkeypatch.setitem(registry.REGISTERED, "mine", Mine)
    head = 3 * 10
    assert costs.measure(spec("mine")).macs == 32 * 32 * per_pixel + head


def test_switches_change_the_layers():
    def layers(**options):
        return {layer.name: layer for layer in costs.measure(spec("resnet18", **options)).layers}

    assert not any("downsample" in name for name in layers(skips=False))
    assert not any("bn" in name for name in layers(batch_norm=False))
    assert "backbone/layer4.1/conv1" not in layers(depth=0.5)
    assert layers(width=0.5)["backbone/layer4.1/conv2"].output == (4, 4, 256)


def test_skips_and_stochastic_depth_change_the_output():
    plain = spec("resnet18", side=8, width=0.125, depth=0.5)
    images = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3))
    variables = jax.jit(Classifier(plain).initialize)(jax.random.key(0))

    def logits(train, **options):
        model = Classifier(
            dataclasses.replace(plain, options=dataclasses.replace(plain.options, **options))
        )
        rngs = {"dropout": jax.random.key(1)}
        return jax.jit(lambda: model.apply(variables, images, train, rngs=rngs, mutable=True)[0])()

    assert not np.allclose(logits(False), logits(False, skips=False))
    assert not np.allclose(logits(True), logits(True, stochastic_depth=0.9))
    np.testing.assert_array_equal(logits(False), logits(False, stochastic_depth=0.9))


@pytest.mark.parametrize("rate", [0.0, 0.3, 0.7])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    ones = np.ones((400, 101), np.float32)
    dropped = Dropout().apply({}, ones, rate, ones.shape, rngs={"dropout": jax.random.key(0)})
    assert np.mean(dropped == 0) == pytest.approx(rate, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.02)


def test_identity_init_copies_each_input_channel_except_colours():
    model = Classifier(spec("swift", side=8, width=0.125, identity_init=True))
    layers = jax.jit(model.initialize)(jax.random.key(0))["params"]["backbone"]
    widening = np.array(layers["stage2.conv0"]["kernel"])
    np.testing.assert_array_equal(widening[1, 1, :, :8], np.eye(8))
    assert np.count_nonzero(widening[..., :8]) == 8
    assert widening[..., 8:].all() and np.all(layers["stage1.conv0"]["kernel"])


@pytest.mark.parametrize("name", ["baseline", "resnet18", "swift", "mobilenet_v2"])
def test_another_activation_replaces_every_relu_of_the_backbone(name):
    def program(activation):
        model = Classifier(spec(name, depth=0.1, head_units=0, activation=activation))
        return str(jax.make_jaxpr(model.initialize)(jax.random.key(0)))

    assert "relu" in program("relu") and "relu" not in program("hard_gelu")


@pytest.mark.parametrize(
    ("name", "precision", "bound"),
    [
        ("hybrid", "bfloat16", 3e-2),
        ("mobilenet_v2", "float32", 1e-4),
        # With random weights, its maps differ between images by less than bfloat16 rounds.
        pytest.param("mobilenet_v3_large", "float32", 1e-4, marks=pytest.mark.slow),
        pytest.param("convnext_atto", "bfloat16", 3e-2, marks=pytest.mark.slow),
        ("small_cnn", "float32", 1e-4),
        ("swift", "bfloat16", 3e-2),
        ("swift_v2", "float32", 1e-4),
    ],
)
def test_inference_is_the_plain_model_alone_or_in_company(name, precision, bound):
    described = spec(name, side=20, width=0.25, depth=0.1)
    model, random = Classifier(described), np.random.default_rng(0)
    variables = random_variables(jax.eval_shape(model.initialize, jax.random.key(0)))
    variables["pixels"] = pixel_statistics(described)
    images = random.integers(0, 256, (22, 20, 20, 3), np.uint8)
    devices = Devices.choose(precision, RuntimeConfig())
    forward = Forward(described, devices, 11 * devices.count)
    maps = forward.collect("maps", devices.replicate(variables), images).astype("f4")
    expected = jax.jit(partial(model.apply, method="maps"))(variables, images)
    # What the images have in common would hide a mix-up between them.
    assert relative_error(maps - maps.mean(0), expected - expected.mean(0)) < 10 * bound
    assert relative_error(maps, expected) < bound
    if name == "swift":
        alone = forward.collect("maps", devices.replicate(variables), images[7:8]).astype("f4")
        assert relative_error(alone, maps[7:8]) < 1e-3
