"""A study's results, as a table in four formats and as figures."""

import csv
import io
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

from tabulate import tabulate

from flaxcnn import files
from flaxcnn.data.listing import some_of
from flaxcnn.reports.csv_text import safe_cell
from flaxcnn.reports.formatting import counted
from flaxcnn.reports.terminal import print_line, print_table
from flaxcnn.runs import count_images
from flaxcnn.studies import charts
from flaxcnn.studies.study import Kind, Row, Study
from flaxcnn.tasks import main_score, task_of


class Measure(NamedTuple):
    title: str
    scale: float = 100
    decimals: int = 1
    # The kinds of study that produce it.
    kinds: tuple[Kind, ...] = ("train", "select")


MEASURES = {
    "top1": Measure("Top-1 %"),
    "top5": Measure("Top-5 %"),
    "macro_f1": Measure("Macro-F1", 1, 3),
    "map": Measure("mAP %"),
    "micro_f1": Measure("Micro-F1", 1, 3),
    "loss": Measure("Loss", 1, 3),
    "clean_train_top1": Measure("Train top-1 %"),
    "gap": Measure("Gap, points"),
    "change": Measure("Against first row, points"),
    "depth": Measure("Layers", 1, 0, get_args(Kind)),
    "parameters": Measure("M parameters", 1e-6, 2, get_args(Kind)),
    "macs": Measure("GMAC", 1e-9, 3, get_args(Kind)),
    "latency_ms": Measure("Latency, ms", 1, 2, ("measure",)),
    "inference_images_per_second": Measure("Inference images/s", 1, 0, ("measure",)),
    "wall_seconds": Measure("Seconds", 1, 0),
}


@dataclass(frozen=True)
class Result:
    row: Row
    # Each seed's outcome, if it has ended.
    trials: list[dict[str, Any] | None]

    @property
    def outcomes(self) -> list[dict[str, Any]]:
        return [outcome for outcome in self.trials if outcome and "diverged_at" not in outcome]

    @property
    def diverged(self) -> int:
        return sum("diverged_at" in (outcome or ()) for outcome in self.trials)

    @property
    def scored_on(self) -> str | None:
        """The fingerprint of the held-out images. Only rows that share it can be compared."""
        return self.outcomes[0]["record"]["data"]["test_fingerprint"] if self.outcomes else None

    @property
    def caveats(self) -> list[str]:
        """Why the row's score is too high."""
        found = []
        if self.outcomes and (repeats := self.outcomes[0]["record"]["data"].get("repeats")):
            found.append(f"also trained on {repeats:,} of its held-out images")
        if any(outcome.get("chosen_on_scored_images") for outcome in self.outcomes):
            found.append("is scored on images that chose its epoch, or an earlier run's")
        return found

    def values(self, measure: str, first: "Result") -> list[float]:
        if measure == "gap":
            return [
                o[f"clean_train_{task_of(o).main_measure}"] - main_score(o) for o in self.outcomes
            ]
        if measure == "change":
            baseline = (
                [*map(main_score, first.outcomes)] if self.scored_on == first.scored_on else []
            )
            return [main_score(o) - statistics.mean(baseline) for o in self.outcomes if baseline]
        if measure == "depth":
            return [outcome["record"]["model"]["depth"] for outcome in self.outcomes]
        return [outcome[measure] for outcome in self.outcomes]

    def schedule(self, trains: bool) -> str:
        """What was really run, which overrides may have made less than the study's own."""
        if not self.outcomes:
            return "-"
        record = self.outcomes[0]["record"]
        data = record["data"]
        if not trains:
            return f"{len(data['classes'])} classes, {record['environment']['device']}"
        return (
            f"{counted(self.outcomes[0]['epochs'], 'epoch')} on {count_images(data, 'train'):,} of "
            f"{Path(data['source']).name}; {data['held_out']} ({count_images(data, 'test'):,})"
        )


def write(study: Study, results: Sequence[Result], folder: Path) -> None:
    # Differences are from the study's own first row, even if that one was not selected.
    first = results[0] if results[0].row is study.rows[0] else Result(study.rows[0], [])
    records = [_record(study, result, first) for result in results]
    header, rows = _readable(study, records)
    notes = _notes(study, results)

    print_line(study.title, "bold")
    print_table(header, rows)
    for note in notes:
        print_line(note)
    escaped = [[_in_markdown(cell) for cell in row] for row in rows]
    markdown = tabulate(escaped, header, "github", disable_numparse=True)
    parts = [f"# {_in_markdown(study.title)}", markdown, *map(_in_markdown, notes)]
    files.write_text(folder / "table.md", "\n\n".join(parts) + "\n")
    # The other formats have no room for notes below the table.
    if any(record["caveats"] for record in records):
        header = [*header, "Caveats"]
        rows = [[*row, record["caveats"]] for row, record in zip(rows, records, strict=True)]
    files.write_text(
        folder / "table.tex", tabulate(rows, header, "latex_booktabs", disable_numparse=True) + "\n"
    )
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        {k: safe_cell(v) if isinstance(v, str) else v for k, v in r.items()} for r in records
    )
    files.write_text(folder / "table.csv", text.getvalue())
    if study.kind != "measure":
        charts.write(
            folder, {result.row.name: result.outcomes for result in results if result.outcomes}
        )
    print_line(f"Tables and figures are in {folder}")


def _in_markdown(text: str) -> str:
    """An underscore inside a word is plain text already."""
    return re.sub(r"[\\`*~\[<&|]|\b_", r"\\\g<0>", text)


def _record(study: Study, result: Result, first: Result) -> dict[str, Any]:
    """A row as unrounded numbers. The spread is the sample standard deviation over seeds."""
    record: dict[str, Any] = {"row": result.row.name}
    for measure in study.measures:
        values = result.values(measure, first)
        record[measure] = statistics.mean(values) if values else None
        record[f"{measure}_spread"] = statistics.stdev(values) if len(values) > 1 else None
        record[f"{measure}_claimed"] = result.row.claimed.get(measure)
    counts = {
        "seeds": len(result.outcomes),
        "planned": len(result.trials),
        "diverged": result.diverged,
    }
    schedule = result.schedule(study.kind != "measure")
    facts = {"schedule": schedule, "test_fingerprint": result.scored_on}
    return record | counts | facts | {"caveats": "; ".join(result.caveats)}


def _readable(study: Study, records: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    columns = {"Row": [record["row"] for record in records]}
    for name in study.measures:
        title, scale, decimals, _ = MEASURES[name]

        def text(value: float | None, scale: float = scale, decimals: int = decimals) -> str:
            return "-" if value is None else f"{value * scale:,.{decimals}f}"

        columns[title] = [
            text(r[name]) + (f" ± {text(r[f'{name}_spread'])}" if r[f"{name}_spread"] else "")
            for r in records
        ]
        if any(record[f"{name}_claimed"] is not None for record in records):
            columns[f"{title}, claimed"] = [text(record[f"{name}_claimed"]) for record in records]
    columns["Seeds"] = [
        f"{r['seeds']} of {r['planned']}" + (f", {r['diverged']} diverged" if r["diverged"] else "")
        for r in records
    ]
    columns["Schedule"] = [record["schedule"] for record in records]
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def _notes(study: Study, results: Sequence[Result]) -> list[str]:
    notes = [f"Claimed: {study.claim}"] if study.claim else []
    notes += [f"{result.row.name} {each}." for result in results for each in result.caveats]
    groups: dict[str, list[str]] = {}
    for result in results:
        if result.scored_on and study.kind != "measure":
            groups.setdefault(result.scored_on, []).append(result.row.name)
    if len(groups) > 1:
        listed = " and ".join(f"({some_of(names)})" for names in groups.values())
        notes.append(f"These rows have different held-out images, and are not compared: {listed}.")
    # A row that diverged on any seed cannot win on the seeds that it survived.
    candidates = [result for result in results if result.outcomes and not result.diverged]
    if study.kind == "select" and candidates and len(groups) == 1:
        best = max(candidates, key=lambda result: statistics.mean(map(main_score, result.outcomes)))
        ended = sum(all(result.trials) for result in results)
        so_far = "" if ended == len(study.rows) else " so far"
        notes.append(f"Best on the validation split{so_far}: {best.row.name}")
    return notes
