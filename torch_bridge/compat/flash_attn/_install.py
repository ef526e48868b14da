"""Puts the drop-in under flash_attn's own names."""

import importlib.metadata
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

VERSION = "2.8.3"
"""Of flash_attn, whose conventions these are."""

_PACKAGE = __name__.rpartition(".")[0]
_PARTS = "bert_padding", "flash_attn_interface", "layers", "layers.rotary", "ops", "ops.triton", "ops.triton.rotary"
_MODULES = {"flash_attn": "", "flash_attn_2_cuda": "._backend"} | {f"flash_attn.{x}": f".{x}" for x in _PARTS}


def install() -> None:
    """From now on, `import flash_attn` and `import flash_attn_2_cuda` give the drop-in, in this process.

    Call it before anything imports flash_attn or looks for it.
    """
    ours = {name: sys.modules[_PACKAGE + part] for name, part in _MODULES.items()}
    loaded = [name for name in sys.modules if name.partition(".")[0] in ours]
    if others := [name for name in loaded if sys.modules[name] not in (None, ours.get(name))]:
        warnings.warn(f"{others[0]} was imported before install(), and code that holds it keeps it", stacklevel=2)
    for name in loaded:
        del sys.modules[name]
    sys.modules.update(ours)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Distribution(importlib.metadata.Distribution):
    """Libraries such as transformers ask the package's metadata whether flash_attn is there."""

    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {VERSION}\nSummary: jattn's drop-in\n"
        return {"METADATA": metadata, "top_level.txt": "flash_attn\n"}.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parents[1] / path


class _Finder:
    @staticmethod
    def find_spec(*_: Any, **__: Any) -> None:
        return None

    @staticmethod
    def find_distributions(context: Any = None) -> Iterator[_Distribution]:
        name = getattr(context, "name", None)
        if name is None or re.sub(r"[-_.]+", "_", name).lower() == "flash_attn":
            yield _Distribution()
