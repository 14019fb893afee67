"""Training on from an earlier model never scores the images that it trained on in silence."""

import json
import shutil

import pytest

from flaxcnn import UserError
from flaxcnn.inference.evaluate import evaluate
from flaxcnn.runs import Run
from flaxcnn.studies.study import Row, Study
from flaxcnn.studies.trials import plan
from flaxcnn.training.job import Job
from tests import helpers


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    photos = helpers.write_digit_photos(folder / "photos", 10)
    helpers.train(folder / "run", {"data.source": photos, "seed": 5})
    return folder / "run"


def split(run):
    return {
        part: set(names) for part, names in json.loads((run / "split.json").read_text()).items()
    }


def further(start, photos, **more):
    return {"model.pretrained": start, "data.source": photos} | more


def test_a_run_a_copied_model_and_a_sweep_keep_the_split(parent, tmp_path, capsys):
    photos, copy = parent.with_name("photos"), shutil.copytree(parent / "model", tmp_path / "copy")
    for start in parent, copy:
        options = further(start, photos)
        (trial,) = plan(Study("", [Row("row", "digits", helpers.TINY)]), tmp_path, options, 1, None)
        for job in helpers.job(options), Job.prepare(trial.config):
            assert set(job.dataset.test.names) == split(parent)["held_out"]
        assert ("without its run" in capsys.readouterr().err) == (start == copy)


def test_no_ancestors_image_is_held_out_of_a_grown_folder(parent, tmp_path):
    grown, child = helpers.write_digit_photos(tmp_path / "grown", 30), tmp_path / "child"
    options = further(parent, grown, **{"data.split_seed": 1, "data.train_examples": 24})
    helpers.train(child, options | {"train.time_limit": 1e-6})
    summary = helpers.train(child, options)
    assert summary["examples"] == 18
    assert not split(child)["held_out"] & split(parent)["train"]
    assert evaluate(child)["loss"] == pytest.approx(summary["loss"])

    grandchild = helpers.job(further(child, grown, **{"data.split_seed": 2})).dataset
    assert not set(grandchild.test.names) & (split(parent)["train"] | split(child)["train"])
    assert grandchild.repeats == 0


def test_with_nothing_unseen_there_is_no_score(parent, tmp_path):
    photos = shutil.copytree(parent.with_name("photos"), tmp_path / "photos")
    for name in split(parent)["held_out"]:
        (photos / name).unlink()
    with pytest.raises(UserError, match="have not trained on"):
        helpers.job(further(parent, photos))


def test_a_held_out_folder_of_seen_images_is_on_record(parent, tmp_path, capsys):
    photos = shutil.copytree(parent.with_name("photos"), tmp_path / "photos")
    name = min(split(parent)["train"])
    (photos / "val" / name).parent.mkdir(parents=True)
    (photos / name).rename(photos / "val" / name)
    helpers.train(tmp_path / "run", further(parent, photos, **{"train.time_limit": 1e-6}))
    assert f"flatters the score: val/{name}" in capsys.readouterr().err
    assert "also trained on 1 of" in Run(tmp_path / "run").report.read_text()
