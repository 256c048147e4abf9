"""One interface to the objects that hold Python state: attributes, containers, globals and closures."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Number
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import torch

MISSING: Any = object()
_VALUE_TYPES = (Number, np.generic, str, bytes, torch.device, torch.Size)


@dataclass(eq=False)
class Namespace:
    """A dict's entries. `owner` names the part of the network whose code reached it, and `label` names it there."""

    mapping: Any
    owner: str
    label: str
    # The layer, connection, feature or rule whose attributes these are.
    part: Any = None

    is_mutable = True

    def read(self) -> dict[Any, Any]:
        return dict(self.mapping)

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.mapping[key]
        else:
            self.mapping[key] = value

    def find_changes(self, before: dict[Any, Any]) -> dict[Any, Any]:
        """Return the current value, or `MISSING`, of each key whose value is not the one in `before`."""
        now = self.read()
        return {
            key: now.get(key, MISSING)
            for key in before | now
            if not is_same_value(now.get(key, MISSING), before.get(key, MISSING))
        }

    def restore(self, before: dict[Any, Any]) -> None:
        for key in self.find_changes(before):
            self.write(key, before.get(key, MISSING))


class ClassNamespace(Namespace):
    """The attributes of the class `part`."""

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            delattr(self.part, key)
        else:
            setattr(self.part, key, value)


class ModuleNamespace(Namespace):
    """The globals of a module whose names are in the set `part`. Other threads may change the rest."""

    def read(self) -> dict[Any, Any]:
        return {name: self.mapping[name] for name in self.part & self.mapping.keys()}


class SequenceNamespace(Namespace):
    """A tuple's, list's or deque's items, by index."""

    @property
    def is_mutable(self) -> bool:  # type: ignore[override]
        return isinstance(self.mapping, list | deque)

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.mapping))

    def restore(self, before: dict[Any, Any]) -> None:
        if self.find_changes(before):
            self.mapping.clear()
            self.mapping.extend(before.values())


class Accessor:
    """A mapping with the one key `name`, for state behind a getter and a setter."""

    def __init__(self, name: str, getter: Callable[[], Any], setter: Callable[[Any], Any]) -> None:
        self._name = name
        self._getter = getter
        self._setter = setter

    def keys(self) -> list[str]:
        return [self._name]

    def __getitem__(self, key: str) -> Any:
        return self._getter()

    def __setitem__(self, key: str, value: Any) -> None:
        self._setter(value)


class Slot(NamedTuple):
    """One entry of a namespace."""

    namespace: Namespace
    key: Any

    def get(self) -> Any:
        return self.namespace.mapping[self.key]

    def create_reader(self) -> Callable[[], Any]:
        """Return `get` as a function that runs no Python code."""
        return partial(getitem, self.namespace.mapping, self.key)

    @property
    def label(self) -> str:
        return f"{self.namespace.label}.{self.key}"

    @property
    def variable(self) -> str:
        """The label of the slot if it has a name, and otherwise of its container, which may keep growing."""
        return self.label if isinstance(self.key, str) and self.key.isidentifier() else self.namespace.label


Snapshot = dict[Namespace, dict[Any, Any]]


def take_snapshot(namespaces: list[Namespace]) -> Snapshot:
    return {namespace: namespace.read() for namespace in namespaces}


def restore_snapshot(snapshot: Snapshot) -> None:
    for namespace, before in snapshot.items():
        namespace.restore(before)


def find_changed_slots(snapshot: Snapshot) -> dict[Slot, Any]:
    return {
        Slot(namespace, key): value
        for namespace, before in snapshot.items()
        for key, value in namespace.find_changes(before).items()
    }


def is_same_value(value: Any, other: Any) -> bool:
    """Return whether both are one object, or equal immutable values."""
    if value is other:
        return True
    if type(value) is not type(other):
        return False
    if type(value) is tuple:
        return len(value) == len(other) and all(map(is_same_value, value, other))
    return issubclass(type(value), _VALUE_TYPES) and bool(value == other)


def is_number(value: Any) -> bool:
    """Return whether `value` is a Python or NumPy number, other than a boolean."""
    return type(value) in (int, float) or isinstance(value, np.floating | np.integer)


def get_attribute_mappings(instance: Any) -> list[dict[str, Any]]:
    """Return the dicts in which an attribute of `instance` can be stored."""
    attributes = vars(instance)
    if not isinstance(instance, torch.nn.Module):
        return [attributes]
    return [attributes, attributes["_buffers"], attributes["_parameters"], attributes["_modules"]]
