"""Read a study from a TOML file: its options, models, settings, named variants and grid."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click

from emospike.errors import EmospikeError

PAPER_CONFIG_DIRECTORY = Path(__file__).with_name("papers")
# The options that a file may set. The data's location and the execution options are only given on the command line.
STUDY_OPTIONS = ("protocol", "holdout", "folds", "seeds", "noise", "lesion", "by", "classes", "modality", "subjects")
Settings = dict[str, Any]


class Config(NamedTuple):
    """The contents of a `--config` file. Nested tables are flattened to dotted, lower-case keys."""

    options: dict[str, Any]
    settings: Settings
    variants: dict[str, Settings]
    grid: dict[str, list[Any]]


def read_config(path: Path | None) -> Config:
    """Read and validate the TOML file at `path`. If `path` is None, return an empty configuration."""
    if path is None:
        return Config({}, {}, {}, {})
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise EmospikeError(f"{path}: not TOML in UTF-8 ({error})") from None
    tables = {key.lower(): document.pop(key) for key in list(document) if key.lower() in ("variants", "grid")}
    variant_tables = tables.get("variants", {})
    if not _is_table_of_named_tables(variant_tables):
        raise EmospikeError(f"{path}: write each variant as a table, [variants.NAME], with its settings under it")
    grid = _parse_grid(path, tables.get("grid", {}))
    settings = _parse_settings(path, document)
    variants = {name: _parse_settings(path, table) for name, table in variant_tables.items()}
    for name, variant in variants.items():
        _check_variant(path, name, variant, settings)
    options = {key: settings.pop(key) for key in STUDY_OPTIONS if key in settings}
    return Config(options, settings, variants, grid)


def apply_config_options(context: click.Context, _: click.Parameter, path: Path | None) -> Path | None:
    """Make the options in the file at `path` the defaults of `context`. This is the callback of `--config`.

    `path` may be the name of a bundled file. Return the path of the file that was read.
    """
    if path and not path.suffix and not path.exists():
        path = _find_paper_config(str(path))
    parameters = {parameter.name: parameter for parameter in context.command.params}
    context.default_map = {}
    for key, value in read_config(path).options.items():
        if key not in parameters:
            raise EmospikeError(f"{path}: sets {key}, but {context.info_name} has no --{key}")
        texts = _to_strings(value)
        context.default_map[key] = texts if parameters[key].multiple else ",".join(texts)
    return path


def parse_model_names(value: object) -> list[str]:
    """Return the model names in `value`: None, a string of comma-separated names, or a list of such strings."""
    from emospike.configuration.module_loader import EstimatorReference

    if value is None:
        return []
    names = []
    for text in _to_strings(value):
        reference = EstimatorReference.parse(text)
        if reference and reference.path.is_file():  # A file's name may contain commas.
            names.append(text)
        else:
            names += text.split(",")
    return [name.strip() for name in names]


def _to_strings(value: object) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list) else [str(value)]


def _find_paper_config(name: str) -> Path:
    names = sorted(file.stem for file in PAPER_CONFIG_DIRECTORY.glob("*.toml"))
    if name not in names:
        raise EmospikeError(f"{name}: no such file, and none of the papers' studies: {', '.join(names)}")
    return PAPER_CONFIG_DIRECTORY / f"{name}.toml"


def _is_table_of_named_tables(value: object) -> bool:
    return isinstance(value, dict) and all(name and isinstance(table, dict) for name, table in value.items())


def _parse_grid(path: Path, table: object) -> dict[str, list[Any]]:
    if isinstance(table, dict):
        grid = _flatten_table(path, table)
        if all(isinstance(values, list) and values for values in grid.values()):
            return grid
    raise EmospikeError(f"{path}: under [grid], give each setting a list of values, as in features = [25, 50]")


def _check_variant(path: Path, name: str, variant: Settings, shared_settings: Settings) -> None:
    for key in STUDY_OPTIONS:
        if key in variant:
            raise EmospikeError(f"{path}: {key} is the same for a whole study; move it above the first [table]")
    model_names = (shared_settings | variant).get("model", [])
    if len(model_names) > 1:
        raise EmospikeError(f"{path}: the variant '{name}' needs one model, but has {', '.join(model_names)}")


def _parse_settings(path: Path, table: Mapping[str, Any]) -> Settings:
    """Flatten `table`, and resolve the paths in `model` and `start` relative to the directory of `path`."""
    from emospike.configuration.module_loader import EstimatorReference
    from emospike.models import PRETRAINED_MODELS

    settings = _flatten_table(path, table)
    if "model" in settings:
        settings["model"] = [
            str(path.parent / name) if EstimatorReference.parse(name) and not name.startswith("~") else name
            for name in parse_model_names(settings["model"])
        ]
    if settings.get("start") not in (None, *PRETRAINED_MODELS):
        settings["start"] = str(path.parent / Path(str(settings["start"])).expanduser())
    return settings


def _flatten_table(path: Path, table: Mapping[str, Any], prefix: str = "") -> Settings:
    flattened: Settings = {}
    for key, value in table.items():
        name = prefix + key.lower()
        entries = _flatten_table(path, value, f"{name}.") if isinstance(value, dict) else {name: _parse_nulls(value)}
        duplicates = flattened.keys() & entries.keys()
        if duplicates:
            raise EmospikeError(f"{path}: sets {min(duplicates)} twice")
        flattened |= entries
    return flattened


def _parse_nulls(value: Any) -> Any:
    """Return `value` with the string "null" replaced by None, since TOML has no null."""
    if isinstance(value, list):
        return [_parse_nulls(item) for item in value]
    return None if value == "null" else value
