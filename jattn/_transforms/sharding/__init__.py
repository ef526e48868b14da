"""Runs an op on each device's share of its requests and heads.

On a mesh's Explicit axes, shardings are part of the types, so the whole op goes into a `shard_map`. On Auto axes only
the compiler knows them, so each pass is partitioned on its own. Both follow the same layouts.
"""

from jattn._transforms.sharding.explicit import across_devices, fitting, has_explicit_axes, replicated
from jattn._transforms.sharding.guard import sharding_p
from jattn._transforms.sharding.layouts import layout_of
from jattn._transforms.sharding.manual import varies_more, varying_along, varying_axes, varying_like

__all__ = [
    "across_devices",
    "fitting",
    "has_explicit_axes",
    "layout_of",
    "replicated",
    "sharding_p",
    "varies_more",
    "varying_along",
    "varying_axes",
    "varying_like",
]
