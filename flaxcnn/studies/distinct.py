"""Rows must differ as their study says, or its table would credit a setting that was not tried."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from flaxcnn.config import Config, options
from flaxcnn.config_files import load_config
from flaxcnn.console import say
from flaxcnn.data.listing import some_of
from flaxcnn.errors import UserError
from flaxcnn.studies.study import Study


def check_overrides(
    study: Study,
    configs: Mapping[str, Config],
    overrides: Mapping[str, Any],
    stored: Sequence[Config],
) -> None:
    """`configs` are the chosen rows' with `overrides`, and `stored` those of their runs so far."""
    twins: dict[Config, list[str]] = {}
    for name, config in configs.items():
        twins.setdefault(dataclasses.replace(config, inherited=()), []).append(name)
    alike = [names for names in twins.values() if len(names) > 1]
    rows = [row for row in study.rows if overrides and row.name in configs]
    own = {row.name: load_config(row.config, row.overrides) for row in rows}
    for key, value in overrides.items():
        before = {name: config.get(key, _value(Config(), key)) for name, config in own.items()}
        merged = [names for names in alike if len({repr(before[name]) for name in names}) > 1]
        # One data set may stand in for two, and a sweep that began this way must be able to finish.
        if merged and key != "data.source":
            has_begun = {_value(run, key) for run in stored} == {_value(configs[merged[0][0]], key)}
            if not has_begun:
                raise UserError(
                    f"--config.{key} erases the difference between the rows {some_of(merged[0])}. "
                    "Leave it out, choose rows with --only, or change them in a study file."
                )
        changed = [row.name for row in rows if key in row.overrides and before[row.name] != value]
        if changed and len({repr(row.overrides.get(key, ...)) for row in study.rows}) > 1:
            say(f"--config.{key} replaces the study's own value in {some_of(changed)}.", "yellow")
    for names in alike:
        say(f"These rows have the same config: {some_of(names)}.", "yellow")


def _value(config: Config, key: str) -> Any:
    return next(value for known, _, value in options(config) if known == key)
