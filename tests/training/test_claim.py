"""A run folder is never overwritten by accident."""

import json
import re
import shutil

import pytest

from flaxcnn import UserError, load_config, train
from flaxcnn.config import IN_MEMORY
from tests import helpers


def snapshot(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_a_finished_run_only_gives_its_result(run_copy):
    before = snapshot(run_copy)
    harmless = {"train.time_limit": 50, "runtime.tensorboard": False, "data.workers": 1}
    assert helpers.train(run_copy, harmless) == helpers.summary(run_copy)
    assert snapshot(run_copy) == before


def test_a_changed_recipe_is_refused_with_its_differences(run_copy):
    before = snapshot(run_copy)
    with pytest.raises(
        UserError, match=r"seed was 0 and is now 1; train\.epochs was 3 and is now 4"
    ):
        helpers.train(run_copy, {"train.epochs": 4, "seed": 1})
    assert snapshot(run_copy) == before


def test_more_epochs_on_a_finished_run_say_how_to_train_on(run_copy):
    with pytest.raises(UserError) as refusal:
        helpers.train(run_copy, {"train.epochs": 5})
    assert f"--config.model.pretrained={run_copy} --config.train.epochs=2" in str(refusal.value)


def test_data_may_move_but_not_change(tmp_path):
    photos = helpers.write_digit_photos(tmp_path / "photos")
    run, short = tmp_path / "run", {"train.time_limit": 1e-6}
    helpers.train(run, short | {"data.source": photos})
    split = json.loads((run / "split.json").read_text())
    assert sorted(split["train"] + split["held_out"]) == sorted(
        path.relative_to(photos).as_posix() for path in photos.rglob("*.png")
    )
    moved = shutil.move(photos, tmp_path / "moved")
    assert helpers.train(run, short | {"data.source": moved})["step"] == 2
    shutil.move(moved / "one/0.png", moved / "two/new.png")
    with pytest.raises(UserError, match="trained on other data"):
        helpers.train(run, {"data.source": moved})


def test_a_folder_that_is_not_a_run_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UserError, match="not empty and is not a run"):
        helpers.train(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_a_run_that_never_took_a_step_may_change_its_recipe(run_copy, tmp_path):
    (tmp_path / "failed").mkdir()
    for name in ("run.json", "config.json"):
        shutil.copy(run_copy / name, tmp_path / "failed")
    assert helpers.train(tmp_path / "failed", {"seed": 1, "train.time_limit": 1e-6})["step"] == 1


def test_only_a_finished_runs_own_source_may_be_absent(tmp_path):
    photos, run = helpers.write_digit_photos(tmp_path / "photos"), tmp_path / "run"
    summary = helpers.train(run, {"data.source": photos})
    shutil.rmtree(photos)
    assert helpers.train(run, {"data.source": photos}) == summary
    with pytest.raises(UserError, match="does not exist"):
        helpers.train(run, {"data.source": tmp_path / "fotos"})


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket/run"])
@pytest.mark.parametrize("command", ["train --config digits", "sweep --config ablation"])
def test_a_url_is_not_taken_for_a_folder(command, url, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, err = helpers.cli(capsys, *command.split(), "--workdir", url)
    assert status == 1
    assert f"{url} is a URL" in err and "Mount the bucket" in err
    assert not any(tmp_path.iterdir())


def test_more_epochs_on_a_finished_run_get_advice_that_works(run_copy, tmp_path, capsys):
    command = "train", "--config", "digits", *helpers.flags({"train.epochs": 4})
    advice = re.findall(r"--config\.\S+", helpers.cli(capsys, *command, "--workdir", run_copy)[2])
    assert helpers.cli(capsys, *command, *advice, "--workdir", tmp_path / "more")[0] == 0
    (first_epoch,) = helpers.history(tmp_path / "more")
    assert first_epoch["train_loss"] < helpers.history(run_copy)[0]["train_loss"] - 0.5


def test_the_config_of_a_run_on_arrays_names_no_source(tmp_path):
    stored = tmp_path / "config.json"
    stored.write_text(json.dumps(helpers.config().to_dict()))
    (tmp_path / "run.json").write_text(json.dumps({"data": {"source": IN_MEMORY}}))
    with pytest.raises(UserError, match="needs your images"):
        train(stored, tmp_path / "again")
    assert load_config(stored, {"data.source": "digits"}).data.source == "digits"
