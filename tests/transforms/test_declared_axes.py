"""Every array of a call says what its dimensions run along, and every option is read."""

import dataclasses
import importlib
import pkgutil
import typing

import jax
import numpy as np
import pytest

from jattn._softmax.options import Options
from jattn._transforms import sharding
from pallas_kernels import problems
from pallas_kernels.core.axes import declarations
from pallas_kernels.problems.attention import Visibility
from pallas_kernels.problems.quantised import Coding
from pallas_kernels.problems.tile_lists import TileLists

X = np.ones((4, 8, 2, 16), np.float32)


def descriptions():
    for module in pkgutil.iter_modules(problems.__path__, f"{problems.__name__}."):
        for kind in vars(importlib.import_module(module.name)).values():
            if dataclasses.is_dataclass(kind) and kind.__module__ == module.name and jax.tree_util.is_tree_node(kind):
                yield kind


def holds_arrays(hint):
    return getattr(hint, "__name__", "") in ("Ref", "Scalar", "Array", "Any") or any(
        map(holds_arrays, typing.get_args(hint))
    )


def test_every_field_that_holds_an_array_declares_its_axes():
    """A coding lies as its cache does, so the field that holds it declares for it.

    Tile lists are no part of a call: a driver makes them after sharding and folding, which would refuse them.
    """
    kinds = [kind for kind in descriptions() if kind not in (Coding, TileLists)]
    arrays = [
        (kind, field.name)
        for kind in kinds
        for field in dataclasses.fields(kind)
        if not field.metadata.get("static") and holds_arrays(field.type)
    ]
    assert (Visibility, "kv_starts") in arrays
    undeclared = [(kind.__name__, name) for kind, name in arrays if name not in declarations(kind)]
    assert undeclared == []


def test_an_array_without_axes_is_refused_and_not_replicated():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class WithNewOption(Visibility):
        kv_ends: typing.Any = None

    problem = dataclasses.replace(Options().dense(X, X, X), visibility=WithNewOption(False, kv_ends=np.arange(4)))
    with pytest.raises(TypeError, match=r"Attention\.visibility\.kv_ends holds an array but declares no axes"):
        sharding.layout_of("attention", (problem,), problem.result_types())


def test_a_keyword_that_nothing_reads_is_refused():
    with pytest.raises(TypeError, match=r"nothing reads \['kv_ends'\]"):
        Options.among({"q": X, "causal": True, "kv_ends": None}, besides="q")
    with pytest.raises(TypeError, match="does not read split_size"):
        Options(split_size=64).dense(X, X, X)
