import csv
import json

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge

from flaxcnn.studies import audit
from flaxcnn.tasks.multilabel import Multilabel
from tests import helpers

DIGITS = load_digits()
FEATURES, FOLDS = np.float32(DIGITS.data), np.arange(len(DIGITS.data)) % 5


# A fold is one class where, say, each group is one patient.
@pytest.mark.parametrize("folds", [FOLDS, DIGITS.target], ids=["mixed", "of_one_class"])
def test_each_fold_equals_scikit_learns_ridge_on_the_others(folds):
    targets, out = np.eye(2, dtype="f4")[DIGITS.target % 2], folds == 2
    spread = FEATURES.std(axis=0)
    # Ours is in float32, which rounds by up to 1e-4, depending on the processor.
    rows = FEATURES.astype("f8") / (spread + 0.1 * spread.mean())
    ridge = Ridge(audit.PENALTY * 64).fit(rows[~out], targets[~out])
    ours = audit.out_of_fold_logits(FEATURES, targets, folds)[out] / audit.LOGIT_SCALE + 0.5
    np.testing.assert_allclose(ours, ridge.predict(rows[out]), atol=3e-4)


def test_right_labels_are_not_doubted_with_fewer_images_than_features():
    labels, random = np.arange(8) % 2, np.random.default_rng(0)
    features = random.normal(size=(2, 1024))[labels] + random.normal(size=(8, 1024))
    logits = audit.out_of_fold_logits(features, np.eye(2)[labels], np.arange(8))
    assert logits.argmax(axis=1).tolist() == labels.tolist()


def test_one_wrong_label_among_several_is_found():
    task, labels = Multilabel(("0", "4", "6")), np.uint8(DIGITS.target[:, None] == [0, 4, 6])
    labels[0, 1] = 1
    logits = audit.out_of_fold_logits(FEATURES, task.targets(labels), FOLDS)
    findings = audit.judge(task, logits, labels, [*map(str, range(len(labels)))])
    assert ("0", "0;4", "0") in [x[:3] for x in sorted(findings, key=lambda x: x[3])[:5]]


def run_audit(capsys, weights, source, output):
    flags = helpers.flags({"model.pretrained": weights, "data.source": source})
    return helpers.cli(capsys, "audit", "--config", "digits", *flags, "--output", output, "--json")


def read(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.reader(file))


def test_misfiled_photos_come_first(finished_run, tmp_path, capsys):
    photos = helpers.write_digit_photos(tmp_path / "photos", 40, ("=zero", "<i>one", "two"))
    (photos / "=zero/3.png").rename(photos / "two/moved.png")
    (photos / "<i>one/5.png").rename(photos / "=zero/moved.png")
    weights = finished_run / "model"
    # The second replaces the first.
    for _ in range(2):
        status, out, err = run_audit(capsys, weights, photos, tmp_path / "audit.csv")
        assert status == 0, err
    header, *rows = read(tmp_path / "audit.csv")
    assert header[:3] == ["path", "label", "suggested"]
    assert len({row[0] for row in rows}) == json.loads(out)["images"] == 120
    assert sorted(row[:3] for row in rows[:2]) == [
        ["'=zero/moved.png", "'=zero", "<i>one"],
        ["two/moved.png", "two", "'=zero"],
    ]
    page = (tmp_path / "audit.html").read_text()
    assert "two/moved.png" in page and "&lt;i&gt;one" in page and "<i>" not in page
    assert page.count("<img") == json.loads(out)["doubted"]


def test_arrays_are_named_by_their_place_in_the_source(finished_run, tmp_path, capsys):
    x, y = DIGITS.images[:600] / 16, DIGITS.target[:600].copy()
    y[[10, 536]] = (y[[10, 536]] + 1) % 10
    np.savez(tmp_path / "set.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
    run_audit(capsys, finished_run / "model", tmp_path / "set.npz", tmp_path / "audit.csv")
    first = {row[0] for row in read(tmp_path / "audit.csv")[1:7]}
    assert {"image 10", "image 36 of the test set"} <= first


@pytest.mark.parametrize("name", ["labels.csv", "labels.html"])
def test_another_file_is_never_replaced(finished_run, tmp_path, capsys, name):
    (tmp_path / name).write_text("path,label\n")
    status, _, err = run_audit(capsys, finished_run, "digits", tmp_path / "labels.csv")
    assert status == 1 and "not an earlier audit" in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["path,label\n"]


def test_random_features_are_refused(tmp_path, capsys):
    assert "needs pretrained" in run_audit(capsys, None, "digits", tmp_path / "audit.csv")[2]
