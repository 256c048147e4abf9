"""Adapt scikit-learn's `BaseEstimator` to constructors that take `**settings`, and make `fit` atomic."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any, Self

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from emospike.errors import EmospikeError
from emospike.models.presets import to_dotted_key, to_param_name

# The private attributes that a clone shares with its original. `set_output` and `set_fit_request` set the last two.
_SHARED_ATTRIBUTES = ("_source_file", "_study_context", "_sklearn_output_config", "_metadata_request")


class Unset(Enum):
    """The type of `UNSET`, the value of a setting that the preset decides. None is a valid value of some settings."""

    UNSET = "unset"

    def __repr__(self) -> str:
        return self.name


UNSET = Unset.UNSET


def get_package_name(obj: object) -> str:
    """Return the top-level package that defines `obj`, which is a class, a function or an instance."""
    return str(getattr(obj, "__module__", None)).partition(".")[0]


def is_emospike_code(obj: object) -> bool:
    """Return whether emospike defines `obj`, which is a class, a function or an instance."""
    return get_package_name(obj) == "emospike"


def is_parameter_name(name: str) -> bool:
    """Return whether the attribute `name` is a parameter: neither private (`_name`) nor fitted (`name_`)."""
    return not name.startswith("_") and not name.endswith("_")


class Estimator(BaseEstimator):
    """The base class of estimators. Every instance attribute with no underscore at either end is a parameter."""

    # The attributes that were set within `fit_context`. Any other fitted attribute belongs to a user's subclass.
    _fitted_attributes: frozenset[str] = frozenset()
    # The user's file that created this estimator, which a cluster's workers must run too.
    _source_file: Path | None = None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters that have been set. With `deep`, add those of each estimator among them."""
        params = {name: value for name, value in vars(self).items() if is_parameter_name(name)}
        for name, value in list(params.items()):
            if deep and isinstance(value, BaseEstimator):
                params |= {f"{name}__{key}": nested_value for key, nested_value in value.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set `params`, and return this estimator. `UNSET` removes a setting. Values are validated by `fit`."""
        for name, value in params.items():
            if not is_parameter_name(name) or hasattr(type(self), name):
                raise EmospikeError(f"{type(self).__name__} has no setting '{name}'")
            owner_name, _, nested_name = name.partition("__")
            owner = vars(self).get(owner_name)
            if nested_name and isinstance(owner, BaseEstimator):
                owner.set_params(**{nested_name: value})
                continue
            if value is UNSET or "." in to_dotted_key(name):
                # An encoder's setting has two spellings.
                for key in {name, to_dotted_key(name), to_param_name(name)}:
                    self.__dict__.pop(key, None)
            if value is not UNSET:
                setattr(self, name, value)
        return self

    def get_source_file(self) -> Path | None:
        """Return the user's file that created this estimator, if there is one."""
        return self._source_file

    def set_source_file(self, path: Path) -> None:
        self._source_file = path

    def require_fitted(self) -> None:
        """Raise scikit-learn's `NotFittedError` unless this estimator is fitted."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call `fit` first")

    def get_subclass_state(self) -> dict[str, Any]:
        """Return the private and fitted attributes that a user's subclass has set."""
        if is_emospike_code(type(self)):
            return {}
        excluded_names = {*self._fitted_attributes, *_SHARED_ATTRIBUTES, *self.get_params(deep=False), *dir(type(self))}
        return {name: value for name, value in vars(self).items() if name not in excluded_names}

    @contextmanager
    def fit_context(self) -> Iterator[Self]:
        """Yield an unfitted copy to fit, whose state replaces this estimator's when the block succeeds.

        An exception in the block leaves the previous fit unchanged.
        """
        initial_state = {
            name: value
            for name, value in vars(self).items()
            if not name.endswith("_") and name not in self._fitted_attributes
        }
        initial_state |= self.get_subclass_state()
        fitted = self._copy_with_state(dict(initial_state))
        yield fitted
        fitted_attributes = frozenset(vars(fitted).keys() - initial_state.keys())
        self.__dict__ = vars(fitted) | {"_fitted_attributes": fitted_attributes}

    def _copy_with_state(self, state: dict[str, Any]) -> Self:
        """Return an instance of this class whose `__dict__` is `state`, without calling the constructor."""
        instance = object.__new__(type(self))
        instance.__dict__ = state
        return instance

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted copy. It bypasses the constructor, since a subclass's may not accept every parameter."""
        private_state = {name: value for name, value in self.get_subclass_state().items() if not name.endswith("_")}
        state = copy.deepcopy(self.get_params(deep=False) | private_state)
        shared_state = {name: value for name, value in vars(self).items() if name in _SHARED_ATTRIBUTES}
        return self._copy_with_state(state | shared_state)

    def __sklearn_is_fitted__(self) -> bool:
        return any(name.endswith("_") for name in vars(self))
