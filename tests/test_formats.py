"""Runs and models of released format versions keep opening."""

import json
import shutil

import numpy as np
import pytest

import flaxcnn
from flaxcnn.inference.evaluate import evaluate
from flaxcnn.runs import Run
from tests import helpers

STORED = helpers.ROOT / "tests/fixtures/run_v1"


@pytest.mark.parametrize(
    ("file", "use"), [("run.json", helpers.train), ("model/model.json", flaxcnn.load)]
)
def test_a_newer_format_is_refused(run_copy, file, use):
    record = json.loads((run_copy / file).read_text())
    (run_copy / file).write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(flaxcnn.UserError, match=r"version 99.*Upgrade"):
        use(run_copy)


def test_a_stored_run_of_version_1_evaluates_and_resumes(tmp_path):
    run = Run(shutil.copytree(STORED, tmp_path / "run"))
    (stored_row,) = run.history()
    assert evaluate(run.path)["loss"] == pytest.approx(stored_row["test_loss"], rel=1e-4)
    config = run.config()
    config["train"]["time_limit"] = None
    assert flaxcnn.train(config, run.path)["finished"]
    first, second = run.history()
    assert first["train_loss"] == stored_row["train_loss"]
    assert second["step"] == 2 * first["step"]
    assert np.isfinite(second["test_loss"])
