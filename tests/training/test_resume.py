"""Runs that are killed, stopped, damaged or short of disk. FLAXCNN_KILLS sets how many kills."""

import asyncio
import functools
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
import types
from contextlib import closing

import jax
import numpy as np
import psutil
import pytest

from flaxcnn import UserError
from flaxcnn.data.workers import STOP_SIGNALS
from flaxcnn.errors import Diverged
from flaxcnn.runs import Run
from flaxcnn.runtime.cluster import Ballot
from flaxcnn.training import results
from flaxcnn.training.interrupts import Interrupts
from flaxcnn.training.programs import Programs
from tests import helpers
from tests.helpers import assert_same_run, checkpoint_steps, finish, start_training, wait_for

EVERY_STEP = {"train.checkpoint_seconds": 0}
ONE_STEP = {"train.time_limit": 1e-6}
ENDLESS = {"train.epochs": 100_000, "train.checkpoint_seconds": 1e6}
STREAMED = {"data.device_gb": 0, "data.cache_gb": 0}


@pytest.mark.slow
def test_sigkill_at_any_moment_changes_nothing(tmp_path):
    photos = helpers.write_digit_photos(tmp_path / "photos", per_class=170)
    recipe = {"data.source": photos, "train.epochs": 6, "train.checkpoint_seconds": 0.02}
    helpers.train(tmp_path / "reference", recipe)
    chance, kills, attempt = random.Random(0), int(os.environ.get("FLAXCNN_KILLS", 3)), 0
    while kills:
        attempt += 1
        run = tmp_path / f"run{attempt}"
        # A copy that has no image cache yet.
        own = recipe | {"data.source": shutil.copytree(photos, tmp_path / f"photos{attempt}")}
        while kills and not Run(run).is_finished():
            process = start_training(run, own)
            if chance.random() < 0.2:
                time.sleep(chance.uniform(0.5, 3))  # Importing, caching, restoring or compiling.
            else:
                before = set(run.glob("checkpoints/*"))
                while process.poll() is None and not set(run.glob("checkpoints/*")) - before:
                    if (run / "samples.npz").exists():
                        break
                    time.sleep(0.002)
                time.sleep(chance.uniform(0, 0.6))
            process.kill()
            output = process.communicate()[0]
            assert process.returncode in (0, -signal.SIGKILL), output
            kills -= process.returncode != 0
        helpers.train(run, own)
        assert_same_run(run, tmp_path / "reference")
        assert "refresh" not in (run / "report.html").read_text()


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_signal_saves_and_exits(tmp_path, number):
    # A test run in the background would pass on its ignoring of Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start_training(tmp_path, ENDLESS)
    wait_for(Run(tmp_path).history, process)
    try:
        with pytest.raises(UserError, match="Another process"):
            helpers.train(tmp_path, ENDLESS | ONE_STEP)
    finally:
        process.send_signal(number)
    output = finish(process, 128 + number)
    assert "Traceback" not in output
    stopped = helpers.summary(tmp_path)
    assert not stopped["finished"]
    assert checkpoint_steps(tmp_path) == [stopped["step"]]
    assert helpers.train(tmp_path, ENDLESS | ONE_STEP)["step"] == stopped["step"] + 1


def start_in_own_group(folder, overrides):
    command = [sys.executable, "-m", "flaxcnn.main", "--config", "digits", "--workdir", folder]
    return subprocess.Popen(
        [*command, *helpers.flags(overrides)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in STOP_SIGNALS],
    )


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_workers_too_saves_and_exits(tmp_path, number):
    photos = helpers.write_digit_photos(tmp_path / "photos")
    run, workers = tmp_path / "run", {"data.source": photos, "data.workers": 2}
    process = start_in_own_group(run, ENDLESS | STREAMED | workers)
    try:
        wait_for(Run(run).history, process)
        children = psutil.Process(process.pid).children()
    finally:
        os.killpg(process.pid, number)
    assert "Traceback" not in finish(process, 128 + number)
    assert checkpoint_steps(run) == [helpers.summary(run)["step"]]
    assert not [child for child in children if is_alive(child)]


def is_alive(process):
    psutil.wait_procs([process], timeout=2)
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_closed_output_saves(tmp_path):
    process = start_in_own_group(tmp_path, ENDLESS)
    try:
        wait_for(Run(tmp_path).history, process)
        process.stdout.close()
        assert process.wait(timeout=240) != 0
    finally:
        process.kill()
    assert checkpoint_steps(tmp_path) == [Run(tmp_path).history()[-1]["step"]]


@pytest.mark.slow
def test_a_file_that_disappears_saves_and_the_run_resumes_exactly(tmp_path, monkeypatch):
    photos = helpers.write_digit_photos(tmp_path / "photos")
    recipe = STREAMED | {"data.source": photos, "train.epochs": 20, "train.evaluate_every": 20}
    helpers.train(tmp_path / "reference", recipe)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"one/\d+\.png"):
        move = functools.cache(lambda: (photos / "one").rename(tmp_path / "away"))
        patch.setattr(Run, "write_history", lambda _, rows: rows and move())
        helpers.train(tmp_path / "run", recipe)
    assert 0 < checkpoint_steps(tmp_path / "run")[0] < 20
    (tmp_path / "away").rename(photos / "one")
    helpers.train(tmp_path / "run", recipe)
    assert_same_run(tmp_path / "run", tmp_path / "reference")


def test_a_stop_during_evaluation_neither_doubles_nor_loses_its_row(
    finished_run, tmp_path, monkeypatch
):
    evaluate = Programs.evaluate

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return evaluate(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Programs, "evaluate", interrupted)
        helpers.train(tmp_path)
    assert checkpoint_steps(tmp_path) == [12]
    helpers.train(tmp_path)
    assert_same_run(tmp_path, finished_run)


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_steps")
    for _ in range(2):
        assert not helpers.train(folder, ONE_STEP)["finished"]
    assert checkpoint_steps(folder) == [1, 2]
    return folder


@pytest.fixture
def stopped(two_steps, tmp_path):
    return shutil.copytree(two_steps, tmp_path / "stopped")


def test_resuming_is_exact_and_disk_use_is_bounded(stopped, finished_run):
    helpers.train(stopped, EVERY_STEP)
    assert_same_run(stopped, finished_run)
    assert checkpoint_steps(stopped) == [35, 36]


def test_checkpoints_follow_the_clock(finished_run):
    assert checkpoint_steps(finished_run) == [36]


def test_resuming_on_other_devices_and_lowering(stopped, finished_run):
    helpers.train(stopped, {"runtime.devices": 1, "runtime.lowering": "plain"})
    assert_same_run(stopped, finished_run, tolerance=2e-3)


@pytest.mark.slow
def test_resuming_within_a_block_of_steps(stopped, finished_run):
    helpers.train(stopped, {"runtime.steps_per_dispatch": 5, "runtime.deterministic": False})
    assert_same_run(stopped, finished_run, tolerance=2e-3)


@pytest.fixture
def on_cpu():
    if jax.default_backend() == "cpu":
        pytest.skip("needs an accelerator")
    return {"JAX_PLATFORMS": "cpu"}


def test_an_accelerators_checkpoint_resumes_on_a_cpu(on_cpu, stopped, finished_run):
    finish(start_training(stopped, env=on_cpu))
    assert_same_run(stopped, finished_run, tolerance=2e-3)


def test_an_accelerators_model_predicts_the_same_on_a_cpu(on_cpu, finished_run):
    command = [sys.executable, "-m", "flaxcnn.main", "evaluate", finished_run, "--json"]
    scores = json.loads(subprocess.check_output(command, env=os.environ | on_cpu))
    summary = helpers.summary(finished_run)
    assert scores["top1"] == summary["top1"]
    assert scores["loss"] == pytest.approx(summary["loss"], abs=1e-5)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def largest_file(folder):
    return max((p for p in folder.rglob("d/*") if p.is_file()), key=lambda p: p.stat().st_size)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(largest_file(folder)),
        lambda folder: os.truncate(largest_file(folder), 100),
        lambda folder: shutil.rmtree(folder / "progress"),
        lambda folder: (folder / "state/_METADATA").write_text("{"),
    ],
)
def test_a_damaged_newest_checkpoint_falls_back(stopped, finished_run, damage, capsys):
    damage(stopped / "checkpoints/2")
    helpers.train(stopped)
    assert "Falling back to the checkpoint at step 1" in capsys.readouterr().err
    assert_same_run(stopped, finished_run)
    assert len(list(stopped.glob("damaged_checkpoints/2-*/state"))) == 1


@pytest.mark.parametrize("entry", ["2", "2/state", "2/progress/metadata"])
def test_an_unreadable_checkpoint_is_left_alone(stopped, tmp_path, entry):
    """A link to a disk that is not mounted, since permissions would not stop root."""
    path = stopped / "checkpoints" / entry
    path.rename(tmp_path / "unmounted")
    path.symlink_to(tmp_path / "mounted")
    with pytest.raises(UserError, match=f"Cannot read {path}"):
        helpers.train(stopped)
    (tmp_path / "unmounted").rename(tmp_path / "mounted")
    assert helpers.train(stopped, ONE_STEP)["step"] == 3


def test_a_run_with_only_damaged_checkpoints_is_not_restarted(stopped):
    for step in "12":
        os.truncate(largest_file(stopped / "checkpoints" / step), 100)
    with pytest.raises(UserError, match="Every checkpoint"):
        helpers.train(stopped)
    assert checkpoint_steps(stopped) == [1, 2]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.slow
def test_a_write_that_fails_leaves_earlier_checkpoints_whole(stopped, finished_run):
    process = start_training(stopped, EVERY_STEP, {"JAX_ENABLE_COMPILATION_CACHE": "false"})
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    output = finish(process, 1)
    assert "Could not write a checkpoint" in output
    assert "Traceback" not in output
    assert checkpoint_steps(stopped) == [1, 2]
    helpers.train(stopped)
    assert_same_run(stopped, finished_run)


def test_only_abandoned_checkpoint_writes_are_kept_out_of_the_log(two_steps, caplog):
    """Whether the test above abandons any is a matter of timing."""
    with closing(asyncio.new_event_loop()) as loop:
        for path in "checkpoints/3.orbax-checkpoint-tmp/state", "the user's own":
            loop.create_future().set_exception(ValueError(f"Error writing {path}"))
    errors = [str(record.exc_info[1]) for record in caplog.records if record.exc_info]
    assert errors == ["Error writing the user's own"]


def test_divergence_names_its_step_and_keeps_a_good_checkpoint(tmp_path):
    wild = {"optimizer.learning_rate": 1e9}
    with pytest.raises(Diverged, match=r"at step \d+") as raised:
        helpers.train(tmp_path, wild | EVERY_STEP)
    assert checkpoint_steps(tmp_path)[-1] == raised.value.step - 1
    assert all(np.isfinite(row["train_loss"]) for row in Run(tmp_path).history())
    with pytest.raises(Diverged) as without_checkpoints:
        helpers.train(tmp_path / "../unsaved", wild)
    assert without_checkpoints.value.step <= raised.value.step + 1


def test_a_signal_as_the_run_ends_is_passed_on(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "samples", lambda *_: signal.raise_signal(signal.SIGTERM) or {})
    with pytest.raises(SystemExit):
        helpers.train(tmp_path)
    assert Run(tmp_path).is_finished()


def test_a_save_agreed_during_an_evaluation_still_happens(monkeypatch):
    answers = [[False, False]]
    monkeypatch.setattr(Ballot, "vote", lambda _, *flags: answers.append(flags) or answers.pop(0))
    setup = helpers.prepare(EVERY_STEP)
    interrupts = Interrupts(setup.config.train, setup.devices, time.monotonic())
    assert not interrupts.after_steps(True)
    interrupts.during_pass()
    assert interrupts.after_steps(True)


def test_a_full_disk_is_noticed_before_writing(stopped, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="the disk is full"):
        helpers.train(stopped, EVERY_STEP)
    assert sorted(path.name for path in (stopped / "checkpoints").iterdir()) == ["1", "2"]
