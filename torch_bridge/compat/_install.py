"""Puts a drop-in under its original's names, in this process."""

import importlib
import importlib.metadata
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

type Modules = Mapping[str, ModuleType]
"""A drop-in's modules by the original's names. The package comes first."""


def shadow(modules: Modules, version: str, *distributions: str) -> None:
    """From now on, importing those names gives the modules, and the packages' metadata give the version."""
    loaded = [name for name in sys.modules if name in modules or name.partition(".")[0] in modules]
    if others := [name for name in loaded if sys.modules[name] not in (None, modules.get(name))]:
        warnings.warn(f"{others[0]} was imported before install(), and code that holds it keeps it", stacklevel=3)
    for name in loaded:
        del sys.modules[name]
    sys.modules.update(modules)
    finder = _Finder(next(iter(modules)), version, distributions)
    if finder not in sys.meta_path:
        sys.meta_path.insert(0, finder)


def overlay(modules: Modules, version: str, *distributions: str) -> None:
    """`shadow`, unless the original can be imported. That then keeps its layers and other ops, which call ours."""
    package = next(iter(modules))
    try:
        originals = {name: importlib.import_module(name) for name in modules}
    except ImportError:
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]
        return shadow(modules, version, *distributions)

    replacements = {
        id(vars(originals[name])[function]): getattr(module, function)
        for name, module in modules.items()
        for function in module.__all__
        if callable(vars(originals[name]).get(function))
    }
    for name, module in list(sys.modules.items()):
        if module is not None and name.partition(".")[0] == package:
            vars(module).update({key: replacements[id(x)] for key, x in vars(module).items() if id(x) in replacements})
    return None


@dataclass(frozen=True)
class _Finder:
    """Libraries such as transformers ask a package's metadata whether it is there."""

    package: str
    version: str
    distributions: tuple[str, ...]

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        wanted = getattr(context, "name", None)
        for name in self.distributions:
            if wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == name:
                yield _Distribution(name, self)


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str, finder: _Finder) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {finder.version}\nSummary: jattn's drop-in\n"
        self._texts = {"METADATA": metadata, "top_level.txt": f"{finder.package}\n"}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path
