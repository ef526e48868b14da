"""Compiles kernels that take their sizes at launch, as the bridge to PyTorch does, with no GPU attached."""

import jax
import jax.numpy as jnp
import pytest

import jattn
from jattn._launches import building
from jattn._launches.program import Launch
from pallas_kernels.core import sizes
from tests.support.batches import SLOW
from tests.support.offline import array, mesh

pytestmark = pytest.mark.offline


def ints(*shape):
    return array(*shape, dtype=jnp.int32)


def engine_step(tokens, requests, width):
    def step(k_pages, v_pages, q, k, slots, table, lengths, offsets):
        cache = jattn.append_kv(jattn.PagedKVCache(k_pages, v_pages), k, k, slot_mapping=slots)
        return [cache.k, cache.v, jattn.paged_attention(q, cache, table, lengths, cu_seqlens_q=offsets)]

    pages, q = array(99, 16, 2, 128), array(tokens, 8, 128, dtype=jnp.float8_e4m3fn)
    places = ints(tokens), ints(requests, width), ints(requests), ints(requests + 1)
    return step, [pages, pages, q, array(tokens, 2, 128), *places], {0: 0, 1: 1}


def training(tokens, requests, _width):
    def gradients(q, offsets):
        out, back = jax.vjp(lambda *x: jattn.varlen_attention(*x, offsets, offsets, causal=True), q, q, q)
        return list(back(out))

    return gradients, [array(tokens, 8, 64), ints(requests + 1)], {}


def sparse_step(tokens, requests, width):
    def step(pages, index_pages, q, index_q, weights, ends, table, lengths, offsets):
        ranges = {"ends": ends, "page_table": table, "cu_seqlens_q": offsets}
        indices = jattn.select_keys(index_q, index_pages, weights, 512, **ranges)
        options = {"scale": 0.1, "indices": indices, "cu_seqlens_q": offsets}
        return [jattn.mla_attention(q, None, jattn.LatentCache(pages, rope_dim=0), table, lengths, **options)]

    by_token = array(tokens, 16, 512), array(tokens, 8, 128), array(tokens, 8), ints(tokens)
    places = ints(requests, width), ints(requests), ints(requests + 1)
    return step, [array(99, 16, 512), array(99, 16, 128), *by_token, *places], {}


def few_long_rows(keys, requests, width):
    def choose(q, k, weights, ends):
        return [jattn.select_keys(q, k, weights, 512, ends=ends)]

    return choose, [array(requests, 8, 128), array(10 * keys, 128), array(requests, 8), ints(requests)], {}


@pytest.mark.parametrize("card", ["H100", "A100"])
@pytest.mark.parametrize("call", [engine_step, training, SLOW(sparse_step), SLOW(few_long_rows)])
def test_one_program_has_machine_code_for_many_sizes(call, card):
    scope = sizes.Scope()
    function, types, updates = call(*(scope.symbol(example, 2) for example in (3000, 40, 100)))
    program = building.start(function, types, updates, [0] * len(types), scope, mesh(card).devices.flat[0]).finish()
    codes = [step.machine_code for step in program.steps if isinstance(step, Launch)]
    assert len(codes) > 2 and all(code.startswith(b"\x7fELF") for code in codes)
    fits = sizes.function_of(program.symbols, program.lines)
    assert fits(3000, 40, 100) and fits(3111, 37, 123)
