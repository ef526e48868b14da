"""Operands that are views of a compact base, as the bridge passes them."""

from concurrent.futures import ThreadPoolExecutor

import hypothesis
import jax
import numpy as np
from hypothesis import strategies as st

import jattn
from jattn._transforms import rewrite
from pallas_kernels.core.views import Strided, View
from tests.support.batches import assert_same_bits, normal, on_device


def find(array):
    """Returns the view and its base, for an array that NumPy has sliced from another."""
    buffer, size = array.base.reshape(-1), array.itemsize
    offset = (array.ctypes.data - buffer.ctypes.data) // size
    if (view := View.of(array.shape, [x // size for x in array.strides], offset, buffer.size)) is None:
        return None, None
    return view, buffer[offset - view.shift :][: np.prod(view.base)].reshape(view.base)


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.data())
def test_a_view_addresses_the_elements_that_numpy_does(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 4, 6]), min_size=1, max_size=4))
    cuts = [
        slice(data.draw(st.integers(0, n - 1)), data.draw(st.sampled_from([None, n - 1])), data.draw(st.integers(1, 2)))
        for n in shape
    ]
    array = np.arange(np.prod(shape)).reshape(shape)[*cuts].transpose(data.draw(st.permutations(range(len(shape)))))
    array = np.broadcast_to(array, [data.draw(st.sampled_from([1, 3])) if n == 1 else n for n in array.shape])
    hypothesis.assume(array.size)
    view, base = find(array)
    assert view is not None or any(cut.step > 1 for cut in cuts)
    if view is not None:
        index = [start + 0 * array for start in view.starts]
        for axis, numbers in zip(view.axes, np.indices(array.shape), strict=True):
            if axis is not None:
                index[axis] += numbers
        np.testing.assert_array_equal(base[*index], array)


def test_an_index_outside_a_view_stays_outside_its_base():
    view, base = find(np.arange(120).reshape(3, 5, 8)[:, 1:3].transpose(1, 0, 2))
    rows = Strided.whole(base, view).reshaped((6, 8))
    place = rows.locate([np.arange(-1, 7), 0])
    assert place[0].tolist() == [3, 0, 1, 2, 0, 1, 2, 3] and place[1][1:-1].tolist() == [1, 1, 1, 2, 2, 2]


def test_kernels_read_and_write_views_where_they_lie(backend):
    """The cache's pages are not its outermost axis, and one entry of the table is past its end."""
    rng = np.random.default_rng(0)
    q, k, v = normal(rng, 2, 3, 2, 12, 16).transpose(1, 0, 3, 2, 4)
    pages = normal(rng, 2, 2, 4, 16, 16).transpose(1, 2, 3, 0, 4)
    arrays = *pages, q, k, v, np.array([[9, 3, 0], [9, 1, 4]], np.int32)[:, 1:]

    def serve(k_pages, v_pages, q, k, v, table):
        cache = jattn.append_kv(jattn.PagedKVCache(k_pages, v_pages), k, v, table, [20, 18], backend=backend)
        return cache.k, cache.v, jattn.paged_attention(q, cache, table, [20, 18], backend=backend)

    with ThreadPoolExecutor() as thread:  # where the interpreter is off, and each op is one step
        program = thread.submit(jax.make_jaxpr(serve), *arrays).result()
    views, bases = zip(*map(find, arrays), strict=True)
    *new_bases, out = jax.jit(rewrite.on_views(program, views, {0: 0, 1: 1}, single_op=True))(*bases)
    *expected, expected_out = serve(*arrays[:-1], on_device(arrays[-1]))
    np.testing.assert_array_equal(np.float32(out), np.float32(expected_out))
    assert np.isnan(np.float32(out)).any(axis=(1, 2, 3)).tolist() == [False, True]
    for view, old, new, want in zip(views, bases, new_bases, expected, strict=False):
        assert_same_bits(new, view.write(old, want))
