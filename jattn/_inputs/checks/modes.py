"""Decides when a rule runs: at once, when the device has its operands, later on the caller's own values, or never."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jattn._transforms import sharding

# It is part of jit's cache key, so a function that was compiled without checks, or for another thread, compiles again.
_checking_thread = jax.make_user_context(None)
_open_blocks: dict[int, list[list[str]]] = {}
_collection: contextvars.ContextVar[list["Check"] | None] = contextvars.ContextVar("checks", default=None)


class Check(NamedTuple):
    """A rule takes its operands with NumPy arrays for all arrays, and raises `ValueError` if they break it."""

    rule: Callable[..., None]
    operands: tuple[Any, ...]

    @property
    def device_arrays(self) -> list[Array]:
        return [leaf for leaf in jax.tree.leaves(self.operands) if isinstance(leaf, Array)]

    def bound(self) -> Callable[[Sequence[Any]], None]:
        """Returns the rule as a function of the values of `device_arrays`, which holds on to none of those."""
        rule = self.rule
        leaves, tree = jax.tree.flatten(self.operands)
        on_host = [None if isinstance(leaf, Array) else leaf for leaf in leaves]

        def run(values: Sequence[Any]) -> None:
            fetched = map(np.asarray, values)
            rule(*jax.tree.unflatten(tree, [next(fetched) if leaf is None else leaf for leaf in on_host]))

        return run


class _Collected(Exception):
    """Ends a call once its checks are known."""


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Makes every jattn call of this thread within the block check the values on the device too, and name a bad one.

    A call on concrete values raises `ValueError` before it runs. Under `jax.jit` the program runs to its
    end, so that a donated cache comes back, and the error is raised on leaving the block.
    """
    thread = threading.get_ident()
    faults: list[str] = []
    _open_blocks.setdefault(thread, []).append(faults)
    try:
        with _checking_thread(thread):
            yield
        jax.effects_barrier()
    finally:
        _open_blocks[thread] = [block for block in _open_blocks[thread] if block is not faults]
    if faults:
        raise ValueError("\n".join(dict.fromkeys(faults)))


def mode() -> int | None:
    """Returns None outside `checking()`. Whatever caches a traced call must have this in its key."""
    return _checking_thread.value


def require(rule: Callable[..., None], *operands: Any) -> None:
    check = Check(rule, operands)
    arrays = check.device_arrays
    if not arrays:
        rule(*operands)
    elif (collection := _collection.get()) is not None:
        collection.append(check)
    elif (thread := mode()) is not None:
        arrays = [sharding.replicated(array) for array in arrays]
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            jax.debug.callback(functools.partial(_record, check.bound(), thread), arrays)
        else:
            check.bound()(arrays)


def collected(call: Callable[[], object]) -> list[Check]:
    """Runs a traced op up to the end of its checks, and returns those that wait for the values of its arrays."""
    checks: list[Check] = []
    token = _collection.set(checks)
    try:
        with contextlib.suppress(_Collected):
            call()
    finally:
        _collection.reset(token)
    return checks


def of_whole_call[**Parameters](function: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Marks a function that makes all the checks of an op."""

    @functools.wraps(function)
    def check(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> None:
        function(*arguments, **keywords)
        if _collection.get() is not None:
            raise _Collected

    return check


def _record(run: Callable[[Sequence[Any]], None], thread: int, values: Sequence[Any]) -> None:
    try:
        run(values)
    except ValueError as fault:
        if not (blocks := _open_blocks.get(thread)):  # a program that was compiled inside a block, and runs outside
            raise
        blocks[-1].append(str(fault))
