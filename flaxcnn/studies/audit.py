"""The `audit` command: likely wrong labels, from out-of-fold predictions on frozen features."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flaxcnn import files
from flaxcnn.config import Config
from flaxcnn.console import say
from flaxcnn.data import split
from flaxcnn.data.dataset import Split
from flaxcnn.errors import UserError
from flaxcnn.inference.forward import Forward
from flaxcnn.progress import counting
from flaxcnn.reports import galleries, pages, terminal
from flaxcnn.reports.csv_text import csv_file, safe_cell
from flaxcnn.reports.formatting import counted, number
from flaxcnn.runs import Run
from flaxcnn.runtime.devices import explaining_out_of_memory
from flaxcnn.tasks import Task
from flaxcnn.training.feed import Feed
from flaxcnn.training.setup import Setup

HEADER = "path,label,suggested,label_probability,suggested_probability"
FOLDS = 10
# Of the ridge regression, per standardised feature.
PENALTY = 0.25
# Makes its outputs, which are near 0 or 1, about the size of logits. Calibration does the rest.
LOGIT_SCALE = 10
MOST_PICTURES, MOST_PRINTED = 200, 10


class Finding(NamedTuple):
    path: str
    label: str
    suggested: str
    label_probability: float
    suggested_probability: float


def audit(config: Config, output: Path) -> dict[str, Any]:
    """Write a row for every image, worst first, and a page with pictures of the first ones."""
    page = output.with_suffix(".html")
    _check(config, output, page)
    with explaining_out_of_memory():
        setup = Setup.prepare(config)
        task, dataset = setup.task, setup.dataset
        for line in terminal.left_out([vars(file) for file in dataset.skipped]):
            say(line, "yellow")
        parts = [part for part in (dataset.train, dataset.validation, dataset.test) if part]
        features = _features(setup, parts)
    labels = np.concatenate([part.labels for part in parts])
    logits = out_of_fold_logits(features, task.targets(labels), _folds(parts, labels, config.seed))
    images = [(part, row) for part in parts for row in range(len(part))]
    findings = judge(task, logits, labels, [part.name_of(row) for part, row in images])
    order = sorted(
        range(len(findings)),
        key=lambda i: (findings[i].label == findings[i].suggested, findings[i].label_probability),
    )
    doubted = [i for i in order if findings[i].label != findings[i].suggested]

    def picture(part: Split, row: int) -> str:
        return galleries.thumbnail_url(part.images[np.array([row])][0])

    result = {"images": len(order), "doubted": len(doubted), "csv": str(output), "html": str(page)}
    _write_csv(output, [findings[i] for i in order])
    shown = [(findings[i], picture(*images[i])) for i in doubted[:MOST_PICTURES]]
    look = galleries.look(dataset.framing.size)
    files.write_text(page, pages.render("audit.html", **result, **look, shown=shown))
    return result | {"worst": [findings[i]._asdict() for i in doubted[:MOST_PRINTED]]}


def out_of_fold_logits(features: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Each row from a ridge regression that was fitted to the labels of the other folds."""
    spread = features.std(axis=0)
    # A feature that is nearly constant must not be blown up to the size of the others.
    rows = (features - features.mean(axis=0)) / (spread + 0.1 * spread.mean() + 1e-12)
    gram, totals = rows.T @ rows, rows.T @ targets
    gram[np.diag_indices_from(gram)] += PENALTY * len(gram)
    outputs = np.empty_like(targets)
    for fold in np.unique(folds):
        is_out = folds == fold
        out, prior = rows[is_out], targets[~is_out].mean(axis=0)
        # The features sum to zero, so the other folds' sum is minus this one's.
        others = len(rows) - len(out)
        centre = -out.sum(axis=0) / others
        # Centred on all folds, a fit would pull this one's mean prediction to the prior.
        scatter = gram - out.T @ out - others * np.outer(centre, centre)
        moments = totals - out.T @ (targets[is_out] - prior)
        outputs[is_out] = (out - centre) @ np.linalg.solve(scatter, moments) + prior
    return LOGIT_SCALE * (outputs - 0.5)


def judge(task: Task, logits: np.ndarray, labels: np.ndarray, paths: list[str]) -> list[Finding]:
    task = task.calibrated(logits, labels)
    both = labels, task.decide(logits)
    names = ([";".join(task.names(label)) for label in each] for each in both)
    losses = (task.losses(logits / task.temperature, each) for each in both)
    chances = (np.exp(-loss).tolist() for loss in losses)
    return [Finding(*row) for row in zip(paths, *names, *chances, strict=True)]


def print_audit(result: dict[str, Any]) -> None:
    terminal.print_line(
        f"Another label is suggested for {result['doubted']:,} of "
        f"{counted(result['images'], 'image')}.",
        "bold",
    )
    if worst := result["worst"]:
        rows = (
            [row["path"], row["label"], row["suggested"], number(row["label_probability"], ".2%")]
            for row in worst
        )
        terminal.print_table(["Image", "Label", "Suggested", "Label's probability"], rows, names=3)
    terminal.print_line(f"Every image, worst first: {result['csv']}. Pictures: {result['html']}")


def _check(config: Config, output: Path, page: Path) -> None:
    files.check_output("--output", output, ".csv")
    if not config.model.pretrained:
        raise UserError(
            "An audit needs pretrained features. Use --config transfer, or set model.pretrained."
        )
    for path, is_ours in (output, _is_audit), (page, lambda p: pages.is_page(p, "audit.html")):
        files.check_replaceable("--output", path, "audit", is_ours)
    if Run(Path(config.model.pretrained).expanduser()).exists():
        say("A run may have learned the wrong labels, and then hides them.", "yellow")


def _is_audit(path: Path) -> bool:
    return files.starts_with(path, *(f"{HEADER}{end}".encode() for end in "\r\n"))


def _features(setup: Setup, parts: list[Split]) -> np.ndarray:
    if not setup.model.has_head:
        raise UserError("An audit needs a model that gives features. Use --config transfer.")
    forward = Forward(setup.spec, setup.devices)
    variables = forward.prepared(setup.initial_state().variables)
    read = Feed(setup.devices, setup.config.data.workers).passes.read
    size, found = forward.batch_size_for(sum(map(len, parts))), []
    for part in parts:
        with counting("Computing features", len(part)) as show:
            options = {"batch_size": size, "read": read, "on_batch": show}
            found.append(forward.collect("pooled", variables, part.images, **options))
    return np.concatenate(found)


def _folds(parts: list[Split], labels: np.ndarray, seed: int) -> np.ndarray:
    """Copies of a picture share a fold, or they would vouch for each other's label."""
    digests = np.concatenate([part.digests for part in parts])
    groups = np.concatenate([p.digests if p.groups is None else p.groups for p in parts])
    return split.folds(split.strata(labels), digests, groups, FOLDS, seed)


def _write_csv(output: Path, findings: list[Finding]) -> None:
    with csv_file(output) as writer:
        writer.writerow(HEADER.split(","))
        for row in findings:
            writer.writerow([*map(safe_cell, row[:3]), *(f"{p:.6g}" for p in row[3:])])
