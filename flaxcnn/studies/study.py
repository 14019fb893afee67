"""What a file in configs/studies describes: rows of a table, each a config."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from flaxcnn.config import AugmentConfig
from flaxcnn.config_files import run_config_file
from flaxcnn.errors import UserError, brief, suggest

Kind = Literal["train", "select", "measure"]

# Every augmentation is off at False, 0 or None. `alternate_flip` does nothing without `flip`, and
# stored runs hold their recipe's value of it.
NO_AUGMENTATION = {
    f"augment.{name}": type(default)()
    for name, default in asdict(AugmentConfig()).items()
    if name != "alternate_flip"
}


@dataclass(frozen=True)
class Row:
    # Also the name of its folder.
    name: str
    # A config file or a shipped name, and the dotted keys that this row changes.
    config: str
    overrides: Mapping[str, Any] = field(default_factory=dict)
    # Published figures to show beside ours, by measure.
    claimed: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (
            isinstance(self.name, str)
            and isinstance(self.config, str | PathLike)
            and all(hasattr(part, "keys") for part in (self.overrides, self.claimed))
        ):
            given = ", ".join(map(brief, (self.name, self.config, self.overrides)))
            raise UserError(
                f"Row({given}) must have a name, a config's name or file, and then dicts, as in "
                "Row('narrow', 'digits', {'model.width': 0.5})."
            )


@dataclass(frozen=True)
class Study:
    title: str
    rows: Sequence[Row]
    # The columns: keys of `table.MEASURES`.
    measures: Sequence[str] = ("top1", "top5", "parameters", "macs")
    # What the claimed figures were measured on, or a claim that is not a figure.
    claim: str = ""
    seeds: int = 3
    # "select" also names the best row, which only a validation split may decide.
    # "measure" times each model without training it.
    kind: Kind = "train"

    def __post_init__(self) -> None:
        # A generator could be read only once.
        rows = list(self.rows) if isinstance(self.rows, Iterable) else [None]
        if not all(isinstance(row, Row) for row in rows):
            raise UserError(f"A study's rows must be a list of Row, not {brief(self.rows)}.")
        object.__setattr__(self, "rows", rows)

    def starting_from(self, config: str, overrides: Mapping[str, Any]) -> "Study":
        """The same rows on another recipe. Each row's own changes go on top of `overrides`."""
        rows = [
            replace(row, config=config, overrides={**overrides, **row.overrides})
            for row in self.rows
        ]
        return replace(self, rows=rows)

    def changing(self, names: Collection[str], overrides: Mapping[str, Any]) -> "Study":
        """With `overrides` on top of the named rows' own."""
        names = [names] if isinstance(names, str) else list(names)
        known = [row.name for row in self.rows]
        for name in names:
            if name not in known:
                raise UserError(f"There is no row {name!r} to change. {suggest(str(name), known)}")
        rows = [
            replace(row, overrides={**row.overrides, **overrides}) if row.name in names else row
            for row in self.rows
        ]
        return replace(self, rows=rows)


def load_study(name: str | Path) -> Study:
    """From a study file, or the name of a shipped one."""
    return run_config_file(name, "get_study")
