"""The runs that a study needs, and their outcomes. A row's seeds must differ in nothing else."""

import dataclasses
import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flaxcnn import files
from flaxcnn.config import Config, recipe_differences, validate
from flaxcnn.config_files import load_config
from flaxcnn.data import sources
from flaxcnn.errors import UserError
from flaxcnn.models import registry
from flaxcnn.models.pretrained import load_pretrained
from flaxcnn.runs import Run
from flaxcnn.studies.study import Row, Study
from flaxcnn.training import claim
from flaxcnn.training.job import Job, split_seed_for

# A "config", a run's "record", and its figures. A divergence has "diverged_at", and may lack both.
Outcome = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """One seed of one row."""

    row: Row
    config: Config
    run: Run
    # What a run begun now would record, if there are earlier ones to check and the data is at hand.
    record: dict[str, Any] | None

    def write_note(self, **outcome: Any) -> None:
        self.run.path.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(_note(self.run), outcome | {"config": dataclasses.asdict(self.config)})

    def outcome(self) -> Outcome | None:
        """None while it has yet to end. A note about another recipe or other data is no end."""
        found = _read_outcome(self.run)
        wanted = {"config": dataclasses.asdict(self.config), "record": self.record}
        return None if found is None or _differences(found, wanted) else found


def plan(
    study: Study, workdir: Path, overrides: dict[str, Any], seeds: int, only: str | None
) -> list[Trial]:
    """Every row's first seed before any second one, so that an unfinished table is still whole."""
    names = [row.name for row in study.rows]
    if len(set(names)) < len(names) or not all(
        re.fullmatch(r"\w[\w.+=-]*", name) for name in names
    ):
        raise UserError(
            "Rows name their folders, so each needs its own name of letters and digits."
        )
    if seeds < 1:
        raise UserError(f"--seeds must be at least 1, not {seeds}.")
    trials, records = [], {}
    for row in study.rows:
        if only and not fnmatch.fnmatchcase(row.name, only):
            continue
        config, folder = _config(study, row, overrides), workdir / row.name
        planned, earlier = range(config.seed, config.seed + seeds), _seeds_in(folder)
        # Rows mostly share their data, which is slow to read.
        data = config.data, config.model.pretrained
        if earlier and data not in records and sources.exists(config.data.source):
            records[data] = Job.prepare(config).record(row.name)
        # Earlier seeds join the row's mean, so they are checked even if not asked for now.
        for seed in sorted({*planned, *earlier}):
            seeded = dataclasses.replace(config, seed=seed)
            trial = Trial(row, seeded, _run(folder, seed), records.get(data))
            claim.check_folder(trial.run, trial.config)
            if trial.record:
                claim.check_data(trial.run, trial.record)
            if seed in planned:
                trials.append(trial)
    if not trials:
        raise UserError(f"No row matches {only!r}. The rows are: {', '.join(names)}.")
    return sorted(trials, key=lambda trial: trial.config.seed)


def outcomes(folder: Path, planned: Sequence[Trial]) -> list[Outcome | None]:
    """Of each seed that a row's folder holds or is planned to hold; None if it has yet to end."""
    own = [trial for trial in planned if trial.run.path.parent == folder]
    seeds = sorted({*_seeds_in(folder), *(trial.config.seed for trial in own)})
    runs = [_run(folder, seed) for seed in seeds]
    if own:
        return [dataclasses.replace(own[0], run=run).outcome() for run in runs]
    found = [_read_outcome(run) for run in runs]
    ended = [outcome for outcome in found if outcome and "diverged_at" not in outcome]
    for other in ended[1:]:
        if changes := _differences(ended[0], other):
            raise UserError(
                f"The seeds in {folder} cannot be averaged: {'; '.join(changes)}. "
                "Move the odd ones away, and run the command again."
            )
    return found


def _config(study: Study, row: Row, overrides: dict[str, Any]) -> Config:
    config = validate(load_config(row.config, {**row.overrides, **overrides}))
    start = load_pretrained(registry.with_defaults(config.model))
    if study.kind == "select" and config.data.validation_fraction is None:
        raise UserError("This study picks a winner, so it needs data.validation_fraction.")
    # One split for all seeds, so that their spread is that of training alone.
    data = dataclasses.replace(config.data, split_seed=split_seed_for(config, start))
    return dataclasses.replace(config, data=data)


def _run(folder: Path, seed: int) -> Run:
    return Run(folder / f"seed{seed}")


def _note(run: Run) -> Path:
    """Beside the run folder: the outcome of a trial that leaves no finished run."""
    return run.path.with_suffix(".json")


def _seeds_in(folder: Path) -> set[int]:
    names = (re.fullmatch(r"seed(\d+)(\.json)?", path.name) for path in folder.glob("seed*"))
    return {int(name[1]) for name in names if name}


def _read_outcome(run: Run) -> Outcome | None:
    if run.is_finished():
        facts = {"config": run.config(), "record": run.record(), "history": run.history()}
        return facts | (run.summary() or {})
    return files.read_json(_note(run)) if _note(run).exists() else None


def _differences(old: Outcome, new: Outcome) -> list[str]:
    """Apart from the seed."""
    changes = recipe_differences(*(validate(each["config"] | {"seed": 0}) for each in (old, new)))
    if old.get("record") and new["record"]:
        changes += claim.data_differences(old["record"]["data"], new["record"]["data"])
    return changes
