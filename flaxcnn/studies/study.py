"""What a file in configs/studies describes: rows of a table, each a config."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from flaxcnn.config import AugmentConfig
from flaxcnn.config_files import run_config_file

Kind = Literal["train", "select", "measure"]

# Every augmentation is off at False, 0 or None. `alternate_flip` does nothing without `flip`, and
# stored runs hold their recipe's value of it.
NO_AUGMENTATION = {
    f"augment.{option.name}": type(option.default)()
    for option in fields(AugmentConfig)
    if option.name != "alternate_flip"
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

    def starting_from(self, config: str, overrides: Mapping[str, Any]) -> "Study":
        """The same rows on another recipe. Each row's own changes go on top of `overrides`."""
        rows = [
            replace(row, config=config, overrides={**overrides, **row.overrides})
            for row in self.rows
        ]
        return replace(self, rows=rows)

    def changing(self, names: Collection[str], overrides: Mapping[str, Any]) -> "Study":
        """With `overrides` on top of the named rows' own."""
        rows = [
            replace(row, overrides={**row.overrides, **overrides}) if row.name in names else row
            for row in self.rows
        ]
        return replace(self, rows=rows)


def load_study(name: str | Path) -> Study:
    """From a study file, or the name of a shipped one."""
    return run_config_file(name, "get_study")
