"""Rules that each entry of one array must keep."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Host = NDArray[Any]


def everywhere(name: str, values: Host, valid: Host, rule: str) -> None:
    """Raises an error that names the first entry that is not valid."""
    if not valid.all():
        index = tuple(np.argwhere(~valid)[0].tolist())
        raise ValueError(f"{name}{list(index) or ''} is {values[index]}, but {rule}")


def of_one(rule: Callable[[str, Host], None], name: str, values: Host) -> None:
    """Applies a rule to a number, which is kept as an array with one entry."""
    rule(name, values.reshape(()))


def finite(name: str, values: Host) -> None:
    everywhere(name, values, np.isfinite(values), "must be finite")


def finite_and_positive(name: str, values: Host) -> None:
    everywhere(name, values, np.isfinite(values) & (values > 0), "must be finite and positive")


def finite_and_not_negative(name: str, values: Host) -> None:
    everywhere(name, values, np.isfinite(values) & (values >= 0), "must be finite and >= 0")


def not_negative(name: str, values: Host) -> None:
    everywhere(name, values, values >= 0, "must be >= 0")


def rate(name: str, values: Host) -> None:
    everywhere(name, values, (values >= 0) & (values < 1), "must be at least 0 and below 1")


def zero_or_one(name: str, values: Host) -> None:
    everywhere(name, values, (values == 0) | (values == 1), "must be 0 or 1")


def below(name: str, values: Host, count: int, limit: str) -> None:
    everywhere(name, values, values < count, f"must be below the {limit}")


def within(name: str, value: Host, most: int) -> None:
    value = value.reshape(())
    everywhere(name, value, (value >= 0) & (value <= most), f"must be in [0, {most}]")


def kinds(name: str, values: Host) -> None:
    everywhere(
        name, values, (values >= 0) & (values <= 2), "must be 0 to skip a block, 1 to ask the rule or 2 to take it"
    )


def window_side(name: str, side: Host) -> None:
    side = side.reshape(())
    everywhere(name, side, side >= -1, "must be >= 0, or -1 or None for no bound")
