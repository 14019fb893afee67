"""Taking a run folder without ever overwriting someone's work."""

import dataclasses
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import filelock

from flaxcnn import files
from flaxcnn.config import IN_MEMORY, Config, recipe_differences, validate
from flaxcnn.data import sources
from flaxcnn.data.dataset import Dataset
from flaxcnn.errors import UserError
from flaxcnn.models import fingerprint, registry, storage
from flaxcnn.runs.folder import Run, TrainedOn, count_images
from flaxcnn.runs.provenance import recorded_source

LOCK = ".lock"
ELSEWHERE = "Use another --workdir, or delete only that run's folder to start it again."
OTHER_MODULE = "the code of the registered model has changed"


def check_folder(run: Run, config: Config) -> None:
    """Refuse a folder that holds anything but this recipe's run. Writes nothing."""
    if run.path.exists() and not run.path.is_dir():
        raise UserError(f"{run.path} is a file. Give a folder as --workdir.")
    if run.exists():
        run.record()
    elif any(not _is_leftover(entry.name) for entry in run.path.glob("*")):
        raise UserError(f"{run.path} is not empty and is not a run. Use another --workdir.")
    if has_work(run) and (changes := recipe_differences(old := validate(run.config()), config)):
        advice = ELSEWHERE
        if run.is_finished() and (more := config.train.epochs - old.train.epochs) > 0:
            advice = (
                "It has finished, so to train on from its weights, start a "
                f"new run: --config.model.pretrained={shlex.quote(str(run.path))} "
                f"--config.train.epochs={more} and another --workdir."
            )
        raise UserError(f"{run.path} holds another recipe: {'; '.join(changes)}. {advice}")


def has_lost_its_data(run: Run, source: str) -> bool:
    """Whether `source` is the run's own and has gone. Any other missing path is a mistake."""
    recorded = run.record()["data"]["source"]
    if recorded == IN_MEMORY or run.record().get("custom"):
        return False
    is_own = recorded_source(source) == recorded or source == run.config()["data"]["source"]
    return is_own and not sources.exists(source) and not sources.exists(recorded)


def check_record(run: Run, record: dict[str, Any]) -> None:
    """Refuse to resume if the data or the user's own code has changed."""
    if has_work(run) and (changes := run_differences(run, record)):
        raise UserError(
            f"{run.path} was trained on other data or as another model: {'; '.join(changes)}. "
            f"{ELSEWHERE}"
        )
    if has_work(run) and (
        changes := _custom_differences(run.record().get("custom", {}), record["custom"])
    ):
        raise UserError(
            f"Since {run.path} began, {' and '.join(changes)}. Call flaxcnn.train with the same "
            "arguments as then, or use another workdir."
        )


def _custom_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changes = [
        f"the {part} has changed"
        for part in ("optimizer", "loss")
        if (part in old) != (part in new)
        or (part in old and not fingerprint.is_same(old[part], new[part]))
    ]
    return changes + ["the transforms have changed"] * (
        old.get("transforms") != new.get("transforms")
    )


def check_module(run: Run) -> None:
    """Refuse a changed registered model, for a finished run whose data is missing."""
    if _has_other_module(run):
        raise UserError(f"{run.path} was trained as another model: {OTHER_MODULE}. {ELSEWHERE}")


def run_differences(run: Run, record: dict[str, Any]) -> list[str]:
    old = run.record()
    changes = record_differences(old, record)
    if not changes and not old.get("module") and _has_other_module(run):
        return [OTHER_MODULE]
    return changes


def record_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changes = _data_differences(old["data"], new["data"])
    if not changes and old["model"] != new["model"]:
        return [f"the model was {old['model']} and is now {new['model']}"]
    if not changes and len({old.get("teacher"), new.get("teacher")} - {None}) > 1:
        return ["the weights in train.teacher differ"]
    modules = old.get("module"), new.get("module")
    if (
        not changes
        and modules[0]
        and modules[1]
        and not fingerprint.is_same(modules[0], modules[1])
    ):
        return [OTHER_MODULE]
    return changes


def _has_other_module(run: Run) -> bool:
    """Judged by the run's saved model. Runs of the first release have no other evidence."""
    record = run.record()
    is_saved = (run.model / storage.DESCRIPTION).exists()
    if record["model"]["name"] not in registry.REGISTERED or not is_saved:
        return False
    saved = storage.load_model(run.model, quiet=True)
    if record.get("module"):
        return not fingerprint.is_same(record["module"], fingerprint.fingerprint(saved.spec))
    return saved.has_other_module()


@contextmanager
def locked(run: Run) -> Iterator[None]:
    """Hold the run's lock. The operating system releases it however the process ends."""
    run.path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(run.path / LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"Another process is training in {run.path}. Wait for it, or use another --workdir."
        ) from None
    try:
        yield
    finally:
        lock.release()


def begin(
    run: Run, config: Config, record: dict[str, Any], dataset: Dataset, trained_on: TrainedOn
) -> None:
    train, test = dataset.train, dataset.test
    if has_work(run):
        record = record | {"pretrained_fingerprint": run.record().get("pretrained_fingerprint")}
    run.write_json("run", record)
    run.write_json("config", dataclasses.asdict(config))
    run.write_arrays("trained_on", trained_on._asdict())
    if dataset.copies:
        run.write_arrays("copies", dataset.copies._asdict())
    if train.names:
        validation = {"validation": dataset.validation.names} if dataset.validation else {}
        run.write_json("split", {"train": train.names, "held_out": test.names} | validation)


def note_location(run: Run, record: dict[str, Any]) -> None:
    """Record where a finished run's data has moved to, so that `evaluate` finds it."""
    old = run.record()
    if old["data"]["source"] != record["data"]["source"]:
        run.write_json("run", old | {"data": record["data"]})


def has_work(run: Run) -> bool:
    """Whether the run has a checkpoint or a result. If not, its recipe may still change."""
    return run.exists() and (
        any(run.checkpoints.glob("[0-9]*")) or run.model.exists() or bool(run.history())
    )


def _is_leftover(name: str) -> bool:
    return name in (LOCK, f".run.json{files.PARTIAL_SUFFIX}", ".DS_Store")


def _data_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changes = []
    for verb, these, those in (("added", new, old), ("removed", old, new)):
        if names := sorted(set(these["classes"]) - set(those["classes"])):
            changes.append(f"classes {verb}: {', '.join(names)}")
    for split, words in (("train", "training"), ("test", "held-out")):
        before, after = count_images(old, split), count_images(new, split)
        if before != after:
            changes.append(f"there were {before:,} {words} images and are now {after:,}")
        elif old[f"{split}_fingerprint"] != new[f"{split}_fingerprint"]:
            changes.append(f"the {words} images or their labels differ")
    if not changes and old.get("validation_fingerprint") != new.get("validation_fingerprint"):
        changes.append("the validation images or their labels differ")
    if not changes and old["classes"] != new["classes"]:
        changes.append("the classes are in another order")
    return changes
