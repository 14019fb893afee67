import re

import flax.linen as nn
import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits

import flaxcnn
from flaxcnn.config import ModelConfig, validate
from flaxcnn.inference.evaluate import evaluate
from flaxcnn.inference.export import export
from flaxcnn.models import fingerprint, registry
from flaxcnn.models.pretrained import load_pretrained
from flaxcnn.runs import Run, claim
from flaxcnn.training.setup import Setup
from tests.training.test_step import take_steps


@pytest.fixture
def setup_with(monkeypatch):
    def prepare(module, overrides=None):
        monkeypatch.setitem(registry.REGISTERED, "mine", module)
        return Setup.prepare(
            validate(flaxcnn.load_config("digits", {"model.name": "mine"} | (overrides or {})))
        )

    return prepare


class Backbone(nn.Module):
    width: int = 6

    @nn.compact
    def __call__(self, x, *, deterministic=True):
        x = nn.BatchNorm(use_running_average=deterministic)(nn.Conv(self.width, (3, 3))(x))
        return nn.Dropout(0.5, deterministic=deterministic)(x)


def test_a_backbone_keeps_its_defaults_and_gets_its_mode_by_name(setup_with):
    setup = setup_with(Backbone)
    assert setup.costs.parameters == 60 + 12 + 70
    state = take_steps(setup, 1)[0]
    assert state.variables["batch_stats"]["backbone"]["BatchNorm_0"]["mean"].any()


def test_a_module_of_one_image_size_refuses_a_resize_schedule(setup_with):
    class Flat(nn.Module):
        num_classes: int

        @nn.compact
        def __call__(self, x):
            return nn.Dense(self.num_classes)(x.reshape(len(x), -1))

    schedule = {"train.resize_schedule": (0.5, 1)}
    assert setup_with(Backbone, schedule).config.train.resize_schedule
    with pytest.raises(flaxcnn.UserError, match="takes one image size"):
        setup_with(Flat, schedule)


def test_stock_convolutions_stay_out_of_loops_on_a_cpu(setup_with):
    setup = setup_with(Backbone, {"train.accumulate": 2, "runtime.lowering": "plain"})
    if not setup.devices.is_cpu:
        pytest.skip("needs a CPU backend")
    (program,) = take_steps(setup)[2].compiled.values()
    # XLA has a fast kernel for this layout alone, and rewrites others to it only outside loops.
    assert set(re.findall(r"dim_labels=([\w>-]+)", program.as_text())) == {"b01f_01io->b01f"}


class Logits(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.num_classes)(x.mean(axis=1).reshape(x.shape[0], -1))


def variant(
    activation=nn.relu, rate=0.1, momentum=0.9, gain=1.0, table=1.0, start=1.0, any_batch=True
):
    """A new class with the same name and shapes, as running a notebook's cell again makes."""

    class Net(nn.Module):
        num_classes: int

        @nn.compact
        def __call__(self, x, train):
            x = x.reshape(x.shape[0] if any_batch else len(x), -1) * np.linspace(1, table, 64)
            x = nn.Dense(16, kernel_init=nn.initializers.normal(0.1 * gain))(x)
            self.param("loaded", jax.jit(lambda key: np.linspace(0, start, 16)))
            x = activation(nn.BatchNorm(not train, momentum=momentum)(x))
            return nn.Dense(self.num_classes)(nn.Dropout(rate, deterministic=not train)(x))

    return Net


def fingerprint_of(setup_with, module, overrides=None):
    return setup_with(module, overrides).record("run")["module"]


@pytest.mark.parametrize(
    ("edit", "shows_in_inference"),
    [
        ({"activation": nn.tanh}, True),
        ({"table": 2.0}, True),
        ({"rate": 0.2}, False),
        ({"momentum": 0.99}, False),
        ({"gain": 2.0}, False),
        ({"start": 2.0}, False),
    ],
)
def test_an_edit_changes_the_fingerprint(setup_with, edit, shows_in_inference):
    old, new = fingerprint_of(setup_with, variant()), fingerprint_of(setup_with, variant(**edit))
    assert not fingerprint.is_same(old, new)
    before_an_upgrade = old | {"traced_with": "jax 0.1", "operations": "others"}
    assert fingerprint.is_same(before_an_upgrade, new) != shows_in_inference


def test_the_same_code_has_the_same_fingerprint_in_any_setting(setup_with):
    old = fingerprint_of(setup_with, variant())
    jax.clear_caches()
    other = {"precision": "bfloat16", "runtime.lowering": "plain", "runtime.devices": 1, "seed": 1}
    with jax.default_matmul_precision("bfloat16"), jax.default_prng_impl("rbg"):
        assert fingerprint_of(setup_with, variant(), other) == old
    # Stored runs hold these, so they must never change.
    assert old["outputs"][:3] == pytest.approx([-0.13285, 0.75819, -0.49298], rel=1e-3)


@pytest.mark.parametrize("first_release", [False, True])
def test_a_run_keeps_to_the_module_that_it_trained(first_release, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.REGISTERED, "mine", variant(any_batch=not first_release))
    config = flaxcnn.load_config("digits", {"model.name": "mine", "train.epochs": 1})
    run, images = Run(tmp_path / "run"), np.uint8(load_digits().images[:4] * 15)
    summary = flaxcnn.train(config, run.path)
    if first_release:
        run.write_json("run", {k: v for k, v in run.record().items() if k != "module"})
    assert evaluate(run.path)["loss"] == pytest.approx(summary["loss"], rel=0.02)
    expected, loaded_before = flaxcnn.load(run.path).predict(images), flaxcnn.load(run.path)

    flaxcnn.register_model("mine", variant(activation=nn.tanh))
    assert loaded_before.predict(images) == flaxcnn.load(run.path).predict(images) == expected
    with pytest.raises(flaxcnn.UserError, match="registered model has changed"):
        flaxcnn.train(config, run.path)
    with pytest.raises(flaxcnn.UserError, match="registered model has changed"):
        claim.check_module(run)
    with pytest.raises(flaxcnn.UserError, match="not the one that these weights"):
        load_pretrained(ModelConfig("mine", pretrained=str(run.model)))
    with pytest.raises(flaxcnn.UserError, match="not the one that these weights"):
        export(run.path, tmp_path / "model.onnx")

    flaxcnn.register_model("mine", variant())
    assert flaxcnn.train(config, run.path) == summary
    # With its program lost, the model still opens where its class is at hand.
    (run.model / "model.stablehlo").write_bytes(b"damaged")
    assert flaxcnn.load(run.path).predict(images)[0].label == expected[0].label
    del registry.REGISTERED["mine"]
    with pytest.raises(flaxcnn.UserError, match="register the module 'mine'"):
        flaxcnn.load(run.path)
    flaxcnn.register_model("mine", variant())


class NotCompact(nn.Module):
    def __call__(self, x):
        return nn.Dense(3)(x)


class Pair(nn.Module):
    def __call__(self, x):
        return x, x


@pytest.mark.parametrize(("module", "message"), [(NotCompact, "compact"), (Pair, "one array")])
def test_a_faulty_module_is_explained(setup_with, module, message):
    with pytest.raises(flaxcnn.UserError, match=message):
        setup_with(module)
