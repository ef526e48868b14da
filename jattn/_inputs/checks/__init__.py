"""Checks the values of a call's indices and scales: always those on the host, and inside `checking()` all of them."""

from jattn._inputs.checks.calls import (
    append,
    append_and_attention,
    append_to_slots,
    attention,
    commit,
    convolution,
    drafts,
    linear,
    linear_along_axis,
    merge,
    replay,
    restore,
    rotation,
    selection,
)
from jattn._inputs.checks.modes import Check, checking, collected, mode, require

__all__ = [
    "Check",
    "append",
    "append_and_attention",
    "append_to_slots",
    "attention",
    "checking",
    "collected",
    "commit",
    "convolution",
    "drafts",
    "linear",
    "linear_along_axis",
    "merge",
    "mode",
    "replay",
    "require",
    "restore",
    "rotation",
    "selection",
]
