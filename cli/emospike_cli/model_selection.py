"""Create the models that a command's flags and its configuration file describe together."""

from collections.abc import Sequence
from typing import NamedTuple

from emospike.configuration.model_factory import (
    NamedModels,
    configure_models,
    create_models,
    get_setting_prefixes,
    normalise_model_name,
)
from emospike.configuration.module_loader import EstimatorReference
from emospike.configuration.parameter_grids import expand_grid, format_point, require_distinct
from emospike.data.modalities import Modality
from emospike.errors import EmospikeError
from emospike.models import get_default_model_name, resolve_run_directory
from emospike.serialization.documents import read_document
from emospike.serialization.model_files import MODEL_FILE
from emospike_cli.configs import Config, Settings, parse_model_names

# The constructor parameters of every model, which are not settings.
_COMMON_PARAMETERS = ("preset", "seed", "device", "start")


class _Variant(NamedTuple):
    # None stands for the default model of the data's modality.
    model_name: str | None
    settings: Settings


class ModelSelection:
    """The models of a study, given its `config` file, the `names` from `--model`, and the settings in `flags`.

    A flag overrides the grid, which overrides a variant, which overrides the rest of the file. If `use_grid`, each
    variant gives a model for each point of the file's grid.
    """

    def __init__(self, config: Config, names: Sequence[str], flags: Settings, use_grid: bool) -> None:
        self._shared = {key: value for key, value in config.settings.items() if key != "model"}
        self._flags = {key: value for key, value in flags.items() if key != "model"}
        self._grid = {key: values for key, values in config.grid.items() if key not in flags} if use_grid else {}
        self.seed = self._flags.get("seed", self._shared.get("seed", 0))
        self._variants: dict[str, _Variant] = {}
        # The modalities of the saved models that `start` names.
        self._start_modalities: set[str] = set()
        selected_names = _select_names(config, names, flags)
        for name in selected_names:
            self._add_variant(name, config.variants.get(name, {"model": [name]}), config)
        if not selected_names:
            self._add_variant("", {"model": []}, config)
        # These are created now, so that a wrong name fails before the data is loaded, which can be slow.
        model_names = [variant.model_name for variant in self._variants.values() if variant.model_name is not None]
        self._prototypes = create_models(dict.fromkeys(model_names))

    def get_only_modality(self) -> str | None:
        """Return the modality that the models imply, or None unless there is exactly one."""
        modalities = self._start_modalities or {
            modality for model in self._prototypes.values() for modality in model.presets.get("default", ())
        }
        return next(iter(modalities)) if len(modalities) == 1 else None

    def create_configured_models(self, modality: Modality) -> NamedModels:
        """Return an unfitted model for each variant and grid point, by label, with settings valid for `modality`."""
        default_name = get_default_model_name(modality)
        prototypes = dict(self._prototypes)
        if any(not variant.model_name for variant in self._variants.values()):
            prototypes |= create_models([default_name])
        points = expand_grid(self._grid)
        models: NamedModels = {}
        per_model_settings = {}
        prefixes = {}
        for name, variant in self._variants.items():
            model_name = variant.model_name or default_name
            for point in points:
                label = name or default_name
                if point:
                    label += f", {format_point(point)}"
                settings = variant.settings | point
                parameters = self._get_common_parameters(model_name, settings)
                models[label] = prototypes[model_name].__sklearn_clone__()
                models[label].set_params(**parameters)
                per_model_settings[label] = _remove_common_parameters(settings)
                prefixes[label] = get_setting_prefixes(model_name, models[label])
        shared = _remove_common_parameters(self._shared)
        overrides = _remove_common_parameters(self._flags)
        configure_models(models, modality, prefixes, shared, per_model_settings, overrides)
        model_list = list(models.values())
        for start in range(0, len(model_list), len(points)):
            require_distinct(points, model_list[start : start + len(points)], modality)
        return models

    def _add_variant(self, name: str, settings: Settings, config: Config) -> None:
        settings = dict(settings)
        model_names = settings.pop("model", config.settings.get("model", []))
        model_name = normalise_model_name(model_names[0]) if model_names else None
        start = (self._shared | settings | self._flags).get("start")
        if start:
            start_model_name, start_modality = _read_model_name_and_modality(str(start))
            model_name = model_name or start_model_name
            self._start_modalities.add(start_modality)
        label = name if name in config.variants else normalise_model_name(name or model_name or "")
        if label in self._variants:
            raise EmospikeError(
                f"the model {label} is named twice; to compare settings, list [variants] in a --config file"
            )
        self._variants[label] = _Variant(model_name, settings)

    def _get_common_parameters(self, model_name: str, settings: Settings) -> Settings:
        """Return only the common parameters that the user set, since a model from a file may have other values."""
        merged = self._shared | settings | self._flags
        parameters = {key: merged[key] for key in _COMMON_PARAMETERS if key in merged}
        name_includes_preset = ":" in model_name and not EstimatorReference.parse(model_name)
        if name_includes_preset:
            parameters.pop("preset", None)
        elif "preset" in parameters:
            parameters["preset"] = str(parameters["preset"])
        return parameters


def _select_names(config: Config, names: Sequence[str], flags: Settings) -> list[str]:
    """Return the variant and model names from the command line or, if it has none, from `config`."""
    requested = list(names) or flags.get("model")
    items = [requested] if isinstance(requested, str) else requested or config.variants or config.settings.get("model")
    selected: list[str] = []
    for item in items or ():
        selected += [item] if item in config.variants else parse_model_names(item)
    return selected


def _remove_common_parameters(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in _COMMON_PARAMETERS}


def _read_model_name_and_modality(run: str) -> tuple[str, str]:
    description = read_document(resolve_run_directory(run) / MODEL_FILE)
    if not all(isinstance(description.get(key), str) for key in ("model", "modality")):
        raise EmospikeError(f"{run}: its {MODEL_FILE} is damaged")
    return description["model"], description["modality"]
