"""What a sweep refuses, repeats and reports. Nothing here trains."""

import csv
import dataclasses
import shutil

import pytest

from flaxcnn import UserError
from flaxcnn.studies import charts, sweep, table
from flaxcnn.studies.study import Row, Study, load_study
from flaxcnn.studies.trials import plan
from flaxcnn.training.setup import Setup
from tests import helpers

RATE = "optimizer.learning_rate"
ONE = Study("", [Row("a", "digits", helpers.TINY)], ["top1"], seeds=1)
RATES = Study("", [Row(f"r{r}", "digits", helpers.TINY | {RATE: r}) for r in (0.01, 0.1)])


def begin(trial):
    """Leave what a run has after its first epoch."""
    trial.run.path.mkdir(parents=True)
    trial.run.write_json("run", Setup.prepare(trial.config).record(trial.row.name))
    trial.run.write_json("config", dataclasses.asdict(trial.config))
    trial.run.write_history([{"epoch": 1}])


@pytest.mark.parametrize(
    ("study", "key", "value", "only", "row"),
    [
        ("grid", "train.batch_size", 32, "batch*_rate0.1_*", "batch64_rate0.1_"),
        ("main", "model.name", "vgg", "cifar10_resnet*", "cifar10_resnet18"),
    ],
)
def test_an_override_may_not_erase_what_rows_vary(study, key, value, only, row, tmp_path):
    with pytest.raises(UserError, match=f"{key} erases .* {row}"):
        plan(load_study(study), tmp_path, {key: value}, 1, only)


def test_a_sweep_that_began_with_such_an_override_resumes(tmp_path, capsys):
    alone = dataclasses.replace(RATES, rows=RATES.rows[:1])
    begin(*plan(alone, tmp_path, {RATE: 0.05}, 1, None))
    assert len(plan(RATES, tmp_path, {RATE: 0.05}, 1, None)) == 2
    assert "same config: r0.01, r0.1" in capsys.readouterr().err
    with pytest.raises(UserError, match="erases"):
        plan(RATES, tmp_path, {RATE: 0.2}, 1, None)


def test_one_row_may_be_tried_with_another_value(tmp_path, capsys):
    (trial,) = plan(RATES, tmp_path, {RATE: 0.05}, 1, "r0.1")
    assert trial.config.optimizer.learning_rate == 0.05
    assert "replaces the study's own value in r0.1" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["main", "regularization", "depth", "ablation"])
def test_one_small_data_set_may_stand_in_for_a_studys_own(name, tmp_path):
    study = load_study(name)
    small = {"data.source": "cifar100", "data.image_size": 8, "train.epochs": 2}
    assert len(plan(study, tmp_path, small, 1, None)) == len(study.rows)


def test_the_row_without_augmentation_has_none_on_any_recipe(tmp_path):
    heavy = {"trivial": True, "mixup": 0.2, "cutmix": 1.0, "resized_crop": 0.5, "erasing": 0.1}
    study = load_study("ablation").starting_from(
        "cifar100_hybrid", {f"augment.{name}": value for name, value in heavy.items()}
    )
    (trial,) = plan(study, tmp_path, {}, 1, "no_augmentation")
    assert not any(dataclasses.astuple(trial.config.augment))


@pytest.mark.parametrize("key", ["train.teacher", "model.pretrained"])
def test_a_finished_run_has_its_data_checked_without_its_earlier_weights(key, run_copy, tmp_path):
    options = {key: run_copy, "seed": 3}
    (trial,) = plan(ONE, tmp_path / "out", options, 1, None)
    begin(trial)
    shutil.copytree(run_copy / "model", trial.run.model)
    shutil.copy(run_copy / "report.html", trial.run.report)
    for name in ("trained_on.npz", "summary.json"):
        shutil.copy2(run_copy / name, trial.run.path)
    shutil.rmtree(run_copy)
    options["data.split_seed"] = 0
    assert helpers.train(trial.run.path, options) == trial.run.summary()
    assert plan(ONE, tmp_path / "out", options, 1, None)[0].outcome()
    options["data.source"] = helpers.write_digit_photos(tmp_path / "photos")
    with pytest.raises(UserError, match="other data"):
        helpers.train(trial.run.path, options)
    with pytest.raises(UserError, match="out of date"):
        plan(ONE, tmp_path / "out", options, 1, None)


def test_only_a_sweeps_own_source_may_be_absent(tmp_path):
    options = {"data.source": helpers.write_digit_photos(tmp_path / "photos")}
    begin(*plan(ONE, tmp_path, options, 1, None))
    shutil.rmtree(tmp_path / "photos")
    plan(ONE, tmp_path, options, 1, None)
    with pytest.raises(UserError, match="does not exist"):
        plan(ONE, tmp_path, {"data.source": tmp_path / "fotos"}, 1, None)


@pytest.fixture
def tabulated(tmp_path, monkeypatch):
    """Write a select study's table, given each row's top-1 and what its record says of the data."""
    monkeypatch.setattr(charts, "write", lambda *_: None)
    study = dataclasses.replace(RATES, measures=["top1", "change"], kind="select")
    data = {"source": "x", "held_out": "split", "train_counts": [8], "test_counts": [2]}

    def write(*rows):
        results = []
        for row, (top1, more) in zip(study.rows, rows, strict=False):
            record = {"data": data | {"test_fingerprint": "a"} | more}
            results.append(table.Result(row, [{"top1": top1, "epochs": 1, "record": record}]))
        table.write(study, results, tmp_path)
        return {path.suffix: path.read_text() for path in tmp_path.glob("table.*")}

    return write


def test_rows_with_different_held_out_images_are_not_compared(tabulated):
    assert "validation split: r0.1" in tabulated((0.5, {}), (0.75, {}))[".md"]
    written = tabulated((0.5, {}), (0.75, {"test_fingerprint": "b"}))
    assert "not compared: (r0.01) and (r0.1)" in written[".md"]
    assert "Best" not in written[".md"]
    assert [row["change"] for row in csv.DictReader(written[".csv"].splitlines())] == ["0.0", ""]


def test_timings_are_taken_again_with_other_runtime_options(tmp_path):
    plan(ONE, tmp_path, {}, 1, None)[0].write_note(latency_ms=1.0)
    assert plan(ONE, tmp_path, {}, 1, None)[0].outcome()
    assert not plan(ONE, tmp_path, {"runtime.lowering": "plain"}, 1, None)[0].outcome()


def test_the_best_of_some_rows_is_only_the_best_so_far(tabulated):
    assert "so far: r0.01" in tabulated((0.5, {}))[".md"]


def test_a_run_that_diverged_late_is_run_again_after_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "load_study", lambda _: ONE)
    monkeypatch.setattr(sweep, "train", lambda *_, **__: {"finished": False})
    sweep.sweep("", tmp_path)
    (trial,) = plan(ONE, tmp_path, {}, 1, None)
    begin(trial)
    trial.write_note(record=trial.run.record(), diverged_at=20)
    sweep.sweep("", tmp_path)
    assert trial.run.history()
    sweep.sweep("", tmp_path, {RATE: 0.01})
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["diverged_seed0"]

    # A note of another recipe says nothing about the run beside it.
    begin(*plan(ONE, tmp_path, {RATE: 0.01}, 1, None))
    trial.write_note(record=trial.run.record(), diverged_at=20)
    with pytest.raises(UserError, match="only that run's folder"):
        plan(ONE, tmp_path, {RATE: 0.02}, 1, None)


def test_a_bad_row_is_named_before_any_other_trains(tmp_path, monkeypatch):
    rows = [*ONE.rows, Row("b", "digits", {"data.resize": "pad"})]
    monkeypatch.setattr(sweep, "load_study", lambda _: dataclasses.replace(ONE, rows=rows))
    monkeypatch.setattr(sweep, "train", lambda *_, **__: pytest.fail("A row trained."))
    with pytest.raises(UserError, match=r"Row b: data\.resize"):
        sweep.sweep("", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_row_that_is_refused_at_its_turn_leaves_a_table(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "load_study", lambda _: ONE)
    with pytest.raises(UserError, match=r"Row a: train\.teacher"):
        sweep.sweep("", tmp_path, {"train.teacher": tmp_path / "absent"})
    assert "0 of 1" in (tmp_path / "table.md").read_text()


def test_rows_may_be_a_generator():
    assert Study("", (row for row in RATES.rows)) == RATES


def test_every_format_says_that_held_out_images_were_trained_on(tabulated):
    written = tabulated((0.5, {}), (0.75, {"repeats": 2}))
    assert [text.count("also trained on 2 of") for text in written.values()] == [1, 1, 1]
