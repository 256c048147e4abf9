"""Import the Python file that a user names as `FILE.py:NAME`, in this process or on a cluster's workers."""

import hashlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from emospike.errors import EmospikeError
from emospike.utils.cache import hash_json
from emospike.utils.settings import suggest_choice
from emospike.utils.user_errors import user_files, wrap_user_errors


class EstimatorReference(NamedTuple):
    """The object called `name` in the Python file at `path`."""

    path: Path
    name: str

    @classmethod
    def parse(cls, text: str) -> "EstimatorReference | None":
        """Parse `text` as `FILE.py:NAME`, where NAME defaults to `model`. Return None if it has another form."""
        match = re.fullmatch(r"(.+\.py)(?::(\w+))?", text.strip(), re.IGNORECASE)
        if match is None:
            return None
        return cls(Path(match[1]).expanduser(), match[2] or "model")


class ImportRecord(NamedTuple):
    """The record of an imported file: its name in `sys.modules`, and the SHA-256 digest of its source."""

    module: str
    digest: str
    # The modules that the file imported from its directory.
    siblings: tuple[str, ...]


imported: dict[Path, ImportRecord] = {}


def import_estimators(references: list[EstimatorReference]) -> list[Any]:
    """Return the estimator for each of `references`, executing each file once.

    A reference names an estimator, or a class or function that creates one without arguments.
    """
    unique_paths = dict.fromkeys(reference.path.resolve() for reference in references)
    modules = {path: import_file(path) for path in unique_paths}
    return [_get_estimator(reference, modules[reference.path.resolve()]) for reference in references]


def import_file(path: Path, module_name: str | None = None) -> ModuleType:
    """Execute the file at `path` as a module called `module_name`, and return the module.

    Like a script, the file can import modules from its directory. If it was imported before, it and those modules are
    executed again, so that edits take effect.
    """
    source = path.read_bytes()
    _unload_file(path)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    module_name = module_name or _choose_module_name(path)
    previous_names = set(sys.modules)
    module = ModuleType(module_name)
    module.__file__ = str(path)
    sys.modules[module_name] = module
    user_files.add(path)
    imported[path] = ImportRecord(module_name, hashlib.sha256(source).hexdigest(), ())
    try:
        with wrap_user_errors(str(path), Exception):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    finally:
        siblings = tuple(name for name in sys.modules.keys() - previous_names if _is_sibling_module(name, path))
        imported[path] = imported[path]._replace(siblings=siblings)
    return module


def _unload_file(path: Path) -> None:
    record = imported.pop(path, None)
    if record is not None:
        for module_name in (record.module, *record.siblings):
            sys.modules.pop(module_name, None)


def _get_estimator(reference: EstimatorReference, module: ModuleType) -> Any:
    path, name = reference
    if name not in vars(module):
        estimator_names = [key for key, value in vars(module).items() if hasattr(value, "fit")]
        hint = suggest_choice(name, estimator_names) if estimator_names else "write FILE.py:NAME"
        raise EmospikeError(f"{path}: defines no '{name}'; {hint}")
    target = vars(module)[name]
    is_factory = isinstance(target, type) or (callable(target) and not hasattr(target, "fit"))
    if not is_factory:
        return target
    with wrap_user_errors(f"{path}:{name}", Exception):
        return target()


def _choose_module_name(path: Path) -> str:
    """Return the stem of `path` if importing that name finds the file, so that joblib's processes can import it too."""
    if path.stem.isidentifier() and path.stem not in sys.modules:
        spec = importlib.util.find_spec(path.stem)
        if spec and spec.origin == str(path):
            return path.stem
    return f"file_{hash_json(str(path))[:12]}"


def _is_sibling_module(module_name: str, path: Path) -> bool:
    """Return whether `module_name` was loaded from a module or package in the directory of `path`."""
    top_level_path = path.parent / module_name.partition(".")[0]
    module_path = Path(getattr(sys.modules[module_name], "__file__", None) or "")
    return module_path == top_level_path.with_suffix(".py") or top_level_path in module_path.parents
