"""Rows must differ as their study says, or its table would credit a setting that was not tried."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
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
    """`configs` are the chosen rows' with `overrides`, and `stored` those of the runs so far."""
    twins: dict[Config, list[str]] = {}
    for name, config in configs.items():
        twins.setdefault(dataclasses.replace(config, inherited=()), []).append(name)
    alike = [names for names in twins.values() if len(names) > 1]
    for key, names in _erased(study, configs, overrides, alike):
        message = f"--config.{key} erases a difference between rows: it changes {some_of(names)}."
        # A sweep that began with this override must be able to finish.
        if {_value(config, key) for config in stored} != {_value(configs[names[0]], key)}:
            raise UserError(f"{message} Leave it out, or change the rows in a study file.")
        say(message, "yellow")
    for names in alike:
        say(f"These rows have the same config: {some_of(names)}.", "yellow")


def _erased(
    study: Study,
    configs: Mapping[str, Config],
    overrides: Mapping[str, Any],
    alike: list[list[str]],
) -> Iterator[tuple[str, list[str]]]:
    """Each overridden key that rows vary or that alone tells them apart, with the rows changed."""
    rows = [row for row in study.rows if overrides and row.name in configs]
    own = {row.name: load_config(row.config, row.overrides) for row in rows}
    for key, value in overrides.items():
        names = [name for name in own if own[name].get(key, _value(Config(), key)) != value]
        if len({repr(row.overrides.get(key, ...)) for row in study.rows}) == 1:
            # The rows' configs may differ in it by the way, and one data set may stand in for two.
            groups = [] if key == "data.source" else alike
            merged = [g for g in groups if len({repr(own[name].get(key)) for name in g}) > 1]
            names = [name for name in names if any(name in group for group in merged)]
        if names:
            yield key, names


def _value(config: Config, key: str) -> Any:
    return next(value for known, _, value in options(config) if known == key)
