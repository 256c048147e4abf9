"""Hash code, and every value that it can reach, to make a cache key for what it computes.

The hash is taken over a graph of live objects, not over files, so it covers a notebook's classes, and an edit
elsewhere in a file does not change it. A function's children in that graph are its source, globals, defaults, closure
and imports. Installed libraries are not traversed: each has an installation stamp, which an upgrade changes.
"""

import hashlib
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType, MethodType, ModuleType

import numpy as np

from emospike.utils.function_source import SourceUnavailableError, read_function_source

_THIS_PACKAGE = __name__.partition(".")[0]
_SCALAR_TYPES = (str, bytes, int, float, complex, bool, type(None), type(...))
# Hashed by value at each occurrence, since the compiler decides whether equal constants are one object.
_CONSTANT_CONTAINER_TYPES = (tuple, frozenset)
# The prefixes of class attributes that Python and pydantic fill in as the class is used.
_INTERNAL_ATTRIBUTE_PREFIXES = ("__", "_abc_", "model_")
_LIBRARY_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})


def hash_source_files(*locations: Path) -> str:
    """Return the SHA-256 digest of the Python files that are, or are under, `locations`."""
    paths = [path for location in locations for path in sorted(location.rglob("*.py")) or [location]]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def compute_code_digest(*roots: object) -> str | None:
    """Return a hash, of 32 hexadecimal digits, of `roots` and everything that they reach.

    emospike and the packages that define `roots` are traversed even if they are installed. The result is None if a
    traversed function has no source, or differs from its source, and what `roots` compute must then not be cached.
    """
    try:
        return _hash_object_graph(roots)
    except SourceUnavailableError:
        return None


def _hash_object_graph(roots: tuple[object, ...]) -> str:
    traversed_packages = {_get_package_name(getattr(root, "__module__", None)) for root in roots}
    traversed_packages.add(_THIS_PACKAGE)
    digest = hashlib.sha256()
    stack = list(roots)
    index_by_id: dict[int, int] = {}
    visited: list[object] = []  # keeps each object alive, so that its id is not reused
    while stack:
        node = stack.pop()
        if type(node) in _SCALAR_TYPES:
            digest.update(node if isinstance(node, bytes) else ascii(node).encode())
        elif id(node) in index_by_id:
            digest.update(b"@%d" % index_by_id[id(node)])
        else:
            if type(node) not in _CONSTANT_CONTAINER_TYPES:
                index_by_id[id(node)] = len(visited)
                visited.append(node)
            children = list(_get_children(node, traversed_packages))
            digest.update(f"<{type(node).__name__} {len(children)}>".encode())
            stack += children
    return digest.hexdigest()[:32]


def get_file_stamp(path: str | Path) -> str | None:
    """Return the size and modification time of the file at `path`, or None if there is no such file."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            status = Path(path).stat()
            return f"{status.st_size} {status.st_mtime_ns}"
    return None


def _get_children(node: object, traversed_packages: set[str]) -> Iterable[object]:
    """Return the values that determine the behaviour of `node`."""
    if isinstance(node, ModuleType):
        return [node.__name__, _get_library_stamp(node.__name__, traversed_packages)]
    if isinstance(node, type | FunctionType):
        return _get_definition_children(node, traversed_packages)
    # Subclasses of list, tuple and dict can have more state, so they fall through to `_get_pickle_state`.
    if type(node) is list or type(node) is tuple:
        return node
    if type(node) is dict:
        return node.items()
    if isinstance(node, set | frozenset):
        return sorted(node, key=repr)
    if isinstance(node, np.ndarray) and not node.dtype.hasobject:
        return [str(node.dtype), node.shape, node.tobytes()]
    if isinstance(node, Path):
        return [str(node), get_file_stamp(node)]
    if isinstance(node, property):
        return [node.fget]
    if isinstance(node, cached_property):
        return [node.func]
    if isinstance(node, MethodType):
        return [node.__func__, node.__self__]
    if isinstance(node, staticmethod | classmethod):
        return [node.__func__]
    wrapped = getattr(node, "__dict__", {}).get("__wrapped__")  # set by Numba and `functools.cache`, among others
    if wrapped:
        return [type(node), wrapped]
    return _get_pickle_state(node)


def _get_pickle_state(instance: object) -> list[object]:
    """Return what pickling `instance` would save. An unpicklable object, such as a lock, gives only its type."""
    try:
        reduction = instance.__reduce_ex__(4)
    except Exception:
        return [type(instance)]
    if isinstance(reduction, str):
        return [reduction]
    return [list(part) if isinstance(part, Iterator) else part for part in reduction]


def _get_definition_children(definition: type | FunctionType, traversed_packages: set[str]) -> Iterable[object]:
    # `functools.wraps` overwrites a function's `__module__`, but not its globals.
    module_name = definition.__module__ if isinstance(definition, type) else definition.__globals__.get("__name__")
    library_stamp = _get_library_stamp(module_name, traversed_packages)
    if library_stamp:
        return [module_name, definition.__qualname__, library_stamp, vars(definition).get("__wrapped__")]
    if isinstance(definition, type):
        return _get_class_children(definition)
    return _get_function_children(definition, traversed_packages)


def _get_class_children(cls: type) -> Iterator[object]:
    yield cls.__bases__
    for name, member in vars(cls).items():
        # Python 3.14 stores annotations as a function, which reaches all of the internal attributes.
        is_method = isinstance(member, FunctionType) and not name.startswith("__annotate")
        if is_method or not name.startswith(_INTERNAL_ATTRIBUTE_PREFIXES):
            yield name, member


def _get_function_children(function: FunctionType, traversed_packages: set[str]) -> list[object]:
    if _is_generated_method(function):
        return [function.__code__.co_varnames, *_get_bound_values(function, [])]
    source = read_function_source(function.__code__)
    values = _get_bound_values(function, source.names)
    values += _resolve_imports(source.imports, function.__globals__.get("__package__"), traversed_packages)
    _append_module_attributes(values, source.names, traversed_packages)
    children = [source.text, *values]
    if _get_package_name(function.__module__) != _THIS_PACKAGE:
        # Any string in a user's code may be the path of a file that it reads.
        children += [get_file_stamp(value) for value in values + source.strings if isinstance(value, str)]
    return children


def _is_generated_method(function: FunctionType) -> bool:
    """Return whether `dataclass` or `namedtuple` generated `function`, which then depends only on the fields."""
    module_name = function.__globals__.get("__name__", "")
    return function.__code__.co_qualname.startswith("__create_fn__") or module_name.startswith("namedtuple_")


def _get_bound_values(function: FunctionType, names: list[str]) -> list[object]:
    """Return the globals among `names`, the default arguments and the closure variables of `function`."""
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values += function.__defaults__ or ()
    values += (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not assigned yet
            values.append(cell.cell_contents)
    return values


def _resolve_imports(names: list[str], package: str | None, traversed_packages: set[str]) -> list[object]:
    """Return the modules that `names` refer to in `package`. A library is not imported, and gives its stamp."""
    values: list[object] = []
    for imported_name in names:
        with suppress(ImportError):
            module_name = importlib.util.resolve_name(imported_name, package)
            library_stamp = _get_library_stamp(module_name, traversed_packages)
            if library_stamp:
                values.append(library_stamp)
            else:
                values.append(importlib.import_module(module_name))
                values.append(importlib.import_module(_get_package_name(module_name)))  # `import a.b` binds `a`
    return values


def _append_module_attributes(values: list[object], names: list[str], traversed_packages: set[str]) -> None:
    """Append the attributes among `names` of each module in `values`, so that `helpers.scale` reaches `scale`."""
    expanded_modules = set()
    for value in values:  # also iterates over what is appended, which may be submodules
        if not isinstance(value, ModuleType) or value in expanded_modules:
            continue
        if _get_library_stamp(value.__name__, traversed_packages):
            continue
        expanded_modules.add(value)
        attributes = [vars(value)[name] for name in names if name in vars(value)]
        if value.__name__ == _THIS_PACKAGE:
            # `lazy_loader` adds a public name on its first access, which must not change the digest.
            attributes = [attribute for attribute in attributes if isinstance(attribute, ModuleType)]
        values += attributes


def _get_package_name(module_name: object) -> str:
    """Return the top-level package. For some extension types `__module__` is a descriptor, which gives ""."""
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def _get_library_stamp(module_name: str | None, traversed_packages: set[str]) -> str | None:
    """Return the installation stamp of the module's package, or None if its code is to be traversed."""
    package = _get_package_name(module_name)
    return None if package in traversed_packages else _compute_installation_stamp(package)


@cache
def _compute_installation_stamp(package: str) -> str | None:
    """Return None unless `package` is installed or is part of the standard library."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    location = spec.origin or next(iter(spec.submodule_search_locations or ()), None)
    if not location:
        return None
    # Decided by directory name, since a .pth file or PYTHONPATH may add another environment's libraries.
    is_installed = not _LIBRARY_DIRECTORY_NAMES.isdisjoint(Path(location).parts)
    is_standard = location in ("built-in", "frozen") or Path(location).is_relative_to(sysconfig.get_path("stdlib"))
    if is_installed or is_standard:
        return f"{package} {get_file_stamp(location)} {sys.version}"
    return None
