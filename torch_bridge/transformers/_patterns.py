"""Learns what a mask function of transformers means, if it is made only of the usual parts.

Those are closures, which torch.compile cannot look into. So the functions that make them also label them.
"""

import functools
from collections.abc import Callable
from typing import Any

type Pattern = dict[str, Any]
"""It may have "causal", a window's "left" and "right" side, the tokens' numbers as "documents", and "remapped"."""


def pattern_of(function: Any, utils: Any) -> Pattern | None:
    if function is utils.causal_mask_function:
        return {"causal": True}
    if function is utils.bidirectional_mask_function:
        return {}
    return getattr(function, "jattn_pattern", None)


@functools.cache
def label_mask_functions(utils: Any) -> None:
    """The mask functions themselves stay as they are, for every other implementation too."""

    def all_of(*mask_functions: Any) -> Pattern | None:
        joined: Pattern = {}
        for function in mask_functions:
            part = pattern_of(function, utils)
            if part is None or any(name in joined for name in part):
                return None
            joined.update(part)
        return joined

    def remapped(mask_function: Any, position_ids: Any) -> Pattern | None:
        """Positions rise by 1 within a document, as indices do, so this changes nothing there."""
        inner = pattern_of(mask_function, utils)
        return None if inner is None else {**inner, "remapped": True}

    meanings: dict[str, Any] = {
        "and_masks": all_of,
        "sliding_window_overlay": lambda sliding_window: {"left": sliding_window - 1},
        "sliding_window_bidirectional_overlay": lambda sliding_window: {
            "left": sliding_window,
            "right": sliding_window,
        },
        "packed_sequence_mask_function": lambda packed_sequence_mask: {"documents": packed_sequence_mask},
        "remap_positions_for_packed_sequence": remapped,
    }
    for name, meaning in meanings.items():
        if hasattr(utils, name):
            setattr(utils, name, _labelling(getattr(utils, name), meaning))


def _labelling(make: Callable[..., Any], meaning: Callable[..., Pattern | None]) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_and_label(*arguments: Any, **keywords: Any) -> Any:
        function = make(*arguments, **keywords)
        function.jattn_pattern = meaning(*arguments, **keywords)
        return function

    return make_and_label
