"""`flaxcnn compare`: runs side by side, in the terminal and as one HTML file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flaxcnn import files
from flaxcnn.errors import UserError
from flaxcnn.reports import charts, findings, formatting, pages, terminal
from flaxcnn.reports.snapshot import Snapshot
from flaxcnn.runs import Run
from flaxcnn.tasks import Task, task_of

DEFAULT_OUTPUT = Path("compare.html")
# Pairs grow with the square of the runs. The tables show those of the best runs.
MOST_PAIRS = 28
_RUNS_PER_TABLE = 5


def compare(paths: Sequence[str | Path], output: Path | None = None) -> dict[str, Any]:
    """Write the comparison's page, and return its findings. docs/reports.md lists the keys."""
    folders = _open(paths)
    output = _destination(output)
    runs = {name: Snapshot.read(run) for name, run in folders.items()}
    comparison: dict[str, Any] = {
        "runs": [
            findings.describe(name, run) | {"path": str(folders[name].path)}
            for name, run in runs.items()
        ],
        "warnings": findings.warnings(runs),
        "paired_tests": findings.paired_tests(runs),
        "per_class_f1": findings.per_class_f1(runs),
        "differing_options": findings.differing_options(runs),
        "html": str(output),
    }
    page = pages.render(
        "compare.html",
        **comparison,
        overview=_overview(comparison),
        tests=_tests(comparison),
        test_note=_test_note(comparison),
        class_order=_by_spread(comparison["per_class_f1"]),
        keys=[charts.Line(name, [], style) for style, name in enumerate(runs)],
        charts=_charts(runs, _tasks(comparison)),
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(output.resolve(), page)
    except OSError as error:
        raise UserError(
            f"Cannot write {output}: {error.strerror}. Name another file with --output."
        ) from None
    return comparison


def print_comparison(comparison: Mapping[str, Any]) -> None:
    terminal.print_table(*_overview(comparison))

    names, f1 = [run["name"] for run in comparison["runs"]], comparison["per_class_f1"]
    title, classes = "F1 by class", list(f1)
    if len(classes) > terminal.ALL_CLASSES_UP_TO:
        classes = _by_spread(f1)[: terminal.SELECTED_CLASSES]
        title = f"F1: the {len(classes)} of {len(f1):,} classes that differ most"
    for start in range(0, len(names), _RUNS_PER_TABLE):
        part = slice(start, start + _RUNS_PER_TABLE)
        rows = ([name, *map(formatting.score, f1[name][part])] for name in classes)
        terminal.print_table([title, *names[part]], rows)

    if tests := comparison["paired_tests"]:
        terminal.print_table(*_tests(comparison), names=2)
        if len(tests) > MOST_PAIRS:
            terminal.print_line(f"These are the first {MOST_PAIRS} of {len(tests):,} pairs.")
        terminal.print_line(_test_note(comparison), style="dim")
    terminal.print_line("")
    for warning in comparison["warnings"]:
        terminal.print_line(warning, style="yellow")
    terminal.print_line(f"Curves and every class: {comparison['html']}")


def _open(paths: Sequence[str | Path]) -> dict[str, Run]:
    """Name each run by the shortest end of its path that no other run shares."""
    if not paths:
        raise UserError("There are no runs to compare. Give their folders.")
    runs: dict[tuple[str, ...], Run] = {}
    for run in map(Run.open, paths):
        if runs.setdefault(run.path.resolve().parts, run) is not run:
            raise UserError(f"The run {run.path} is given twice. Give each run once.")

    def name(parts: tuple[str, ...]) -> str:
        length = 1
        while sum(other[-length:] == parts[-length:] for other in runs) > 1:
            length += 1
        return Path(*parts[-length:]).as_posix()

    return {name(parts): run for parts, run in runs.items()}


def _destination(named: Path | None) -> Path:
    """Where to write. Only an earlier comparison, or a page named by the user, is replaced."""
    path = files.local_path(named or DEFAULT_OUTPUT)
    if not (named and path.suffix.lower() in (".html", ".htm")):
        files.check_replaceable(
            "--output", path, "comparison", lambda page: pages.is_page(page, "compare.html")
        )
    return path


def _tasks(comparison: Mapping[str, Any]) -> list[Task]:
    return list(dict.fromkeys(map(task_of, comparison["runs"])))


def _overview(comparison: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    measures = {key: each for task in _tasks(comparison) for key, each in task.measures.items()}
    header = [formatting.heading(measure.title) for measure in measures.values()]
    return ["Run", *header, "Parameters", "MACs", "Time"], [
        [
            run["name"],
            *(formatting.measured(run.get(key), each) for key, each in measures.items()),
            formatting.magnitude(run["parameters"]),
            formatting.magnitude(run["macs"]),
            formatting.duration(run["wall_seconds"]),
        ]
        for run in comparison["runs"]
    ]


def _test_note(comparison: Mapping[str, Any]) -> str:
    tested = " or ".join(task.right_means for task in _tasks(comparison))
    return (
        f"Exact McNemar test of {tested}, Holm-corrected over all pairs, at the 5% level. It "
        "allows for chance in the choice of held-out images, but not in the training seed."
    )


def _tests(comparison: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    return ["Run", "Against", "Points", "Won/lost", "p", "Verdict"], [
        [
            test["first"],
            test["second"],
            f"{test['difference'] * 100:+.2f}",
            f"{test['only_first']:,}/{test['only_second']:,}",
            "<0.001" if test["adjusted_p_value"] < 0.001 else f"{test['adjusted_p_value']:.3f}",
            "beyond noise" if test["significant"] else "within noise",
        ]
        for test in comparison["paired_tests"][:MOST_PAIRS]
    ]


def _by_spread(f1: Mapping[str, Sequence[float | None]]) -> list[str]:
    """Class names, starting with the one on which the runs differ most."""

    def spread(name: str) -> float:
        known = [value for value in f1[name] if value is not None]
        return max(known) - min(known) if len(known) > 1 else -1

    return sorted(f1, key=spread, reverse=True)


def _charts(runs: findings.Runs, tasks: Sequence[Task]) -> list[charts.Chart]:
    histories = {name: run.history for name, run in runs.items()}
    mains = {task.main_measure: task.measures[task.main_measure] for task in tasks}

    def main_charts(title: str, part: str, **look: Any) -> list[charts.Chart | None]:
        return [
            charts.overlay(
                title.format(each.title),
                histories,
                f"{part}_{key}",
                percent=each.is_percent,
                **look,
            )
            for key, each in mains.items()
        ]

    drawn = [
        *main_charts("Held-out {}", "test"),
        charts.overlay("Held-out loss", histories, "test_loss", from_zero=True),
        charts.overlay("Held-out macro-F1", histories, "test_macro_f1", percent=True),
        *main_charts("Training {}", "train"),
        charts.overlay("Training loss", histories, "train_loss", from_zero=True),
        *main_charts("Held-out {} by time", "test", x="wall_seconds", x_label="seconds"),
    ]
    return [chart for chart in drawn if chart]
