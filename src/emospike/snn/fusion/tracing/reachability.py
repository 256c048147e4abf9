"""Find all the Python state that a network's code can read, and guard it.

Code can reach an attribute or a global only through a name that occurs in it. So the state is the closure of the parts
under the names in the functions reached so far, through attributes, classes, containers, globals and closures.
"""

import dis
import os
import pickle
import random
import sys
import weakref
from abc import ABCMeta
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import bindsnet
import numpy as np
import torch

import emospike
from emospike.errors import FusionError
from emospike.snn.fusion.guards import Guards
from emospike.snn.fusion.tracing.namespaces import (
    Accessor,
    ClassNamespace,
    ModuleNamespace,
    Namespace,
    SequenceNamespace,
    Slot,
    get_attribute_mappings,
    is_number,
)

MAX_CONTAINER_SIZE = 20_000
_LIBRARY_DIRECTORIES = tuple(f"{Path(package.__path__[0])}{os.sep}" for package in (bindsnet, emospike))
# Packages whose functions depend only on their arguments, apart from random state, which is watched separately.
_PURE_PACKAGES = {
    "torch", "numpy", "pydantic", "pydantic_core", "builtins", "abc", "argparse", "bisect", "cmath", "collections",
    "contextlib", "copy", "dataclasses", "decimal", "enum", "fractions", "functools", "itertools", "math", "numbers",
    "operator", "pathlib", "random", "re", "statistics", "string", "types", "typing", "warnings", "weakref",
}  # fmt: skip
# Names in a user's code that mean input, output, or a random generator with a seed of its own.
_IMPURE_BUILTINS = {"print", "open", "input", "eval", "exec", "breakpoint", "globals", "__import__"}
_IMPURE_NAMES = {
    "default_rng", "RandomState", "Random", "SystemRandom", "manual_seed", "save", "savez", "savetxt", "load",
    "loadtxt", "read_text", "write_text",
}  # fmt: skip
# With these, a user's code can read attributes whose names it computes.
_REFLECTIVE_NAMES = {
    "getattr", "hasattr", "setattr", "vars", "dir", "__dict__", "attrgetter", "buffers", "parameters", "named_buffers",
    "named_parameters",
}  # fmt: skip
_CALL_NAMES = ("forward", "training", "_forward_hooks", "_forward_pre_hooks")
_UNUSED_METHODS = {
    "__init__", "__new__", "__init_subclass__", "__repr__", "__str__", "__reduce__", "__reduce_ex__", "__getstate__",
    "__setstate__", "__deepcopy__", "__del__", "__annotate_func__", "__post_init__",
}  # fmt: skip
_RANDOM_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def is_library_function(function: Any) -> bool:
    """Return whether the code of a function or method is BindsNET's or emospike's, whatever `__module__` says."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_LIBRARY_DIRECTORIES)


def is_stock_method(part: Any, name: str, qualified_name: str) -> bool:
    method = getattr(part, name, None)
    is_bound = getattr(method, "__self__", None) is part
    return is_bound and is_library_function(method) and method.__code__.co_qualname == qualified_name  # type: ignore[union-attr]


class ReachableState:
    """`namespaces` hold the state, `tensor_slots` are the entries with a tensor, and `code` is all reachable code."""

    def __init__(self, guards: Guards, names: Iterable[str]) -> None:
        self.namespaces: list[Namespace] = []
        self.tensor_slots: list[Slot] = []
        self.code: dict[CodeType, None] = {}
        self._guards = guards
        self._names = set(names)
        self._is_reflective = False
        self._visited: dict[int, Any] = {}
        self._globals: dict[int, ModuleNamespace] = {}
        # For each namespace of attributes, the keys that no code has named yet.
        self._unnamed_keys: dict[Namespace, list[str]] = {}
        self._user_modules: list[Namespace] = []
        self._owner = ""

    def add_parts(self, parts: Iterable[tuple[Any, str, str]]) -> None:
        """Add each (part, description, label), and all that its code can reach."""
        for part, self._owner, label in parts:
            self._visit(part, label, is_part=True)
        self._follow_names()

    def add_options(self, options: dict[Any, Any]) -> Namespace:
        """Add the dict of a call's options. Its numbers are kernel arguments, so only their types are guarded."""
        self._owner = "the options of `run`"
        namespace = self._add_namespace(Namespace, options, "option")
        for key, value in options.items():
            if is_number(value):
                self._guards.add_type(options, key)
            else:
                self._visit_slot(Slot(namespace, key))
        self._follow_names()
        return namespace

    def _follow_names(self) -> None:
        is_growing = True
        while is_growing:
            size = len(self._names), len(self._visited), self._is_reflective
            for namespace, keys in list(self._unnamed_keys.items()):
                self._owner = namespace.owner
                for key in [key for key in keys if self._is_named(namespace, key)]:
                    keys.remove(key)
                    self._visit_slot(Slot(namespace, key))
            for namespace in list(self._user_modules):
                self._owner = namespace.owner
                self._visit_globals(namespace.mapping, self._names.copy(), is_library=False)
            is_growing = size != (len(self._names), len(self._visited), self._is_reflective)

    def _is_named(self, namespace: Namespace, key: str) -> bool:
        if key in self._names:
            return True
        if isinstance(namespace, ClassNamespace):
            is_operator = key.startswith("__") and key not in _UNUSED_METHODS
            return is_operator and isinstance(namespace.mapping[key], FunctionType)
        return self._is_reflective and key not in _get_module_internals()

    def _add_namespace(self, cls: type[Namespace], mapping: Any, label: str, part: Any = None) -> Namespace:
        self.namespaces.append(namespace := cls(mapping, self._owner, label, part))
        return namespace

    def _add_accessor(self, label: str, name: str, getter: Any, setter: Any) -> Slot:
        return Slot(self._add_namespace(Namespace, Accessor(name, getter, setter), label), name)

    def _refuse(self, description: str) -> FusionError:
        return FusionError(f"{self._owner}: its code uses {description}, which a kernel can't reproduce")

    def _visit_slot(self, slot: Slot) -> None:
        value = slot.get()
        if isinstance(value, torch.Tensor):
            if slot.namespace not in self._unnamed_keys:
                self.tensor_slots.append(slot)
            self._guards.add_type(slot.namespace.mapping, slot.key)
        else:
            self._guards.add_value(slot.namespace.mapping, slot.key)
            self._visit(value, slot.label)

    def _visit(self, value: Any, label: str, is_part: bool = False) -> None:
        if value is None or isinstance(value, int | float | str | bytes) or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, ModuleType):
            self._visit_module(value)
        elif isinstance(value, tuple | list | deque | dict):
            self._visit_container(value, label)
        elif isinstance(value, (set, np.ndarray, *_RANDOM_GENERATORS)):
            self._visit_opaque_state(value, label)
        elif isinstance(value, Iterator):
            raise self._refuse(f"the iterator `{label}`")
        elif wrapped := _list_wrapped_objects(value):
            self._check_package(_get_package(value) if isinstance(value, BuiltinFunctionType) else "builtins", label)
            for each in wrapped:
                self._visit(each, label)
        else:
            self._visit_instance(value, label, is_part)

    def _check_package(self, package: str, label: str) -> None:
        if package in sys.stdlib_module_names and package.lstrip("_") not in _PURE_PACKAGES:
            raise self._refuse(f"`{label}` from the module `{package}`")

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        package = function.__globals__.get("__name__", "").partition(".")[0]
        self._check_package(package, function.__name__)
        if package in _PURE_PACKAGES:  # a decorator's wrapper, such as `no_grad`'s, calls the user's function
            self._visit(getattr(function, "__wrapped__", None), function.__name__)
            return
        is_library = is_library_function(function)
        names, strings = _list_names(code)
        self.code[code] = None
        self._names |= names | strings
        if not is_library:
            self._visit_user_code(function, names)
        self._visit_globals(function.__globals__, names, is_library)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and cell != type(cell)():
                accessors = partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents")
                self._visit_slot(self._add_accessor(function.__name__, name, *accessors))
        if not is_library:
            self._visit(function.__defaults__, function.__name__)
            self._visit(function.__kwdefaults__, function.__name__)

    def _visit_user_code(self, function: FunctionType, names: frozenset[str]) -> None:
        builtins = _list_operands(function.__code__, "LOAD_GLOBAL") - function.__globals__.keys()
        if impure_names := sorted(names & _IMPURE_NAMES | builtins & _IMPURE_BUILTINS):
            raise self._refuse(f"`{impure_names[0]}`")
        self._is_reflective |= not names.isdisjoint(_REFLECTIVE_NAMES)
        self._guards.add_check(partial(getattr, function, "__code__"))  # notebooks reload a function by replacing it
        self._visit(vars(function), function.__name__)
        for name in sorted(_list_operands(function.__code__, "IMPORT_NAME")):
            self._check_package(name.partition(".")[0], name)
            self._visit(sys.modules.get(name), name)
        self._visit(random.random.__self__, "random")  # type: ignore[attr-defined]
        self._visit(np.random.mtrand._rand, "numpy.random")

    def _visit_globals(self, mapping: dict[str, Any], names: Iterable[str], is_library: bool) -> None:
        namespace = self._get_globals(mapping)
        for name in sorted(set(names) - namespace.part):
            namespace.part.add(name)
            # BindsNET's and emospike's own imports are no state of the user's.
            if name in mapping and not (is_library and isinstance(mapping[name], ModuleType | type)):
                self._visit_slot(Slot(namespace, name))

    def _get_globals(self, mapping: dict[str, Any]) -> Namespace:
        if id(mapping) not in self._globals:
            namespace: Any = self._add_namespace(ModuleNamespace, mapping, "global", set())
            self._globals[id(mapping)] = namespace
        return self._globals[id(mapping)]

    def _visit_module(self, module: ModuleType) -> None:
        package = module.__name__.partition(".")[0]
        self._check_package(package, module.__name__)
        if package.lstrip("_") not in _PURE_PACKAGES:
            self._user_modules.append(self._get_globals(vars(module)))

    def _visit_class(self, cls: type) -> None:
        self._check_package(_get_package(cls), cls.__name__)
        if _get_package(cls).lstrip("_") in _PURE_PACKAGES:
            return
        self._add_attributes(self._add_namespace(ClassNamespace, vars(cls), cls.__name__, cls))
        for base in cls.__bases__:
            self._visit(base, base.__name__)

    def _visit_container(self, container: Any, label: str) -> None:
        if len(container) > MAX_CONTAINER_SIZE:
            raise self._refuse(f"the {len(container)} items of `{label}`")
        namespace = self._add_namespace(
            Namespace if isinstance(container, dict) else SequenceNamespace, container, label
        )
        if namespace.is_mutable:
            self._guards.add_length(container)
        for key, value in namespace.read().items():
            if namespace.is_mutable or isinstance(value, torch.Tensor):
                self._visit_slot(Slot(namespace, key))
            else:
                self._visit(value, label)
        self._visit(type(container), label)

    def _visit_opaque_state(self, value: Any, label: str) -> None:
        if isinstance(value, set):
            slot = self._add_accessor(label, "items", lambda: tuple(value), partial(_replace_items, value))
        elif isinstance(value, np.ndarray):
            slot = self._add_accessor(label, "items", value.tobytes, partial(_replace_bytes, value))
        elif isinstance(value, random.SystemRandom):
            raise self._refuse(f"the system's random numbers `{label}`")
        else:  # code that draws no number doesn't depend on the generator's state, so it needs no guard
            self._add_accessor(label, "state", *_get_generator_accessors(value))
            return
        self._guards.add_value(slot.namespace.mapping, slot.key)

    def _visit_instance(self, instance: Any, label: str, is_part: bool) -> None:
        self._visit(type(instance), label)
        for cls in type(instance).__mro__:
            for name, member in vars(cls).items() if _get_package(cls) not in _PURE_PACKAGES else ():
                if isinstance(member, MemberDescriptorType) and hasattr(instance, name):  # declared in `__slots__`
                    accessors = partial(getattr, instance, name), partial(setattr, instance, name)
                    self._visit_slot(self._add_accessor(label, name, *accessors))
        if not isinstance(getattr(instance, "__dict__", None), dict):
            return
        self._guards.add_class(instance)
        if isinstance(instance, torch.nn.Module) and not is_part and not hasattr(instance, "reset_state_variables"):
            # torch's own code is not searched for names, so a submodule may read any of its attributes.
            self._names.update(_CALL_NAMES)
            self._names.update(
                key for mapping in get_attribute_mappings(instance) for key in mapping.keys() - _get_module_internals()
            )
        for mapping in get_attribute_mappings(instance):
            self._visited[id(mapping)] = mapping
            self._add_attributes(self._add_namespace(Namespace, mapping, label, instance))

    def _add_attributes(self, namespace: Namespace) -> None:
        self._guards.add_length(namespace.mapping)
        self._unnamed_keys[namespace] = list(namespace.mapping)
        # A tensor is tracked whenever torch sees it, even if its name is computed.
        self.tensor_slots += [
            Slot(namespace, key) for key, x in namespace.mapping.items() if isinstance(x, torch.Tensor)
        ]


def _get_package(value: Any) -> str:
    """Return the package that defines a class or a built-in function, or "" for a class that none exports.

    A class that `type` creates takes the `__module__` of its metaclass, such as `abc`.
    """
    module_name = getattr(value, "__module__", None) or "builtins"
    is_dynamic = isinstance(value, type) and any(isinstance(x, FunctionType) for x in vars(value).values())
    is_dynamic |= isinstance(value, ABCMeta)
    if is_dynamic and getattr(sys.modules.get(module_name), value.__name__, None) is not value:
        return ""
    return module_name.partition(".")[0]


def _list_wrapped_objects(value: Any) -> list[Any]:
    """Return what a method, descriptor or function wrapper calls."""
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, BuiltinFunctionType):
        return [None if isinstance(value.__self__, ModuleType) else value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, cached_property):
        return [value.func]
    if _get_package(type(value)) in ("builtins", "functools") and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    return []


@cache
def _get_module_internals() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module()))


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)


@cache
def _list_names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the attribute and global names in `code`, and the strings that could be passed to `getattr`."""
    names: set[str] = set()
    strings: set[str] = set()
    for each in _iterate_code(code):
        names.update(each.co_names)
        for constant in each.co_consts:
            items = constant if isinstance(constant, tuple | frozenset) else [constant]
            strings.update(item for item in items if isinstance(item, str) and item.isidentifier())
    return frozenset(names), frozenset(strings)


def _list_operands(code: CodeType, opname: str) -> set[str]:
    instructions = (instruction for each in _iterate_code(code) for instruction in dis.get_instructions(each))
    return {instruction.argval for instruction in instructions if instruction.opname == opname}


def _replace_items(items: set[Any], new_items: tuple[Any, ...]) -> None:
    items.clear()
    items.update(new_items)


def _replace_bytes(array: np.ndarray, content: bytes) -> None:
    array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)


def _get_generator_accessors(generator: Any) -> tuple[Any, Any]:
    """Return the getter and setter of a random generator's state, as bytes."""
    get_state: Any
    set_state: Any
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        get_state, set_state = partial(getattr, bits, "state"), partial(setattr, bits, "state")
    elif isinstance(generator, np.random.RandomState):
        get_state, set_state = partial(generator.get_state, legacy=False), generator.set_state
    else:
        get_state, set_state = generator.getstate, generator.setstate
    return lambda: pickle.dumps(get_state()), lambda state: set_state(pickle.loads(state))
