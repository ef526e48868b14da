"""YaRN's rotary frequencies (Peng et al., 2023), from the entries that transformers' configurations hold."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jattn._inputs import arguments

_REQUIRED = "factor", "original_max_position_embeddings"
_POSITIVE = *_REQUIRED, "beta_fast", "beta_slow", "attention_factor", "rope_theta"
_KNOWN = *_POSITIVE, "mscale", "mscale_all_dim", "truncate", "rope_type", "type"


def checked(yarn: Any) -> dict[str, Any]:
    """Returns the entries that are not None."""
    if not isinstance(yarn, Mapping):
        raise TypeError(f"yarn must be a mapping with {' and '.join(_REQUIRED)}, got {yarn!r}")
    entries = {name: value for name, value in yarn.items() if value is not None}
    for name, value in entries.items():
        if name not in _KNOWN:
            raise ValueError(f"yarn may have {', '.join(_KNOWN)}, got {name!r}")
        if name.endswith("type") and value != "yarn":
            raise ValueError(f"yarn[{name!r}] must be 'yarn', got {value!r}")
        if name == "truncate":
            arguments.switch("yarn['truncate']", value)
        elif not name.endswith("type"):
            arguments.scalar(f"yarn[{name!r}]", np.asarray(value), positive=name in _POSITIVE)
    for name in _REQUIRED:
        if name not in entries:
            raise ValueError(f"yarn must have {name!r}, got {', '.join(entries) or 'no entry'}")
    return entries


def slowing(yarn: Mapping[str, Any], base: float, pairs: int) -> np.ndarray[Any, Any]:
    """Returns each frequency's factor: 1 for pairs that turn often in the original length, 1 / factor for slow ones."""
    if base <= 1:
        raise ValueError(f"base must be above 1 with yarn, got {base}")
    turns = np.array([yarn.get("beta_fast", 32), yarn.get("beta_slow", 1)], float)
    fast, slow = pairs * np.log(yarn["original_max_position_embeddings"] / (2 * math.pi * turns)) / math.log(base)
    if yarn.get("truncate", True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - fast) / ((slow - fast) or 1e-3), 0, 1)
    return 1 + ramp * (1 / yarn["factor"] - 1)


def magnitude(yarn: Mapping[str, Any]) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(yarn["factor"], 1))

    weights = yarn.get("mscale"), yarn.get("mscale_all_dim")
    return float(
        yarn.get("attention_factor", gain(weights[0]) / gain(weights[1]) if weights[0] and weights[1] else gain(1))
    )
