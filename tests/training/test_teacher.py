"""Distillation: the loss against PyTorch, what the teacher sees, and what is refused."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import flaxcnn
from flaxcnn import UserError
from flaxcnn.config import TrainConfig
from flaxcnn.data.dataset import Framing
from flaxcnn.models import storage
from flaxcnn.runs import Run, claim
from flaxcnn.studies.study import Row, Study
from flaxcnn.studies.trials import plan
from flaxcnn.tasks.multilabel import Multilabel
from flaxcnn.training.setup import Setup
from flaxcnn.training.step import Batch
from flaxcnn.training.teacher import in_frame
from tests import helpers


def taught_by(teacher, **more):
    return {"train.teacher": teacher} | {k.replace("__", "."): v for k, v in more.items()}


@pytest.mark.parametrize("multilabel", [False, True])
def test_the_loss_and_its_gradient_equal_pytorchs(finished_run, multilabel):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    # Fewer classes than the teacher has.
    setup = helpers.prepare(taught_by(finished_run, data__classes=("2", "5", "7")))
    task = Multilabel(setup.task.classes) if multilabel else setup.task
    images, labels = setup.dataset.train.images[np.arange(8)], setup.dataset.train.labels[:8]
    batch = Batch(images.astype("f4"), setup.task.targets(labels), labels)
    logits = np.random.default_rng(0).normal(0, 2, (8, 3)).astype("f4")
    loss = setup.teacher.teaching(lambda x, b, _: task.loss(x, b.targets), task, setup.devices)
    lesson = setup.teacher.lesson(TrainConfig(teacher_weight=0.6, teacher_temperature=3), None)
    ours = jax.jit(jax.value_and_grad(lambda x: loss(x, batch, lesson).sum()))(logits)

    saved = setup.teacher.saved
    plain = dataclasses.replace(setup, spec=saved.spec).model.clone(lowering=frozenset())
    answers = np.array(jax.jit(plain.apply)(saved.variables, images))[:, [2, 5, 7]]
    answers = torch.tensor(answers) / saved.task.temperature / 3
    student, targets = torch.tensor(logits, requires_grad=True), torch.tensor(batch.targets)
    kind = torch.distributions.Bernoulli if multilabel else torch.distributions.Categorical
    divergence = torch.distributions.kl_divergence(kind(logits=answers), kind(logits=student / 3))
    own = functional.binary_cross_entropy_with_logits if multilabel else functional.cross_entropy
    expected = 0.6 * 9 * divergence.sum() + 0.4 * own(student, targets, reduction="sum")
    expected.backward()
    assert ours[0] == pytest.approx(expected.item(), rel=1e-4)
    np.testing.assert_allclose(ours[1], student.grad, atol=1e-4)


@pytest.mark.parametrize(
    ("mode", "size", "method"), [("L", (24, 40), "bicubic"), ("RGB", (6, 5), "bilinear")]
)
def test_the_teachers_pixels_are_those_that_pillow_would_give(mode, size, method):
    shape = (12, 10, 3) if mode == "RGB" else (12, 10)
    pixels = np.random.default_rng(0).integers(60, 200, shape, np.uint8)
    other, channels = ("L", 1) if mode == "RGB" else ("RGB", 3)
    expected = Image.fromarray(pixels).resize(size[::-1], Image.Resampling[method.upper()])
    framing = Framing(size, channels, interpolation=method)
    ours = in_frame(np.atleast_3d(pixels)[None].astype("f4"), framing)
    np.testing.assert_allclose(ours[0], np.atleast_3d(expected.convert(other)) * 1.0, atol=1.5)


@pytest.mark.slow
def test_a_student_learns_from_its_teacher_alone_and_resumes_exactly(run_copy, tmp_path):
    options = taught_by(run_copy, train__teacher_weight=1, seed=7, data__image_size=12)
    # This loss unlearns the labels, so all that the student knows has come from the teacher.
    wrong = {"loss": lambda logits, targets: (logits * targets).sum(axis=1)}

    def train(folder, **more):
        return flaxcnn.train(helpers.config(options | more), tmp_path / folder, **wrong)

    assert train("whole")["top1"] > 0.3  # Chance is 0.1.
    assert not train("parts", **{"train.time_limit": 1e-6})["finished"]
    description = run_copy / "model/model.json"
    text = description.read_text()
    description.write_text(text.replace('"temperature": ', '"temperature": 1'))
    with pytest.raises(UserError, match=r"weights in train\.teacher differ"):
        train("parts")
    description.write_text(text)
    train("parts")
    helpers.assert_same_run(tmp_path / "parts", tmp_path / "whole")
    teacher, student = (Run(folder).record()["data"] for folder in (run_copy, tmp_path / "whole"))
    assert student["test_fingerprint"] == teacher["test_fingerprint"]
    shutil.rmtree(run_copy)
    assert train("whole") == Run(tmp_path / "whole").summary()


def test_a_student_and_a_sweep_inherit_the_teachers_split_and_images(finished_run, tmp_path):
    options = taught_by(finished_run, seed=3, data__train_examples=200)
    seen = helpers.prepare(options).provenance.trained_on
    np.testing.assert_array_equal(seen.digests, Run(finished_run).trained_on().digests)
    trials = plan(Study("", [Row("row", "digits", helpers.TINY)]), tmp_path, options, 2, None)
    assert [trial.config.data.split_seed for trial in trials] == [0, 0]


@pytest.mark.parametrize(
    "change", [{"data.split_seed": 1}, {"data.validation_fraction": 0.5}, {"data.folds": 3}]
)
def test_a_teacher_that_trained_on_held_out_images_is_refused(finished_run, tmp_path, change):
    with pytest.raises(UserError, match=r"teacher .* trained on [\d,]+ of the [\d,]+ held-out"):
        helpers.train(tmp_path / "run", taught_by(finished_run) | change)
    assert not (tmp_path / "run").exists()


def test_a_copied_model_teaches_only_on_its_own_split(run_copy, capsys):
    # Within another run, whose record is not its own.
    copy = shutil.copytree(run_copy / "model", run_copy / "copy")
    assert not helpers.prepare(taught_by(copy, seed=4)).provenance.trained_on.is_complete
    assert "no full record" in capsys.readouterr().err
    for change in {"data.split_seed": 1}, {"data.folds": 3}, {"data.validation_fraction": 0.5}:
        with pytest.raises(UserError, match="splits them in another way"):
            helpers.prepare(taught_by(copy) | change)
    of_a_fold = dataclasses.replace(storage.load_model(copy), split={"folds": 3, "fold": 2})
    storage.save_model(copy, of_a_fold)
    assert helpers.prepare(taught_by(copy, data__folds=3, data__fold=2)).teacher
    with pytest.raises(UserError, match="splits them in another way"):
        helpers.prepare(taught_by(copy))


def test_validation_images_beside_a_test_set_do_not_depend_on_the_teacher(finished_run, tmp_path):
    digits = helpers.prepare().dataset
    arrays = {}
    for name, part in ("train", digits.train), ("test", digits.test):
        arrays |= {f"x_{name}": part.images[np.arange(len(part))], f"y_{name}": part.labels}
    np.savez(tmp_path / "digits.npz", **arrays)
    options = {"data.source": tmp_path / "digits.npz", "train.calibrate": "set_aside"}
    alone, taught = (helpers.prepare(options | more) for more in ({}, taught_by(finished_run)))
    assert taught.dataset.validation.fingerprint == alone.dataset.validation.fingerprint
    run = Run(tmp_path / "run")
    run.path.mkdir()
    claim.begin(run, taught.config, taught.record(""), taught.dataset, taught.provenance.trained_on)
    assert Setup.prepare(taught.config, run).record("") == taught.record("")


def test_an_unsuited_teacher_is_refused_with_the_cause(finished_run, tmp_path):
    photos = helpers.write_digit_photos(tmp_path / "photos")
    for options, cause in [
        (taught_by(tmp_path / "absent"), r"train\.teacher: .* neither a run nor a model"),
        (taught_by(finished_run, data__source=photos), "does not know 'one', 'two', 'zero'"),
        (taught_by(finished_run, task="multilabel"), "has task=classification"),
        ({"train.teacher_temperature": 4}, r"no effect, because train\.teacher is not set"),
    ]:
        with pytest.raises(UserError, match=cause):
            helpers.prepare(options)


@pytest.mark.slow
def test_a_finished_student_outlives_its_starting_weights(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (300, 8, 8), np.uint8)
    labels, options = np.arange(300) % 2, {"train.epochs": 1}
    for name, x in ("start", 255 - images), ("teacher", images):
        options["data.source"] = source = tmp_path / f"{name}.npz"
        np.savez(source, x_train=x[:260], y_train=labels[:260], x_test=x[260:], y_test=labels[260:])
        helpers.train(tmp_path / name, options)
    options |= taught_by(
        tmp_path / "teacher", model__pretrained=tmp_path / "start", train__calibrate="set_aside"
    )
    summary = helpers.train(tmp_path / "student", options)
    shutil.rmtree(tmp_path / "start")
    assert helpers.train(tmp_path / "student", options) == summary
