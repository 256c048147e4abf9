"""Import BindsNET's networks without its other packages, whose torchvision, OpenCV and matplotlib take seconds."""

import importlib
import importlib.util
import sys
from typing import Any


def defer_bindsnet() -> None:
    """Register `bindsnet` without running its `__init__`. The attributes that it defines are loaded on first use."""
    if "bindsnet" in sys.modules:
        return
    spec = importlib.util.find_spec("bindsnet")
    if spec is None or spec.loader is None:
        return
    package = importlib.util.module_from_spec(spec)
    loader = spec.loader

    def finish_import() -> list[str]:
        del package.__getattr__, package.__dir__
        loader.exec_module(package)
        return dir(package)

    def load_attribute(name: str) -> Any:
        if name in ("__all__", "ROOT_DIR"):
            finish_import()
            return getattr(package, name)
        if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"bindsnet.{name}"):
            return importlib.import_module(f"bindsnet.{name}")
        raise AttributeError(f"module 'bindsnet' has no attribute '{name}'")

    vars(package).update(__getattr__=load_attribute, __dir__=finish_import)
    sys.modules["bindsnet"] = package
    # Its packages import each other in a cycle that resolves only when entered here, as its `__init__` does.
    importlib.import_module("bindsnet.network")
