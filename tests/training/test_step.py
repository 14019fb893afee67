import dataclasses
import re

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from flaxcnn import load_config
from flaxcnn.config import validate
from flaxcnn.models import pretrained
from flaxcnn.ops.lowering import ACCELERATOR
from flaxcnn.studies.hlo import collectives
from flaxcnn.training.programs import Programs
from flaxcnn.training.setup import Setup
from flaxcnn.training.state import Hyperparameters
from flaxcnn.training.step import Batch, Step
from tests import helpers

STILL = {"augment.crop_padding": 0, "augment.color_jitter": 0, "model.dropout": 0}
# For arrays that serve as both parts, so that every image is trained on.
AS_GIVEN = {"data.duplicates": "keep"}


def take_steps(setup, count=2):
    state, losses = setup.initial_state(), []
    programs = Programs(setup, state.evaluated)
    with programs.blocks(0) as blocks:
        while len(losses) < count:
            steps, block = next(blocks)
            programs.compile(state, steps, block)
            state, block_losses = programs.advance(state, steps, block)
            losses += np.asarray(block_losses).tolist()
    return jax.device_get(state), losses, programs


def assert_same_steps(first, second, count=2):
    (ours, our_losses, _), (theirs, their_losses, _) = (
        take_steps(helpers.prepare(overrides), count) for overrides in (first, second)
    )
    np.testing.assert_allclose(our_losses, their_losses, rtol=1e-5)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours.variables, theirs.variables
    )


@pytest.mark.slow
def test_first_steps_of_resnet18_match_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    from flax import traverse_util

    from benchmarks.torch_models import build

    def converted(model):
        tensors = {
            k: v.float().numpy().copy()
            for k, v in model.state_dict().items()
            if "num_batches" not in k
        }
        flat = dict(pretrained._convert(*item) for item in tensors.items())
        # A block, such as "layer1.0", is a module of its own.
        return {
            tuple(re.sub(r"(layer\d\.\d)\.", r"\1/", "/".join(path)).split("/")): tensor
            for path, tensor in flat.items()
        }

    torch.manual_seed(0)
    theirs = build("resnet18", (32, 32), 3, 10)
    images = np.random.default_rng(0).integers(0, 256, (48, 32, 32, 3), np.uint8)
    labels = np.arange(48) % 10
    np.savez(tmp_path / "data.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    options = {
        "data.source": tmp_path / "data.npz",
        "train.batch_size": 16,
        "model.name": "resnet18",
    }
    options |= {"model.width": 1, "model.head_units": 0, "optimizer.schedule": "step"}
    setup = helpers.prepare(
        STILL | AS_GIVEN | options | {"optimizer.warmup": 0, "optimizer.learning_rate": 0.01}
    )
    start = converted(theirs)
    state, losses, _ = take_steps(
        dataclasses.replace(setup, pretrained=traverse_util.unflatten_dict(start)), 3
    )

    optimizer = torch.optim.SGD(theirs.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    for loss, batch in zip(losses, setup.order.indices(range(3)), strict=True):
        inputs = torch.tensor((images[batch] / 255 - setup.spec.mean) / setup.spec.std).float()
        logits = theirs(inputs.permute(0, 3, 1, 2))
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels[batch]))
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        assert loss == pytest.approx(expected.item(), rel=1e-3)
    ours = traverse_util.flatten_dict(state.variables)
    for path, expected in converted(theirs).items():
        np.testing.assert_allclose(ours[path], expected, atol=1e-3, err_msg=str(path))
        # The change itself, which is far smaller than the weights.
        assert helpers.relative_error(ours[path] - start[path], expected - start[path]) < 0.1, path


@pytest.mark.parametrize(
    "change",
    [
        {"runtime.devices": 1},
        {"runtime.lowering": "plain"},
        {"runtime.forms": ("padded_channels", *sorted(ACCELERATOR))},
        {"data.device_gb": 0},
        {"runtime.steps_per_dispatch": 2},
    ],
)
def test_how_a_step_runs_does_not_change_its_result(change):
    assert_same_steps({}, change)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "depth"), [("hybrid", 0.1), ("swift_v2", 1)])
def test_tuned_and_plain_agree_through_gates_and_whitening(name, depth):
    model = {"model.name": name, "model.depth": depth, "optimizer.learning_rate": 0.01}
    assert_same_steps(model, model | {"runtime.lowering": "plain"}, count=1)


@pytest.mark.slow
def test_a_gpu_s_forms_agree_with_the_plain_ones_through_a_resnet():
    resnet = {"model.name": "resnet18", "model.depth": 0.1, "optimizer.learning_rate": 0.001}
    forms = {"runtime.forms": tuple(sorted(ACCELERATOR))}
    assert_same_steps(resnet | {"runtime.lowering": "plain"}, resnet | forms, count=1)


@pytest.mark.slow
def test_accumulation_gives_the_whole_batch_gradient():
    whole = STILL | {"model.batch_norm": False}
    assert_same_steps(whole, whole | {"train.accumulate": 3})


def test_devices_exchange_only_sums():
    if jax.device_count() < 2:
        pytest.skip("needs two devices")

    def exchanges(overrides):
        (program,) = take_steps(helpers.prepare(overrides), 1)[2].compiled.values()
        return collectives(program.as_text())

    shared = exchanges({})
    assert set(shared) == {"all-reduce"}
    assert shared["all-reduce"]["bytes"] == pytest.approx(
        4 * helpers.prepare().costs.parameters, rel=0.2
    )
    alone = exchanges({"model.per_device_batch_norm": True})
    assert alone["all-reduce"]["count"] < shared["all-reduce"]["count"]


def test_rate_decay_dropout_and_seed_share_one_program():
    def text(overrides):
        (program,) = take_steps(helpers.prepare(overrides), 1)[2].compiled.values()
        return re.sub(r", metadata=\{.*?\}", "", program.as_text().partition("\n%")[2])

    other = {
        "seed": 5,
        "optimizer.learning_rate": 0.3,
        "optimizer.weight_decay": 0.0,
        "model.dropout": 0.6,
    }
    assert text({}) == text(other) != ""


@pytest.mark.parametrize(
    ("imbalance", "smoothing"), [("logit_adjustment", 0), ("class_weights", 0), ("none", 0.1)]
)
def test_loss_matches_pytorch_for_unequal_classes(tmp_path, imbalance, smoothing):
    torch = pytest.importorskip("torch")
    images = np.random.default_rng(0).integers(0, 256, (120, 8, 8, 1), np.uint8)
    labels = np.repeat([0, 1, 2], [90, 24, 6])
    np.savez(tmp_path / "data.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    options = {"data.source": tmp_path / "data.npz", "train.imbalance": imbalance}
    setup = helpers.prepare(
        STILL | AS_GIVEN | options | {"model.batch_norm": False, "train.label_smoothing": smoothing}
    )
    logits = torch.tensor(np.array(setup.model.apply(setup.initial_state().variables, images)))
    prior = torch.tensor([0.75, 0.2, 0.05])
    offsets = prior.log() if imbalance == "logit_adjustment" else 0
    weight = 1 / prior if imbalance == "class_weights" else None
    expected = torch.nn.functional.cross_entropy(
        logits + offsets, torch.tensor(labels), weight, label_smoothing=smoothing
    )
    assert take_steps(setup, 1)[1][0] == pytest.approx(expected.item(), rel=1e-5)


def test_smoothing_with_logit_adjustment_favours_no_class(tmp_path):
    """On blank images, balanced training has no reason to prefer a class."""
    images, labels = np.zeros((120, 8, 8, 1), np.uint8), np.repeat([0, 1, 2], [90, 28, 2])
    arrays = {"x_train": images, "y_train": labels, "x_test": images, "y_test": labels}
    np.savez(tmp_path / "data.npz", **arrays, classes=["common", "less", "rare", "empty"])
    options = {"data.source": tmp_path / "data.npz", "model.batch_norm": False}
    options |= {"train.imbalance": "logit_adjustment", "train.label_smoothing": 0.1}
    setup = helpers.prepare(STILL | AS_GIVEN | options | {"train.epochs": 60})
    (logits,) = setup.model.apply(take_steps(setup, 60)[0].variables, images[:1])
    # Uniform smoothing would put the rare class about 0.9 ahead.
    assert np.ptp(logits[:3]) < 0.2
    assert logits.argmin() == 3


def test_average_of_the_weights():
    setup = helpers.prepare({"train.ema": 0.05})
    before, after = jax.device_get(setup.initial_state().variables), take_steps(setup, 1)[0]
    expected = jax.tree.map(lambda old, new: 0.05 * old + 0.95 * new, before, after.variables)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-7),
        after.evaluated,
        expected,
    )


@pytest.mark.slow
def test_resize_schedule_ends_at_full_size():
    setup = helpers.prepare(
        {
            "model.name": "vgg",
            "model.depth": 0.3,
            "train.epochs": 2,
            "train.resize_schedule": (0.25, 0.5, 1.0),
        }
    )
    programs = take_steps(setup, 13)[2]
    assert [size for size, _ in programs.compiled] == [(4, 4), (8, 8)]


def test_a_step_needs_only_a_model_a_loss_and_an_optimizer():
    class Line(nn.Module):
        @nn.compact
        def __call__(self, images, train, dropout):
            return nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)(images)

    def squared_error(logits, batch, _):
        return ((logits - batch.targets) ** 2)[:, 0]

    step = Step(Line().apply, squared_error, lambda *_: (optax.sgd(0.25), 0.25))
    batch = Batch(np.ones((4, 1)), np.full((4, 1), 3.0), labels=None)
    state = step.initial_state(Line().init(jax.random.key(0), batch.images, False, 0))
    state, loss = step(state, Hyperparameters(), batch)
    assert (loss, state.step, state.variables["params"]["Dense_0"]["kernel"]) == (9, 1, 1.5)


@pytest.mark.slow
def test_the_fast_recipe_learns_digits_in_bfloat16():
    small = {"data.source": "digits", "model.width": 0.125, "precision": "bfloat16"}
    small |= {"train.epochs": 3, "train.batch_size": 120}
    small |= {"optimizer.learning_rate": 0.1, "augment.crop_padding": 0}
    losses = take_steps(Setup.prepare(validate(load_config("cifar100_fast", small))), 36)[1]
    assert np.mean(losses[-6:]) < np.mean(losses[:3]) - 0.1
