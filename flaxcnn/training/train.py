"""One training run, from a config and a folder to a summary."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from flaxcnn import console, effects, files
from flaxcnn.config import Config, recipe, validate
from flaxcnn.config_files import load_config
from flaxcnn.data.dataset import Dataset
from flaxcnn.errors import UserError, brief
from flaxcnn.reports import terminal
from flaxcnn.runs import Run, claim
from flaxcnn.runs.provenance import following_weights
from flaxcnn.runtime import cluster, hardware
from flaxcnn.runtime.backend import GPU_ADVICE
from flaxcnn.runtime.devices import explaining_out_of_memory
from flaxcnn.training import confidence, results
from flaxcnn.training.callbacks import EpochFunction, callbacks_for, refresh_report
from flaxcnn.training.checkpoints import Checkpoints, Progress
from flaxcnn.training.custom import Custom
from flaxcnn.training.interrupts import Interrupts
from flaxcnn.training.loop import Loop
from flaxcnn.training.programs import Programs
from flaxcnn.training.setup import Setup
from flaxcnn.training.state import TrainState

# Several minutes on a laptop.
LONG_RUN_MACS = 5e13


def train(
    config: ConfigDict | Mapping[str, Any] | Config | str | Path,
    workdir: str | Path,
    *,
    data: Mapping[str, Any] | None = None,
    optimizer: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    transforms: Sequence[Any] = (),
    callbacks: Sequence[EpochFunction] = (),
    alone: bool = False,
) -> dict[str, Any]:
    """Train in `workdir`, or resume the run that is there, and return its summary.

    Args:
        config: A config, a config file or the name of a shipped one.
        workdir: The run's folder.
        data: In place of `data.source`: arrays under an .npz's keys, such as "x_train" and
            "y_train", or Grain sources of (image, label) under "train" and "val" or "test".
        optimizer: In place of `config.optimizer`: an Optax optimizer, or a function from the
            run's number of steps to one.
        loss: A function from logits and dense targets to one loss per example.
        transforms: Grain transforms of (image, label), run on the host before `config.augment`.
        callbacks: Functions that get each epoch's row of metrics.jsonl.
        alone: Do not join the other processes, if a launcher started several.
    """
    started = time.monotonic()
    config = validate(load_config(config) if isinstance(config, str | Path) else config)
    run, custom = Run(files.local_path(workdir)), Custom(data, optimizer, loss, transforms)
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise UserError(f"callbacks must be a list of functions, not {brief(callbacks)}.")
    if not alone:
        cluster.join()
    with ExitStack() as stack:
        with cluster.failing_together():
            setup = _claim(run, config, custom, stack)
        cluster.require_same(
            setup and (recipe(config), _fingerprints(setup.dataset), setup.custom_fingerprints),
            "The processes differ in their config, their data or their view of the run folder.",
        )
        if setup is None:
            _say(f"{run.path} has finished already.")
            return run.summary() or {}
        stack.enter_context(explaining_out_of_memory())
        interrupts = stack.enter_context(Interrupts(config.train, setup.devices, started))
        return _train(setup, run, callbacks, interrupts, started)


def _fingerprints(dataset: Dataset) -> tuple[str, str]:
    return dataset.train.fingerprint, dataset.test.fingerprint


def _claim(run: Run, config: Config, custom: Custom, stack: ExitStack) -> Setup | None:
    """Check everything, and only then take the folder. None if the run has finished."""
    config = following_weights(config, run if claim.has_work(run) else None)
    claim.check_folder(run, config)
    if run.is_finished() and custom.is_empty and claim.has_lost_its_data(run, config.data.source):
        claim.check_module(run)
        return None
    setup = Setup.prepare(config, run if claim.has_work(run) else None, custom)
    if cluster.is_leader():
        record = setup.record(run.path.resolve().name)
        stack.enter_context(claim.locked(run))
        # Again: another process may have used the folder while the data was read.
        claim.check_folder(run, config)
        claim.check_record(run, record)
        if run.is_finished():
            claim.note_location(run, record)
            results.complete_report(run)
        else:
            claim.begin(run, config, record, setup.dataset, setup.provenance.trained_on)
            terminal.show_start(record, run.config(), str(run.path))
            for notice in effects.notices(config):
                console.say(notice, "yellow")
            _warn_of_slow_devices(setup)
    return None if run.is_finished() else setup


def _train(
    setup: Setup,
    run: Run,
    callbacks: Sequence[EpochFunction],
    interrupts: Interrupts,
    started: float,
) -> dict[str, Any]:
    checkpoints, total = Checkpoints(run.checkpoints), setup.total_steps
    state, progress = _restore_or_initialize(setup, checkpoints)
    programs = Programs(setup, state.evaluated)
    loop = Loop(
        programs,
        state,
        progress,
        setup.config.train,
        setup.order.steps_per_epoch,
        setup.selection,
        checkpoints,
        interrupts,
        callbacks_for(run, setup, callbacks),
        started,
    )
    try:
        evaluation = loop.run()
    except BaseException as error:
        if interrupts.is_urgent(error):
            raise
        checkpoints.wait()
        if cluster.is_leader() and progress.history:
            refresh_report(run, running=False)
        raise
    variables, task, novelty, scores = loop.kept, setup.task, None, None
    if evaluation:
        evaluation = confidence.calibrated(setup, evaluation)
        task, novelty = evaluation.task, confidence.fit_novelty(setup, programs, variables)
        scores = results.final_scores(setup, programs, run, variables, evaluation)
    checkpoints.wait()
    summary = results.summarize(setup, loop.progress_now(), scores)
    results.publish(setup, run, variables, task, novelty, summary)
    if evaluation:
        if summary["epochs"] < setup.config.train.epochs:
            _say(f"Stopped after epoch {summary['epochs']}, as train.patience ran out.")
        if setup.config.train.keep == "best":
            _say(f"Kept epoch {summary['kept_epoch']}, which had the best validation score.")
        _say(f"Report  {run.report}")
    else:
        _say(f"Stopped at step {progress.step:,} of {total:,}. The same command resumes.")
    return summary


def _restore_or_initialize(setup: Setup, checkpoints: Checkpoints) -> tuple[TrainState, Progress]:
    cluster.require_same(checkpoints.exist(), "Every process must see the same run folder.")
    if not (restored := checkpoints.restore(setup.state_shapes)):
        return setup.initial_state(), Progress()
    state, progress = restored
    _say(f"Resuming from step {progress.step:,} of {setup.total_steps:,}.")
    return setup.devices.replicate(state), progress


def _say(message: str) -> None:
    if cluster.is_leader():
        console.say(message)


def _warn_of_slow_devices(setup: Setup) -> None:
    if hardware.has_unused_gpu():
        console.say(
            "This machine has an NVIDIA GPU, but JAX cannot use it, so this run is on the CPU. "
            + GPU_ADVICE,
            "bold yellow",
        )
    # A backward pass is twice a forward one.
    passes = setup.config.train.epochs * (1 if setup.config.model.frozen else 3)
    macs = setup.costs.macs * len(setup.dataset.train) * (1 if setup.caches_features else passes)
    if setup.devices.is_cpu and macs > LONG_RUN_MACS:
        console.say(
            "This is a long run, and it is on a CPU. For a shorter one lower train.epochs; "
            "Ctrl-C saves, and the same command resumes, on a GPU too.",
            "bold yellow",
        )
