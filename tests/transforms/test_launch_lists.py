"""Reading a traced call as a list of launches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn._launches import launch_list
from jattn._masks.tracing import OnOneDevice
from pallas_kernels.core import sizes
from pallas_kernels.core.target import Target
from tests.support.offline import array


def launches_of(function, *arguments, updates=None):
    def flat(*given):
        return jax.tree.leaves(function(*given))

    return launch_list.read_launches(flat, arguments, updates or {}, Target("cuda", "a Hopper", "9.0"))


def append(k_pages, v_pages, k, table):
    cache = jattn.append_kv(jattn.PagedKVCache(k_pages, v_pages), k, k, table, table.reshape(1))
    return cache.k, cache.v


APPEND = array(2, 4, 1, 8), array(2, 4, 1, 8), array(1, 1, 1, 8), array(1, 1, dtype=jnp.int32)


def test_a_list_writes_only_to_the_operands_that_it_is_to_update():
    launches = launches_of(append, *APPEND, updates={0: 0})
    assert [step.kind for step in launches.steps] == ["convert", "launch"]
    assert [x.block for x in launches.steps[0].buffers] == [1, 4] and [x.block for x in launches.results] == [0, 4]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda *x: (append(*x)[0], x[0]), "read after it was updated"),
        (lambda *x: append(*x)[::-1], "not in place"),
        (lambda *x: append(*x[:2], -x[2], x[3]), "neg"),
        (lambda *x: append(*x[:3], np.ones((1, 1), np.int32)), "a constant"),
        (lambda *x: append(*x[:2], jnp.full_like(x[2], -0.0), x[3]), "a constant"),
    ],
)
def test_other_programs_are_left_to_xla(function, reason):
    with pytest.raises(launch_list.NeedsXla, match=reason):
        launches_of(function, *APPEND, updates={0: 0})


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_a_rule_on_64_bits_needs_no_xla(dtype):
    def attend(x, times):
        return jattn.attention(x, x, x, mask=OnOneDevice(lambda b, h, i, j: times[i - j] < 100))

    with jax.enable_x64(True):
        launches = launches_of(attend, array(1, 64, 1, 64), array(64, dtype=dtype))
    assert {step.kind for step in launches.steps} <= {"launch", "zero"}


def test_small_steps_go_between_the_kernels():
    rows = sizes.Scope().symbol(4)
    launches = launches_of(lambda *x: jattn.merge_states(*x)[1].sum(axis=0), array(2, rows, 8), array(2, rows))
    assert [step.kind for step in launches.steps] == ["convert", "launch", "sum"]
    x = array(1, rows, 1, 20)
    launches = launches_of(jattn.attention, x, x, x)
    assert [step.kind for step in launches.steps] == [*["resize"] * 3, "zero", "launch", "resize"]


@pytest.mark.parametrize("shape", [(), (1, 5), (3, 1)])
def test_indices_are_broadcast_between_the_kernels(shape):
    scope = sizes.Scope()
    symbols = {1: 1, 3: scope.symbol(3, 2), 5: scope.symbol(5, 2)}
    rows = symbols[3], symbols[5]
    inputs = (
        array(*rows, 4, 64),
        array(rows[0], 90, 64),
        array(*rows, 4),
        array(*map(symbols.get, shape), dtype=jnp.int32),
    )
    launches = launches_of(lambda *x: jattn.select_keys(*x[:3], 8, ends=x[3]), *inputs)
    assert [step.kind for step in launches.steps] == ["broadcast", "launch", "launch"]


def test_xla_is_never_given_a_size():
    x = array(1, sizes.Scope().symbol(9), 1, 8)
    with pytest.raises(sizes.NeedsConstants, match="attention runs on XLA"):
        launches_of(functools.partial(jattn.attention, backend="xla"), x, x, x)
