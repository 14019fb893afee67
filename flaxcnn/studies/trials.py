"""The runs that a study needs, and their outcomes. A row's seeds must differ in nothing else."""

import dataclasses
import fnmatch
import itertools
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flaxcnn import console, effects, files
from flaxcnn.config import Config, ModelConfig, recipe_differences, validate
from flaxcnn.config_files import load_config
from flaxcnn.data import sources
from flaxcnn.errors import UserError
from flaxcnn.models import registry
from flaxcnn.runs import Run, claim
from flaxcnn.runs.provenance import (
    find_pretrained,
    following_weights,
    recorded_source,
    split_seed_for,
)
from flaxcnn.studies.distinct import check_overrides
from flaxcnn.studies.study import Row, Study
from flaxcnn.tasks import TASKS, task_named
from flaxcnn.training.selection import chooses_an_epoch
from flaxcnn.training.setup import Setup
from flaxcnn.training.teacher import Teacher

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
        outcome["config"] = dataclasses.asdict(self.config)
        files.write_json(_note(self.run), outcome)
        # Other seeds' notes about another recipe are out of date now.
        for run in _runs_in(self.run.path.parent).values():
            if (other := _read_note(run)) and _differences(other, outcome):
                forget_outcome(run)

    def outcome(self) -> Outcome | None:
        """The trial's result, or None if it has none for this recipe and data."""
        found = _read_outcome(self.run)
        if found is None or self.run.is_finished():
            return found
        wanted = {"config": dataclasses.asdict(self.config), "record": self.record}
        return None if _differences(found, wanted) else found


def plan(
    study: Study, workdir: Path, overrides: dict[str, Any], seeds: int, only: str | None
) -> list[Trial]:
    """The runs to do, ordered by seed so that an unfinished table has a result in every row."""
    names = [row.name for row in study.rows]
    if len(set(names)) < len(names) or not all(
        re.fullmatch(r"\w[\w.+=-]*", name) for name in names
    ):
        raise UserError(
            "Each row needs a unique name of letters and digits, which names its folder."
        )
    if seeds < 1:
        raise UserError(f"--seeds must be at least 1, not {seeds}.")
    trials: list[Trial] = []
    records: dict[Any, dict[str, Any]] = {}
    # All of a sweep reads and splits its data as its first runs did.
    runs = (run for name in names for run in _runs_in(workdir / name).values())
    stored = [run for run in runs if claim.has_work(run)]
    kept = {"data.rules": min(run.kept().rules for run in stored)} if stored else {}
    rows = [row for row in study.rows if fnmatch.fnmatchcase(row.name, only or "*")]
    configs = {}
    for row in rows:
        with naming(row):
            settings = {**row.overrides, **kept, **overrides}
            configs[row.name] = validate(load_config(row.config, settings))
    begun = [validate(run.config()) for run in stored if run.path.parent.name in configs]
    check_overrides(study, configs, overrides, begun)
    for row in rows:
        config = configs[row.name]
        if study.kind == "select" and config.data.validation_fraction is None:
            raise UserError("This study picks a winner, so it needs data.validation_fraction.")
        if (scored := {"clean_train_top1", "gap"} & set(study.measures)) and (
            not config.train.score_training_set
        ):
            raise UserError(
                f"The measure {min(scored)!r} needs train.score_training_set=True in every row, "
                f"and {row.name} does not have it."
            )
        with naming(row):
            trials += _plan_row(row, config, workdir / row.name, seeds, records)
    if not trials:
        raise UserError(f"No row matches {only!r}. The rows are: {', '.join(names)}.")
    _check_task(study, trials)
    _refuse_alike_rows(trials)
    return sorted(trials, key=lambda trial: trial.config.seed)


@contextmanager
def naming(row: Row) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Row {row.name}: {error}") from error


def check_new(trials: Sequence[Trial]) -> None:
    """Refuse now what training would refuse only at a row's turn. This reads the rows' data."""
    new: dict[Config, Trial] = {}
    for trial in trials:
        config = trial.config
        # Nothing below depends on these, and a grid has many of them.
        optimizer = dataclasses.replace(config.optimizer, learning_rate=1, weight_decay=0)
        key = dataclasses.replace(
            config, seed=0, model=network_of(config.model), optimizer=optimizer, inherited=()
        )
        if not (claim.has_work(trial.run) or trial.outcome()):
            new.setdefault(key, trial)
    read = set()
    for number, trial in enumerate(new.values(), 1):
        console.say(f"Checking {trial.row.name} ({number} of {len(new)})")
        try:
            find_pretrained(registry.with_defaults(trial.config.model))
            Teacher.named_in(trial.config)
        except UserError:  # Another row may yet make the weights.
            continue
        # The notes on one data set are shown once.
        notes = console.progress.capture() if trial.config.data in read else nullcontext()
        read.add(trial.config.data)
        with naming(trial.row), notes:
            Setup.prepare(trial.config)


def _plan_row(
    row: Row, config: Config, folder: Path, seeds: int, records: dict[Any, dict[str, Any]]
) -> list[Trial]:
    """`records` is shared among rows, since most have the same data and it is slow to read."""
    earlier = _runs_in(folder)
    begun = next(filter(_has_work, earlier.values()), None)
    config = following_weights(config, begun)
    options = registry.with_defaults(config.model)
    if begun:
        # Later seeds repeat the stored recipe, whatever it holds that has no effect.
        inherited = load_config(begun.path / "config.json").inherited
        config = dataclasses.replace(config, inherited=inherited)
    effects.refuse_unused(config)
    try:
        pretrained = find_pretrained(options, resuming=bool(begun))
        teacher = Teacher.named_in(config)
        can_prepare = True
    except UserError:  # Another row may yet make the weights. If not, training will say so.
        pretrained, teacher = None, None
        can_prepare = bool(begun and begun.is_finished())
    # One split for all seeds, so that their spread is that of training alone.
    split_seed = split_seed_for(config, teacher, pretrained)
    if begun and config.data.split_seed is None:
        split_seed = begun.record()["data"]["split_seed"]
    data = dataclasses.replace(config.data, split_seed=split_seed)
    config = dataclasses.replace(config, data=data)

    planned = {seed: folder / f"seed{seed}" for seed in range(config.seed, config.seed + seeds)}
    runs = earlier | {seed: Run(path) for seed, path in planned.items()}
    # Earlier seeds join the row's mean, so they are checked even if not asked for now.
    for seed, run in runs.items():
        if not _has_diverged(run):
            claim.check_folder(run, dataclasses.replace(config, seed=seed))
    sets_aside = config.task, chooses_an_epoch(config.train), config.train.calibrate
    key = (
        data,
        sets_aside,
        network_of(options),
        (options.pretrained or config.train.teacher) and row.name,
    )
    if earlier and can_prepare and key not in records and not _is_lost(data.source, earlier):
        records[key] = Setup.prepare(config, begun).record(row.name)
    record = records.get(key)
    for run in filter(_has_work, runs.values()):
        if record and (
            changes := claim.run_differences(run, record) + _other_pretrained(run.record(), record)
        ):
            raise UserError(f"{run.path} is out of date: {'; '.join(changes)}. {claim.ELSEWHERE}")
    return [Trial(row, dataclasses.replace(config, seed=s), runs[s], record) for s in planned]


def _is_lost(source: str, runs: dict[int, Run]) -> bool:
    """Whether `source` is the runs' own and has gone. Any other missing path is a mistake."""
    if sources.exists(source):
        return False
    stored = [_read_note(run) for run in runs.values()]
    stored += [_facts(run) for run in runs.values() if claim.has_work(run)]
    return any(
        source == each["config"]["data"]["source"]
        or (each.get("record") and recorded_source(source) == each["record"]["data"]["source"])
        for each in filter(None, stored)
    )


def network_of(options: ModelConfig) -> ModelConfig:
    """Without the dropout rate where it is only an argument of the step."""
    is_built_in = options.name in registry.BUILT_IN
    return dataclasses.replace(options, dropout=None) if is_built_in else options


def _check_task(study: Study, trials: Sequence[Trial]) -> None:
    name, *others = sorted({trial.config.task for trial in trials})
    if others:
        raise UserError(f"A study's rows need one task, and these have {name} and {others[0]}.")
    own = task_named(name).measures
    for measure in study.measures:
        key = measure.removeprefix("clean_train_")
        if key not in own and any(key in task.measures for task in TASKS.values()):
            raise UserError(
                f"A {name} run has no {measure!r}. In the study's measures, use {', '.join(own)}."
            )


def _refuse_alike_rows(trials: Sequence[Trial]) -> None:
    """One row may inherit an unused option that another turns off, and each is fine by itself."""
    seen: dict[str, Trial] = {}
    for trial in trials:
        if claim.has_work(trial.run):
            continue
        other = seen.setdefault(repr(effects.effective_recipe(trial.config)), trial)
        changes = recipe_differences(other.config, trial.config)
        if changes and other.config.data.source == trial.config.data.source:
            raise UserError(
                f"Rows {other.row.name} and {trial.row.name} differ only in what has no effect on "
                f"them: {'; '.join(changes)}. Remove one of them."
            )


def outcomes(folder: Path, planned: Sequence[Trial]) -> list[Outcome | None]:
    """Of each seed that a row's folder holds or is planned to hold; None if it has yet to end."""
    own = {trial.config.seed: trial for trial in planned if trial.run.path.parent == folder}
    runs = _runs_in(folder) | {seed: trial.run for seed, trial in own.items()}
    found = {
        seed: dataclasses.replace(own[min(own)], run=run).outcome() if own else _read_outcome(run)
        for seed, run in sorted(runs.items())
    }
    # Again, for the rows not asked for now, and for data that changed as the sweep ran.
    ended = [(seed, each) for seed, each in found.items() if each and "diverged_at" not in each]
    for (first, old), (second, new) in itertools.pairwise(ended):
        if changes := _differences(old, new):
            raise UserError(
                f"seed{first} and seed{second} in {folder} cannot be averaged: "
                f"{'; '.join(changes)}. Move one away, and run the command again."
            )
    return list(found.values())


def forget_outcome(run: Run) -> None:
    """Drop an outdated note. A run that diverged makes way, but keeps its checkpoints."""
    if _has_diverged(run):
        aside = run.path.with_name(f"diverged_{run.path.name}")
        shutil.rmtree(aside, ignore_errors=True)
        run.path.rename(aside)
    _note(run).unlink(missing_ok=True)


def _has_diverged(run: Run) -> bool:
    """Whether the folder holds the very run that its note says diverged."""
    note = _read_note(run) or {}
    if "diverged_at" not in note or not claim.has_work(run) or run.is_finished():
        return False
    return not _differences(note, _facts(run))


def _has_work(run: Run) -> bool:
    return claim.has_work(run) and not _has_diverged(run)


def _note(run: Run) -> Path:
    """Beside the run folder: the outcome of a trial that leaves no finished run."""
    return run.path.with_suffix(".json")


def _runs_in(folder: Path) -> dict[int, Run]:
    """By seed, including those that have only a note."""
    names = (
        re.fullmatch(r"seed(\d+)(\.json)?", path.name) for path in sorted(folder.glob("seed*"))
    )
    return {int(name[1]): Run(folder / f"seed{name[1]}") for name in names if name}


def _read_note(run: Run) -> Outcome | None:
    return files.read_json(_note(run)) if _note(run).exists() else None


def _read_outcome(run: Run) -> Outcome | None:
    if run.is_finished():
        return _facts(run) | (run.summary() or {})
    return _read_note(run)


def _facts(run: Run) -> Outcome:
    return {"config": run.config(), "record": run.record(), "history": run.history()}


def _differences(old: Outcome, new: Outcome) -> list[str]:
    """How two outcomes differ, apart from their seeds."""
    before, after = (validate(each["config"] | {"seed": 0}) for each in (old, new))
    changes = recipe_differences(before, after)
    if "latency_ms" in old and before.runtime != after.runtime:
        changes.append("they were timed with different runtime options")
    if old.get("record") and new["record"]:
        changes += claim.record_differences(old["record"], new["record"])
        changes += _other_pretrained(old["record"], new["record"])
    return changes


def _other_pretrained(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    starts = {record.get("pretrained_fingerprint") for record in (old, new)} - {None}
    return ["the weights in model.pretrained differ"] if len(starts) > 1 else []
