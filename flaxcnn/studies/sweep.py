"""The `sweep` command: run what is missing of a study, and write its table."""

import dataclasses
import fnmatch
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import jax

from flaxcnn import files
from flaxcnn.config import Config, recipe_differences, validate
from flaxcnn.config_files import load_config, run_config_file
from flaxcnn.console import say
from flaxcnn.errors import Diverged, UserError
from flaxcnn.models import registry
from flaxcnn.reports.formatting import duration
from flaxcnn.reports.terminal import print_line, print_table
from flaxcnn.runs import Run
from flaxcnn.studies import table
from flaxcnn.studies.benchmark import peak_flops
from flaxcnn.studies.study import Row, Study
from flaxcnn.studies.timing import median_rate
from flaxcnn.studies.workloads import Workloads
from flaxcnn.training import claim
from flaxcnn.training.job import Job
from flaxcnn.training.train import train

MARKER = "sweep.json"
# Guesses at the share of the peak that training reaches. Small models leave a GPU mostly idle.
CPU_UTILIZATION, ACCELERATOR_UTILIZATION = 0.9, 0.2


@dataclass(frozen=True)
class Trial:
    """One seed of one row."""

    row: Row
    config: Config
    run: Run

    def write_note(self, **outcome: Any) -> None:
        self.run.path.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(_note(self.run), outcome | {"config": dataclasses.asdict(self.config)})

    def has_ended(self) -> bool:
        outcome = _outcome(self.run)
        return bool(outcome and not recipe_differences(validate(outcome["config"]), self.config))


def _note(run: Run) -> Path:
    """Beside the run folder: the outcome of a trial that leaves no finished run."""
    return run.path.with_suffix(".json")


def _outcome(run: Run) -> dict[str, Any] | None:
    """A trial's figures or its divergence; None while it has yet to end."""
    if run.is_finished():
        facts = {"config": run.config(), "record": run.record(), "history": run.history()}
        return facts | (run.summary() or {})
    return files.read_json(_note(run)) if _note(run).exists() else None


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
    study = run_config_file(study_file, "get_study")
    seeds = study.seeds if seeds is None else seeds
    trials = _trials(study, workdir, overrides or {}, seeds, only)
    own = _share(trials, shard)
    if dry_run:
        _show_plan(study, own)
        return
    _claim_folder(workdir, study)
    started = time.monotonic()
    for number, trial in enumerate(own, 1):
        if trial.has_ended():
            continue
        say(f"\n[{number}/{len(own)}] {trial.row.name}, seed {trial.config.seed}", "bold")
        if not _run(study, trial, time.monotonic() - started):
            break
        jax.clear_caches()  # Programs stay in the cache on disk, where later runs find them.
    # The table is of all that the folder holds, whichever rows and seeds were asked for now.
    planned = {trial.run.path for trial in trials}
    results = [table.Result(row, _outcomes(workdir / row.name, planned)) for row in study.rows]
    with filelock.FileLock(workdir / claim.LOCK):
        table.write(study, [result for result in results if result.trials], workdir)


def _outcomes(folder: Path, planned: set[Path]) -> list[dict[str, Any] | None]:
    found = {path.with_suffix("") for path in folder.glob("seed*")}
    return [
        _outcome(Run(path)) for path in sorted(found | {p for p in planned if p.parent == folder})
    ]


def _trials(
    study: Study, workdir: Path, overrides: dict[str, Any], seeds: int, only: str | None
) -> list[Trial]:
    names = [row.name for row in study.rows]
    if len(set(names)) < len(names) or not all(
        re.fullmatch(r"\w[\w.+=-]*", name) for name in names
    ):
        raise UserError(
            "Rows name their folders, so each needs its own name of letters and digits."
        )
    if seeds < 1:
        raise UserError(f"--seeds must be at least 1, not {seeds}.")
    trials = []
    for row in study.rows:
        if only and not fnmatch.fnmatchcase(row.name, only):
            continue
        config = validate(load_config(row.config, {**row.overrides, **overrides}))
        registry.with_defaults(config.model)
        if study.kind == "select" and config.data.validation_fraction is None:
            raise UserError("This study picks a winner, so it needs data.validation_fraction.")
        # One split for all seeds, so that their spread is that of training alone.
        split_seed = config.seed if config.data.split_seed is None else config.data.split_seed
        data = dataclasses.replace(config.data, split_seed=split_seed)
        for seed in range(config.seed, config.seed + seeds):
            trial = Trial(
                row,
                dataclasses.replace(config, seed=seed, data=data),
                Run(workdir / row.name / f"seed{seed}"),
            )
            claim.check_folder(trial.run, trial.config)
            trials.append(trial)
    if not trials:
        raise UserError(f"No row matches {only!r}. The rows are: {', '.join(names)}.")
    # Every row's first seed before any second one, so that an unfinished table is still whole.
    return sorted(trials, key=lambda trial: trial.config.seed)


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
    if study.kind == "measure":
        job = Job.prepare(config)
        workloads = Workloads(job)
        trial.write_note(
            record=job.record(trial.row.name),
            parameters=job.costs.parameters,
            macs=job.costs.macs,
            latency_ms=1000 / median_rate(workloads.latency(), 1.0),
            inference_images_per_second=median_rate(workloads.inference(), 1.0),
        )
        return True
    try:
        return train(config, trial.run.path, alone=True)["finished"]
    except Diverged as error:
        say(f"Diverged at step {error.step}; carrying on.", "yellow")
        trial.write_note(diverged_at=error.step)
        return True


def _show_plan(study: Study, trials: list[Trial]) -> None:
    """Estimates come from the MACs and this machine's measured peak, without compiling a model."""
    jobs: dict[Any, tuple[int, int]] = {}
    rows, total, rate = [], 0.0, 0.0
    for trial in trials:
        config = trial.config
        key = dataclasses.replace(config.model, dropout=None), config.data
        if key not in jobs:
            job = Job.prepare(config)
            jobs[key] = job.costs.macs, len(job.dataset.train)
            utilization = CPU_UTILIZATION if job.devices.is_cpu else ACCELERATOR_UTILIZATION
            rate = rate or utilization * peak_flops(job.devices, 0.3)
        macs, images = jobs[key]
        is_done = trial.has_ended()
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
