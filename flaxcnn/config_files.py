"""Finding a config file, running it, and applying overrides from the command line."""

import ast
import runpy
import traceback
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from flaxcnn.config import IN_MEMORY, Config, as_setting, options, unknown_option, validate
from flaxcnn.errors import UserError, brief, suggest
from flaxcnn.files import read_json

_PACKAGE = Path(__file__).parent
# A wheel has them inside the package, and a checkout beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def find_config(name: str | Path) -> Path:
    """The file at `name`, or the shipped one of that name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = {file.stem: file for file in sorted(SHIPPED.rglob("*.py"))}
    if str(name) in shipped:
        return shipped[str(name)]
    raise UserError(f"There is no config {str(name)!r}. {suggest(path.stem, shipped)}")


def run_config_file(name: str | Path, function: str) -> Any:
    """Run a config file and return what its `function` returns."""
    path = find_config(name)
    try:
        namespace = runpy.run_path(str(path))
        if function not in namespace:
            other = "sweep" if function == "get_config" else "train"
            raise UserError(f"{path} has no {function}(). Is it meant for `flaxcnn {other}`?")
        return namespace[function]()
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise UserError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error


def load_config(name: str | Path, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Load a config file, a shipped config or a run's config.json, and set dotted keys."""
    path = find_config(name)
    config = read_json(path) if path.suffix == ".json" else run_config_file(path, "get_config")
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"{name} must give a ConfigDict, not {brief(config)}.")
    is_stored = path.name == "config.json" and path.with_name("run.json").exists()
    if is_stored or path.resolve().is_relative_to(SHIPPED.resolve()):
        config = override(config, {"inherited": _changed_settings(config)})
    if (
        is_stored
        and read_json(path.with_name("run.json")).get("data", {}).get("source") == IN_MEMORY
    ):
        config = override(config, {"data.source": ""})  # The run never read the one it names.
    return override(config, overrides or {})


def _changed_settings(config: ConfigDict | Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(
        as_setting(key, value)
        for key, field, value in options(validate(config))
        if field.metadata.get("recipe", True)
        and (value != field.default or key == "model.name")
        and key != "data.classes"
    )


def override(config: ConfigDict | Mapping[str, Any], values: Mapping[str, Any]) -> ConfigDict:
    """A copy of `config` with the dotted keys of `values` set."""
    nested = ConfigDict(config).to_dict()
    known = {key for key, _, _ in options()}
    for key, value in values.items():
        if key not in known:
            raise unknown_option(key)
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    inherited = nested.get("inherited", Config.inherited)
    nested["inherited"] = tuple(each for each in inherited if each.split("=")[0] not in values)
    return ConfigDict(nested, type_safe=False)


def parse_value(key: str, text: str) -> Any:
    """Read an option's value as it is typed on a command line."""
    kind = next((field.type for known, field, _ in options() if known == key), None)
    members = typing.get_args(kind) if isinstance(kind, types.UnionType) else (kind,)
    if text.lower() == "none" and type(None) in members:
        return None
    if str in members or typing.get_origin(kind) is typing.Literal:
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if tuple[str, ...] in members and not text.startswith(("(", "[")):
        return tuple(text.split(","))
    try:
        value = ast.literal_eval(text.replace("x", ",") if key == "data.image_size" else text)
    except (ValueError, SyntaxError):
        return text  # `validate` will say what was expected.
    return (value,) if tuple[float, ...] in members and isinstance(value, int | float) else value
