"""Create models from their names (`stdp`, `svm:paper`, `FILE.py:NAME`), and distribute settings among them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from emospike import encoders
from emospike.configuration.module_loader import EstimatorReference, import_estimators
from emospike.data.modalities import Modality
from emospike.errors import EmospikeError
from emospike.models import MODELS, get_default_model_name, get_model_class
from emospike.models.base import EmotionClassifier
from emospike.models.sklearn_adapter import wrap_estimator
from emospike.models.user_code import get_user_part_names

# A name or any scikit-learn classifier, a list of them, or a dict of them by label.
Models = Any
NamedModels = dict[str, EmotionClassifier]
Settings = Mapping[str, Any]


def normalise_model_name(name: str) -> str:
    """Return `name` in lower case, unless it is a `FILE.py:NAME` reference, where case matters."""
    return name if EstimatorReference.parse(name) else name.lower()


def create_models(names: Iterable[str]) -> NamedModels:
    """Return an unfitted model for each of `names`, by normalised name."""
    names = [normalise_model_name(name) for name in names]
    references = {name: reference for name in names if (reference := EstimatorReference.parse(name))}
    user_estimators = dict(zip(references, import_estimators(list(references.values())), strict=True))
    models = {}
    for name in names:
        if name in user_estimators:
            models[name] = wrap_estimator(user_estimators[name]).__sklearn_clone__()
            models[name].set_source_file(references[name].path.resolve())
        else:
            kind, _, preset = name.partition(":")
            models[name] = get_model_class(kind)(preset=preset or "default")
    return models


def configure_models(
    models: NamedModels,
    modality: Modality,
    prefixes: Mapping[str, set[str]],
    shared: Settings,
    per_model: Mapping[str, Settings],
    overrides: Settings,
) -> None:
    """Apply the `shared`, `per_model` and `overrides` settings, in increasing priority, to `models` in place.

    `models`, `prefixes` and `per_model` have the same labels as keys. A `shared` or `overrides` setting applies to
    every model that has it or, if its key starts with one of a model's `prefixes` (`stdp.features`), to that model
    only. It is an error if no model has such a setting, or if a model lacks one of its `per_model` settings.
    """
    all_prefixes = set(MODELS).union(*prefixes.values())
    used_keys: set[str] = set()
    for label, model in models.items():
        candidates: dict[str, Any] = {}
        required_names = set()
        for settings, is_per_model in ((shared, False), (per_model[label], True), (overrides, False)):
            for setting in _parse_settings(settings, all_prefixes):
                if setting.prefix is not None and setting.prefix not in prefixes[label]:
                    if is_per_model:
                        raise EmospikeError(f"{label}: the setting '{setting.key}' is for another model")
                    continue
                candidates[setting.name] = setting.value
                if setting.prefix is not None:
                    used_keys.add(setting.key)
                if setting.prefix is not None or is_per_model:
                    required_names.add(setting.name)
        error_prefix = f"{label}: " if per_model[label] else ""
        used_keys.update(_apply_settings(model, modality, candidates, required_names, error_prefix))
    for key, value in {**shared, **overrides}.items():
        if key not in used_keys:
            if _get_model_prefix(key, all_prefixes) is None:
                # The last model raises a more specific error, which suggests a similar name.
                model.set_params(**{key: value}).resolve(modality)
            raise EmospikeError(f"the setting '{key}' is for none of the models chosen ({', '.join(models)})")


def get_setting_prefixes(name: str, model: EmotionClassifier) -> set[str]:
    """Return the prefixes that address a setting to `model`: its kind, and FILE and NAME if `name` is FILE.py:NAME."""
    prefixes = {model.model_name}
    reference = EstimatorReference.parse(name)
    if reference:
        prefixes |= {reference.path.stem.lower(), reference.name.lower()} - set(encoders.names())
    return prefixes


def create_named_models(models: Models, modality: Modality) -> NamedModels:
    """Return unfitted copies of `models` by label, or the default model for `modality` if `models` is None or empty."""
    if isinstance(models, Mapping) and models:
        return {str(label): _create_labelled_model(model)[1] for label, model in models.items()}
    if models is None:
        model_list = []
    elif isinstance(models, str) or hasattr(models, "fit") or not isinstance(models, Iterable):
        model_list = [models]
    else:
        model_list = list(models)
    named_models: NamedModels = {}
    for label, model in map(_create_labelled_model, model_list or [get_default_model_name(modality)]):
        if label in named_models:
            raise EmospikeError(f"two models are called {label}; pass a dict that names each")
        named_models[label] = model
    return named_models


def get_model_label(model: EmotionClassifier) -> str:
    """Return the label of `model` in results. It names any user code, so that it differs from the stock model's."""
    part_names = get_user_part_names(model)
    kind = part_names.pop("class", None) or part_names.pop("estimator", None) or model.model_name
    return "+".join([kind, *part_names.values()])


class _Setting(NamedTuple):
    key: str
    # The part of `key` that names a model, if any, and the rest of it.
    prefix: str | None
    name: str
    value: Any


def _get_model_prefix(key: str, all_prefixes: set[str]) -> str | None:
    prefix, dot, _ = key.partition(".")
    return prefix if dot and prefix in all_prefixes else None


def _parse_settings(settings: Settings, all_prefixes: set[str]) -> list[_Setting]:
    """Return `settings` in increasing priority: those with a model's prefix come last."""
    parsed = []
    for key, value in settings.items():
        prefix = _get_model_prefix(key, all_prefixes)
        name = key if prefix is None else key.removeprefix(f"{prefix}.")
        parsed.append(_Setting(key, prefix, name, value))
    return sorted(parsed, key=lambda setting: setting.prefix is not None)


def _apply_settings(
    model: EmotionClassifier, modality: Modality, candidates: Settings, required_names: set[str], error_prefix: str
) -> set[str]:
    """Set and validate the `candidates` that `model` accepts or that are required, and return their names."""
    if "encoder" in candidates:  # It determines which encoder settings the model accepts.
        model.set_params(encoder=candidates["encoder"])
    accepted = {
        name: value
        for name, value in candidates.items()
        if name in required_names or model.accepts_setting(name, modality)
    }
    try:
        model.set_params(**accepted).resolve(modality)
    except EmospikeError as error:
        raise EmospikeError(f"{error_prefix}{error}") from None
    return set(accepted)


def _create_labelled_model(model: Any) -> tuple[str, EmotionClassifier]:
    """Return the label and an unfitted copy of `model`, which is a name or any scikit-learn classifier."""
    if isinstance(model, str):
        return create_models([model]).popitem()
    clone = wrap_estimator(model).__sklearn_clone__()
    return get_model_label(clone), clone
