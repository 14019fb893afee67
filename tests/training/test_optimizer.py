import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flaxcnn.config import OptimizerConfig
from flaxcnn.training.optimizer import MUON_RMS, make_optimizer, schedule

SHAPES = {
    "backbone": {"kernel": (3, 3, 8, 16), "scale": (16,)},
    "head": {"kernel": (16, 5), "bias": (5,)},
}
RATES = (0.1, 0.1, 0.03, 0.2, 0.01)


def random_tree(seed, parts=("backbone", "head")):
    normal = functools.partial(np.random.default_rng(seed).standard_normal, dtype=np.float32)
    return {part: {name: normal(shape) for name, shape in SHAPES[part].items()} for part in parts}


@functools.partial(jax.jit, static_argnums=0)
def step(config, hyper, params, state, gradients):
    updates, state = make_optimizer(config, *hyper).update(gradients, state, params)
    return optax.apply_updates(params, updates), state


def train(config, rates=RATES, decay=0.05, parts=("backbone", "head")):
    params = random_tree(0, parts)
    state = make_optimizer(config, 0.0, 0.0).init(params)
    for seed, rate in enumerate(rates, 1):
        hyper = np.float32(rate), np.float32(decay)
        params, state = step(config, hyper, params, state, random_tree(seed, parts))
    return jax.device_get(params)


def factors(steps_per_epoch, epochs, **options):
    factor = schedule(OptimizerConfig(**options), steps_per_epoch, epochs)
    return np.asarray(jax.jit(jax.vmap(factor))(np.arange(steps_per_epoch * epochs)))


@pytest.mark.parametrize(
    ("name", "reference", "options"),
    [
        ("sgd", "SGD", {"momentum": 0.9}),
        ("sgd", "SGD", {"momentum": 0.0}),
        ("sgd", "SGD", {"momentum": 0.8, "nesterov": True}),
        ("adam", "Adam", {}),
        ("adamw", "AdamW", {}),
    ],
)
def test_steps_match_pytorch_under_a_changing_rate(name, reference, options):
    torch = pytest.importorskip("torch")
    params = jax.tree.map(torch.tensor, random_tree(0))
    groups = [{"params": list(params[part].values())} for part in ("backbone", "head")]
    theirs = getattr(torch.optim, reference)(groups, weight_decay=0.05, **options)
    for seed, rate in enumerate(RATES, 1):
        theirs.param_groups[0]["lr"], theirs.param_groups[1]["lr"] = 0.25 * rate, rate
        for param, gradient in zip(*map(jax.tree.leaves, (params, random_tree(seed))), strict=True):
            param.grad = torch.tensor(gradient)
        theirs.step()
    ours = train(OptimizerConfig(name=name, backbone_rate=0.25, **options))
    for actual, expected in zip(*map(jax.tree.leaves, (ours, params)), strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), atol=5e-6)


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "muon", "normalized_muon"])
def test_the_state_does_not_depend_on_the_rates_or_the_decay(name):
    one = make_optimizer(OptimizerConfig(name=name), 0.0, 0.0).init(random_tree(0))
    other = make_optimizer(OptimizerConfig(name=name, backbone_rate=0.1), 0.3, 0.1)
    assert jax.tree.all(jax.tree.map(np.array_equal, one, other.init(random_tree(0))))


@pytest.mark.parametrize(("part", "scale"), [("backbone", 0.5), ("head", 1.0)])
@pytest.mark.parametrize("name", ["sgd", "muon"])
def test_backbone_rate_when_there_is_only_one_part(name, part, scale):
    config = OptimizerConfig(name=name)
    ours = train(dataclasses.replace(config, backbone_rate=0.5), parts=[part])
    expected = train(config, [scale * rate for rate in RATES], parts=[part])
    for leaf in SHAPES[part]:
        np.testing.assert_allclose(ours[part][leaf], expected[part][leaf], atol=1e-5)


MUON = OptimizerConfig(name="muon", nesterov=True)


def test_muon_orthogonalizes_convolutions_at_the_scale_of_adamw():
    before, gradient, after = (
        tree["backbone"]["kernel"].reshape(72, 16)
        for tree in (random_tree(0), random_tree(1), train(MUON, [0.5], decay=0.1))
    )
    update = (before * (1 - 0.5 * 0.1) - after) / 0.5
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    singular_values = left.T @ update @ right.T / (MUON_RMS * np.sqrt(72))
    np.testing.assert_allclose(singular_values, np.diag(np.diag(singular_values)), atol=1e-3)
    np.testing.assert_allclose(np.diag(singular_values), 1, atol=0.35)


def test_muon_leaves_everything_else_to_adamw():
    ours, adamw = train(MUON), train(OptimizerConfig(name="adamw"))
    for part, leaf in [("backbone", "scale"), ("head", "kernel"), ("head", "bias")]:
        np.testing.assert_allclose(ours[part][leaf], adamw[part][leaf], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "reference", "options"),
    [
        ("step", "MultiStepLR", {"milestones": [60 * 3, 120 * 3, 160 * 3]}),
        ("cosine", "CosineAnnealingLR", {"T_max": 600}),
        ("linear", "LinearLR", {"start_factor": 1.0, "end_factor": 0.0, "total_iters": 600}),
        ("constant", "ConstantLR", {"factor": 1.0}),
    ],
)
def test_schedules_match_pytorch(name, reference, options):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = getattr(torch.optim.lr_scheduler, reference)(optimizer, **options)
    expected = []
    for _ in range(600):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(factors(3, 200, schedule=name), expected, rtol=1e-5, atol=2e-7)


@pytest.mark.parametrize(
    ("epochs", "drops"),
    [(1, [3, 6, 8]), (2, [6, 12, 16]), (3, [9, 18, 24]), (4, [10, 20, 30]), (12, [40, 70, 100])],
)
def test_the_rate_falls_between_epochs_unless_they_are_too_few(epochs, drops):
    rates = factors(10, epochs)
    assert list(1 + np.flatnonzero(np.diff(rates))) == drops
    np.testing.assert_allclose(rates[[0, *drops]], [1, 0.1, 0.01, 0.001], rtol=1e-5)


def test_warm_up_rises_evenly_to_the_full_rate_before_the_decay_begins():
    rates = factors(4, 2, schedule="linear", warmup=0.5)
    np.testing.assert_allclose(rates, [0.2, 0.4, 0.6, 0.8, 1, 0.75, 0.5, 0.25], rtol=1e-6)


@given(
    st.sampled_from(["step", "cosine", "linear", "constant"]),
    st.integers(1, 9),
    st.integers(1, 9),
    st.just(0.0) | st.floats(0, 0.99),
)
def test_no_step_is_wasted(name, steps_per_epoch, epochs, warmup):
    rates = factors(steps_per_epoch, epochs, schedule=name, warmup=warmup)
    assert rates.dtype == np.float32
    assert rates.min() > 0 and rates.max() <= 1 + 1e-6
    assert warmup or rates[0] == pytest.approx(1)
