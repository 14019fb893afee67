"""The `sweep` command: run what is missing of a study, and write its table."""

import dataclasses
import re
import time
import typing
from numbers import Integral
from pathlib import Path
from typing import Any

import filelock
import jax

from flaxcnn import files
from flaxcnn.console import say
from flaxcnn.errors import Diverged, UserError, brief, suggest
from flaxcnn.reports.formatting import duration
from flaxcnn.reports.terminal import print_line, print_table
from flaxcnn.runs import claim
from flaxcnn.studies import table
from flaxcnn.studies.benchmark import peak_flops
from flaxcnn.studies.study import Kind, Study, load_study
from flaxcnn.studies.timing import median_rate
from flaxcnn.studies.trials import Trial, check_new, forget_outcome, naming, outcomes, plan
from flaxcnn.studies.workloads import Workloads
from flaxcnn.training.setup import Setup
from flaxcnn.training.train import train

MARKER = "sweep.json"
# Guesses at the share of the peak that training reaches. Small models leave a GPU mostly idle.
CPU_UTILIZATION, ACCELERATOR_UTILIZATION = 0.9, 0.2


def sweep(
    study_file: str | Path,
    workdir: Path,
    overrides: dict[str, Any] | None = None,
    *,
    seeds: int | None = None,
    dry_run: bool = False,
    shard: str | None = None,
    only: str | None = None,
) -> None:
    """`train.time_limit` is for the whole sweep, and `seed` is each row's first seed."""
    workdir = files.local_path(workdir)
    study = load_study(study_file)
    check_study(study)
    seeds = study.seeds if seeds is None else seeds
    trials = plan(study, workdir, overrides or {}, seeds, only)
    own = _share(trials, shard)
    check_new(own)
    if dry_run:
        _show_plan(study, own)
        return
    _claim_folder(workdir, study)
    started = time.monotonic()
    for number, trial in enumerate(own, 1):
        if trial.outcome():
            continue
        say(f"\n[{number}/{len(own)}] {trial.row.name}, seed {trial.config.seed}", "bold")
        try:
            with naming(trial.row):
                if not _run(study, trial, time.monotonic() - started):
                    break
        except UserError:
            _write_table(study, trials, workdir)
            raise
        jax.clear_caches()  # Programs stay in the cache on disk, where later runs find them.
    _write_table(study, trials, workdir)


def _write_table(study: Study, trials: list[Trial], workdir: Path) -> None:
    """Of all that the folder holds, whichever rows and seeds were asked for now."""
    results = [table.Result(row, outcomes(workdir / row.name, trials)) for row in study.rows]
    with filelock.FileLock(workdir / claim.LOCK):
        table.write(study, [result for result in results if result.trials], workdir)


def check_study(study: Any) -> None:
    """Check the study before any training, since its table is only written at the end."""
    if not isinstance(study, Study):
        raise UserError(f"get_study() must return a Study, not {brief(study)}.")
    if not study.rows:
        raise UserError("The study has no rows.")
    if not isinstance(study.seeds, Integral):
        raise UserError(f"A study's seeds is a number of runs per row, not {brief(study.seeds)}.")
    if study.kind not in (kinds := typing.get_args(Kind)):
        raise UserError(f"A study's kind cannot be {study.kind!r}. {suggest(study.kind, kinds)}")
    if isinstance(study.measures, str):
        raise UserError(f"A study's measures must be a list, such as [{study.measures!r}].")
    for name in (*study.measures, *(name for row in study.rows for name in row.claimed)):
        if name not in table.MEASURES:
            raise UserError(f"There is no measure {name!r}. {suggest(name, table.MEASURES)}")
    available = [name for name, measure in table.MEASURES.items() if study.kind in measure.kinds]
    for name in study.measures:
        if name not in available:
            raise UserError(
                f"A study of kind {study.kind!r} does not measure {name!r}. "
                f"Choose from: {', '.join(available)}."
            )


def _share(trials: list[Trial], shard: str | None) -> list[Trial]:
    found = re.fullmatch(r"(\d+)/(\d+)", shard or "0/1")
    if not found or int(found[1]) >= int(found[2]):
        raise UserError(f"--shard must be I/N with I from 0 to N - 1, such as 0/4, not {shard!r}.")
    return trials[int(found[1]) :: int(found[2])]


def _claim_folder(workdir: Path, study: Study) -> None:
    workdir.mkdir(parents=True, exist_ok=True)
    marker = workdir / MARKER
    # In this order: another shard writes the marker before anything else.
    if any(workdir.glob("[!.]*")) and not marker.exists():
        raise UserError(f"{workdir} is not empty and is not a sweep. Use another --workdir.")
    with filelock.FileLock(workdir / claim.LOCK):
        if not marker.exists():
            files.write_json(marker, {"title": study.title})
        elif files.read_json(marker)["title"] != study.title:
            raise UserError(f"{workdir} holds another study. Use another --workdir.")


def _run(study: Study, trial: Trial, seconds_used: float) -> bool:
    """False if the time is up."""
    config = trial.config
    if config.train.time_limit is not None:
        if (left := config.train.time_limit - seconds_used) <= 0:
            return False
        config = dataclasses.replace(
            config, train=dataclasses.replace(config.train, time_limit=left)
        )
    forget_outcome(trial.run)
    if study.kind == "measure":
        setup = Setup.prepare(config)
        workloads = Workloads(setup)
        trial.write_note(
            record=setup.record(trial.row.name),
            parameters=setup.costs.parameters,
            macs=setup.costs.macs,
            latency_ms=1000 / median_rate(workloads.latency(), 1.0),
            inference_images_per_second=median_rate(workloads.inference(), 1.0),
        )
        return True
    try:
        return train(config, trial.run.path, alone=True)["finished"]
    except Diverged as error:
        say(f"Diverged at step {error.step}; carrying on.", "yellow")
        trial.write_note(record=trial.run.record(), diverged_at=error.step)
        return True


def _show_plan(study: Study, trials: list[Trial]) -> None:
    """Estimates come from the MACs and this machine's measured peak, without compiling a model."""
    sizes: dict[Any, tuple[int, int]] = {}
    rows, total, rate = [], 0.0, 0.0
    for trial in trials:
        config = trial.config
        key = dataclasses.replace(config.model, dropout=None), config.data
        if key not in sizes:
            with naming(trial.row):
                setup = Setup.prepare(config)
            sizes[key] = setup.costs.macs, len(setup.dataset.train)
            utilization = CPU_UTILIZATION if setup.devices.is_cpu else ACCELERATOR_UTILIZATION
            rate = rate or utilization * peak_flops(setup.devices, 0.3)
        macs, images = sizes[key]
        is_done = bool(trial.outcome())
        epochs = 0 if is_done or study.kind == "measure" else config.train.epochs
        seconds = (2 if config.model.frozen else 6) * macs * images * epochs / rate
        total += seconds
        rows.append(
            [
                trial.row.name,
                str(config.seed),
                str(epochs),
                "done" if is_done else duration(seconds),
            ]
        )
    print_line(study.title, "bold")
    print_table(["Row", "Seed", "Epochs", "Estimate"], rows)
    print_line(f"{len(rows)} runs, roughly {duration(total)} of training, and their compilation.")
