"""`train.keep` and `train.patience`."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

import flaxcnn
from flaxcnn.config import TrainConfig
from flaxcnn.runs import Run
from flaxcnn.training.checkpoints import Progress
from flaxcnn.training.results import summarize
from flaxcnn.training.selection import Selection
from tests import helpers

DIGITS = load_digits()
X, Y = DIGITS.images / 16, DIGITS.target
BEST = {"train.keep": "best", "train.patience": 2, "train.epochs": 30}


@pytest.mark.parametrize(
    ("scores", "best", "is_over"),
    [
        ([], None, False),
        ([0.5, 0.7, 0.6], 2, False),
        ([0.5, 0.7, 0.6, 0.7], 2, True),
        ([None, 0.7, None, None], 2, False),
        ([0.1, 0.2, 0.3, 0.4, 0.5], 5, True),
    ],
)
def test_rules(scores, best, is_over):
    rows = [{"epoch": i} | ({"score": s} if s else {}) for i, s in enumerate(scores, 1)]
    selection = Selection(TrainConfig(epochs=5, patience=2), "score")
    assert (selection.best_epoch(rows), selection.is_over(rows)) == (best, is_over)


@pytest.mark.slow
def test_the_best_epoch_is_saved_through_a_stop_and_the_summary_says_how(tmp_path, capsys):
    # Learning the true classes can only lower the score on shifted ones.
    data = {"x_train": X[:960], "y_train": Y[:960], "x_val": X[960:], "y_val": (Y[960:] + 1) % 10}
    config = helpers.config(BEST)

    def stop(row):
        if row["epoch"] == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        flaxcnn.train(config, tmp_path, data=data, callbacks=[stop])
    summary, history = flaxcnn.train(config, tmp_path, data=data), Run(tmp_path).history()
    best = max(history, key=lambda row: row["test_top1"])
    assert summary["finished"] and summary["chosen_on_scored_images"]
    assert summary["kept_epoch"] == best["epoch"] == summary["epochs"] - 2
    assert f"ran out.\nKept epoch {best['epoch']}," in capsys.readouterr().err
    scores = flaxcnn.evaluate(tmp_path, data=data)
    assert scores["loss"] == summary["loss"] == best["test_loss"] != history[-1]["test_loss"]
    assert "unfinished" not in (said := capsys.readouterr().err)
    assert "chose" in said
    assert "same held-out images chose" in Run(tmp_path).report.read_text()


@pytest.mark.slow
def test_a_test_set_has_no_say(tmp_path):
    for name, labels in {"true": Y[960:], "shifted": (Y[960:] + 1) % 10}.items():
        data = {"x_train": X[:400], "y_train": Y[:400], "x_test": X[960:], "y_test": labels}
        summary = flaxcnn.train(helpers.config(BEST), tmp_path / name, data=data)
        history = Run(tmp_path / name).history()
        assert summary["kept_epoch"] == max(history, key=lambda row: row["val_top1"])["epoch"]
        assert (summary["chosen_on_scored_images"], summary["examples"]) == (False, len(labels))
    ours, theirs = helpers.weights(tmp_path / "true"), helpers.weights(tmp_path / "shifted")
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
    data = Run(tmp_path / "true").record()["data"]
    assert (data["train_images"], data["validation_images"]) == (360, 40)


@pytest.mark.parametrize("key", ["train.teacher", "model.pretrained"])
def test_an_earlier_runs_choice_on_the_held_out_images_is_passed_on(key, run_copy):
    def is_flattered(more):
        setup = helpers.prepare({key: run_copy} | more)
        return summarize(setup, Progress(), None)["chosen_on_scored_images"]

    assert not is_flattered({})
    Run(run_copy).write_json(
        "summary", helpers.summary(run_copy) | {"chosen_on_scored_images": True}
    )
    assert is_flattered({})
    assert is_flattered({"data.test_examples": 100})
