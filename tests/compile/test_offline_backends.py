"""Which backend a call takes on a card that is not attached, and the warning where that is XLA."""

import functools
import warnings

import jax
import jax.numpy as jnp
import pytest

import jattn
from jattn._backends import dispatch
from pallas_kernels.core.target import SHARED_BYTES
from tests.support.offline import array, kernels_of, lower
from tests.support.offline_steps import linear_inputs, recur, serve, serving_inputs

pytestmark = pytest.mark.offline


@pytest.fixture(autouse=True)
def nothing_warned_yet(monkeypatch):
    """A process gives each warning once."""
    monkeypatch.setattr(dispatch, "_warned", set())


def test_an_operation_that_no_kernel_has_takes_xla_with_a_warning():
    def attend(x):
        return jattn.attention(x, x, x, score=lambda s, b, h, i, j: s - jnp.log1p(abs(i - j) * 1.0))

    with pytest.warns(jattn.FallbackWarning, match="no operation 'log1p'"):
        assert not kernels_of(lower(attend, array(1, 300, 2, 64)))


@pytest.mark.parametrize(
    ("card", "options", "reason", "portable"),
    [
        ("A100", {}, "(compute capability 8.0)", set()),
        ("H100", {"dtype": jnp.float32}, "got float32", {"append", "walk_requests"}),
    ],
)
def test_falling_back_to_xla_warns_once(monkeypatch, card, options, reason, portable):
    monkeypatch.delitem(SHARED_BYTES, "8.0")  # so that the A100 stands for a card without kernels
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function, inputs in ((serve, serving_inputs), (recur, linear_inputs)):
            assert kernels_of(lower(function, *inputs(**options), card=card)) <= portable
    (warning,) = (warning for warning in caught if warning.category is jattn.FallbackWarning)
    assert reason in str(warning.message)


@pytest.mark.parametrize(
    ("function", "card", "dim", "most"),
    [
        (jattn.attention, "H100", 520, 512),
        (jattn.attention, "A100", 264, 256),
        (functools.partial(jattn.linear_attention, decay=0.1), "H100", 264, 256),
    ],
)
def test_heads_that_are_too_wide_take_xla_with_a_warning(function, card, dim, most):
    with pytest.warns(jattn.FallbackWarning, match=f"head dims up to {most}"):
        assert kernels_of(lower(lambda x: function(x, x, x), array(1, 128, 1, dim), card=card)) == set()


def test_a_named_backend_lowers_for_a_platform_that_is_not_attached():
    traced = jax.jit(functools.partial(jattn.attention, backend="mosaic")).trace(*[array(1, 64, 1, 64)] * 3)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
