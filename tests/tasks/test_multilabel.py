import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics
from sklearn.datasets import load_digits

import flaxcnn
from flaxcnn.config import AugmentConfig, TrainConfig
from flaxcnn.runs import Run
from flaxcnn.tasks.multilabel import Multilabel
from flaxcnn.training.batches import AugmentedBatches
from flaxcnn.training.loss import Balance, balanced
from flaxcnn.training.step import Batch
from tests import helpers
from tests.helpers import cli

CLASSES = ("a", "b", "c", "d")


def random_case(seed, count=60):
    """With tied logits, and a rare label."""
    random = np.random.default_rng(seed)
    labels = (random.random((count, 4)) < [0.5, 0.4, 0.3, 0.03]).astype(np.uint8)
    return (2.0 * labels + random.normal(-1, 1.5, labels.shape)).round().astype("f4"), labels


@given(st.integers(0, 10**6))
def test_scores_equal_scikit_learns(seed):
    (logits, labels), task = random_case(seed), Multilabel(CLASSES, (0.2, 0.5, 0.6, 0.9))
    scores, present = task.scores(logits, labels), np.flatnonzero(labels.any(axis=0))
    predicted = 1 / (1 + np.exp(-logits)) >= task.thresholds
    options = {"labels": present, "zero_division": 0}
    expected = {
        "map": metrics.average_precision_score(labels[:, present], logits[:, present]),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro", **options),
        "micro_f1": metrics.f1_score(labels, predicted, average="micro"),
        "exact_match": metrics.accuracy_score(labels, predicted),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    columns = metrics.precision_recall_fscore_support(labels, predicted, average=None, **options)
    for key, column in zip(("precision", "recall", "f1", "support"), columns, strict=True):
        assert [scores["per_class"][CLASSES[i]][key] for i in present] == pytest.approx(column)


@given(st.integers(0, 10**6))
def test_thresholds_give_the_best_f1_and_a_rare_label_shares_one(seed):
    logits, labels = random_case(seed, 80)
    task = Multilabel(CLASSES).fit(logits, labels)
    probabilities = task.probabilities(logits)
    cases = [(probabilities[:, 0], labels[:, 0], 0), (probabilities.ravel(), labels.ravel(), 3)]
    for values, truth, index in cases:
        precision, recall, _ = metrics.precision_recall_curve(truth, values)
        best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))
        assert metrics.f1_score(truth, values >= task.thresholds[index]) == pytest.approx(best)


def test_loss_matches_pytorch():
    torch = pytest.importorskip("torch")
    (logits, labels), task = random_case(0), Multilabel(CLASSES)
    batch = Batch(None, task.targets(labels), labels)
    ours = balanced(task.loss, 0.2)(logits, batch, Balance.of(task, labels, TrainConfig()))
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        torch.tensor(logits), torch.tensor(0.8 * batch.targets + 0.1), reduction="none"
    )
    np.testing.assert_allclose(ours, expected.sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize("option", ["mixup", "cutmix"])
def test_mixed_targets_follow_the_pixels(option):
    """Each channel is white where its label applies, so its mean is that label's target."""
    labels = np.random.default_rng(0).integers(0, 2, (16, 3), np.uint8)
    images = np.broadcast_to(255 * labels[:, None, None], (16, 8, 8, 3))
    config = AugmentConfig(False, crop_padding=0, color_jitter=0, rotation=0, **{option: 1.0})
    batch = AugmentedBatches(Multilabel("rgb"), config, (8, 8), 1)(images, labels, 0, 0, (8, 8))
    np.testing.assert_allclose(batch.targets, batch.images.mean(axis=(1, 2)) / 255, atol=1e-5)
    assert (batch.targets % 1).any()


def pairs_of_digits(count, seed):
    """Two digits side by side, of which only 0 to 3 are labels."""
    digits = load_digits(n_class=5)
    left, right = np.random.default_rng(seed).integers(0, len(digits.target), (2, count))
    images = np.concatenate([digits.images[left], digits.images[right]], axis=2) * 255 / 16
    labels = np.maximum(*np.eye(5, 4, dtype=np.uint8)[digits.target[[left, right]]])
    return images.astype(np.uint8), labels


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "pairs.npz"
    images, labels = pairs_of_digits(1000, 0)
    np.savez(path, x_train=images, y_train=labels, classes=CLASSES)
    return {"task": "multilabel", "data.source": path, "train.epochs": 8, "augment.mixup": 0.1}


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("multilabel")
    helpers.train(folder, recipe | {"train.score_training_set": True})
    return Run(folder)


def test_it_learns_and_evaluate_repeats_the_scores(run, capsys):
    summary, data = run.summary(), run.record()["data"]
    assert summary["map"] > 0.85 < summary["clean_train_map"]
    counts = [data[f"{part}_images"] for part in ("train", "validation", "test")]
    assert counts == pytest.approx([720, 80, 200], abs=5)
    scores = json.loads(cli(capsys, "evaluate", run.path, "--json", "--flip-tta")[1])
    assert set(scores.pop("flip_tta")) == {"map", "micro_f1", "macro_f1"}
    assert scores == {key: summary[key] for key in scores}
    assert cli(capsys, "evaluate", run.path)[1].startswith(f"mAP {summary['map']:.2%}")
    report = run.report.read_text()
    assert all(words in report for words in ("mAP", "Threshold", "Grad-CAM", "confident mistakes"))
    assert "Confusion" not in report


@pytest.mark.slow
def test_held_out_labels_do_not_move_the_thresholds(tmp_path):
    images, labels = pairs_of_digits(400, 0)
    config = helpers.config({"task": "multilabel", "train.epochs": 1})
    for name, held_out in {"true": labels[300:], "negated": 1 - labels[300:]}.items():
        data = {"x_train": images[:300], "y_train": labels[:300]}
        flaxcnn.train(
            config, tmp_path / name, data=data | {"x_val": images[300:], "y_val": held_out}
        )
    first, second = (flaxcnn.load(tmp_path / name).task.thresholds for name in ("true", "negated"))
    assert first == second != (0.5,) * 4


def test_a_table_of_the_predicted_labels_scores_perfectly(run, tmp_path, capsys):
    (tmp_path / "photos").mkdir()
    for number, image in enumerate(pairs_of_digits(30, 1)[0]):
        Image.fromarray(image).save(tmp_path / f"photos/{number}.png")
    rows = [
        f"{prediction.path},{';'.join(prediction.labels)}"
        for prediction in flaxcnn.load(run.path).predict(tmp_path / "photos")
        if prediction.labels
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["path,labels", *rows]))
    scores = flaxcnn.evaluate(run.path, tmp_path / "labels.csv")
    assert (scores["exact_match"], scores["examples"]) == (1, len(rows))
    assert len(rows) > 20


def test_predict_applies_the_saved_thresholds(run, tmp_path, capsys):
    for number, image in enumerate(pairs_of_digits(9, 1)[0]):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    assert cli(capsys, "predict", run.path, tmp_path, "--output", tmp_path / "out.csv")[0] == 0
    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    per_class = run.summary()["per_class"]
    lines = cli(capsys, "predict", run.path, tmp_path)[1].splitlines()
    for row, line in zip(rows, lines, strict=True):
        given = [c for c in CLASSES if float(row[f"probability_{c}"]) >= per_class[c]["threshold"]]
        assert row["labels"] == ";".join(given) == ";".join(line.split("\t")[1:-1:2])
    assert any(";" in row["labels"] for row in rows)


@pytest.mark.slow
def test_onnx_has_the_logits_and_the_thresholds(run, tmp_path, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert cli(capsys, "export", run.path, "--output", tmp_path / "model.onnx")[0] == 0
    session, images = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        pairs_of_digits(9, 1)[0],
    )
    (logits,) = session.run(None, {"images": images[..., None].astype(np.float32)})
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["task"]) == "multilabel"
    applies = 1 / (1 + np.exp(-logits)) >= json.loads(metadata["thresholds"])
    expected = [prediction.labels for prediction in flaxcnn.load(run.path).predict(images)]
    assert [tuple(np.array(CLASSES)[row]) for row in applies] == expected


@pytest.mark.slow
def test_sweep_and_compare(run, recipe, finished_run, tmp_path, capsys):
    def sweep(measures):
        (tmp_path / "study.py").write_text(
            "from flaxcnn.studies.study import Row, Study\n"
            f"def get_study(): return Study('t', [Row('row', 'digits')], {measures}, seeds=1)"
        )
        flags = helpers.flags(recipe | {"train.epochs": 1})
        return cli(
            capsys, "sweep", "--config", tmp_path / "study.py", "--workdir", tmp_path / "s", *flags
        )

    assert "A multilabel run has no 'top1'" in sweep(["top1"])[2]
    short = Run(tmp_path / "s/row/seed0")
    assert sweep(["map", "change"])[0] == 0
    assert f"{100 * short.summary()['map']:.1f}" in (tmp_path / "s/table.md").read_text()

    page = "--output", tmp_path / "compare.html"
    found = json.loads(
        cli(capsys, "compare", run.path, short.path, finished_run, *page, "--json")[1]
    )
    (test,) = found["paired_tests"]
    lead = run.summary()["exact_match"] - short.summary()["exact_match"]
    assert test["difference"] == pytest.approx(lead) and test["significant"]
    assert any("tasks differ" in warning for warning in found["warnings"])
    assert "mAP" in cli(capsys, "compare", run.path, short.path, *page)[1]


def test_a_label_without_a_column_is_not_scored(run):
    images, labels = pairs_of_digits(60, 1)
    given = {"x": images, "y": labels[:, [2, 0]], "classes": ["c", "a"]}
    scores = flaxcnn.evaluate(run.path, given)
    found = flaxcnn.load(run.path).predict(images)
    predicted = [[name in each.labels for name in "ac"] for each in found]
    assert scores["exact_match"] == pytest.approx(metrics.accuracy_score(labels[:, ::2], predicted))
    assert scores["micro_f1"] == pytest.approx(
        metrics.f1_score(labels[:, ::2], predicted, average="micro")
    )
