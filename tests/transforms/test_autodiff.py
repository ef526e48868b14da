"""Gradients under JAX's transformations, what the forward pass saves, and the derivatives that are refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jattn
from tests.support.batches import BF16, FP32, SLOW, normal

pytestmark = pytest.mark.compiled


def losses(backend):
    """Functions of one [2, 20, 2, 16] array and of parameters [2] that a batch of those shares."""
    on, table, lengths = {"backend": backend}, np.arange(4).reshape(2, 2), [20, 27]

    def total(results):
        return sum(jnp.sin(x.astype(FP32)).sum() for x in results)

    def paged(x, shared):
        cache = jattn.append_kv(jattn.PagedKVCache.empty(4, 16, 2, 16, BF16), x, x, table, lengths, **on)
        parts = jattn.paged_attention(x, cache, table, lengths, sinks=shared, return_lse=True, **on)
        return total(jattn.merge_states(*parts, **on))

    def dense(x, shared):
        options = {"dropout_rate": 0.2, "dropout_key": jax.random.key(0), "mask": np.tri(20, dtype=bool)}
        bias = shared.reshape(1, 2, 1, 1) * np.arange(20, dtype=FP32).reshape(1, 1, 1, 20)
        return total([jattn.attention(x, x, x, bias=bias, **options, **on)])

    def pool(x, shared):
        return total(jattn.segmented_linear_attention(x, x, x, shared, np.ones((3, 2, 16, 16), FP32), [2, 0], **on))

    return {"paged": paged, "dense": dense, "pool": pool}


def grad_of_sum(mapped):
    return jax.grad(lambda xs, shared: mapped(xs, shared).sum(), (0, 1))


def vmap_of_grad(loss):
    def run(xs, shared):
        d_xs, d_shared = jax.vmap(jax.grad(loss, (0, 1)), (0, None))(xs, shared)
        return d_xs, d_shared.sum(axis=0)

    return run


def sharded(loss):
    def run(xs, shared):
        with jax.set_mesh(jax.make_mesh((min(2, jax.device_count()),), ("x",))):
            mapped = jax.shard_map(jax.vmap(loss, (0, None)), out_specs=jax.P("x"))
            return jax.jit(grad_of_sum(mapped))(jax.device_put(xs, jax.P("x")), jax.device_put(shared, jax.P()))

    return run


def strict(loss):
    run = jax.jit(grad_of_sum(jax.vmap(loss, (0, None))))
    return jax.enable_x64(True)(jax.numpy_dtype_promotion("strict")(jax.numpy_rank_promotion("raise")(run)))


TRANSFORMATIONS = {
    "vmap of grad": lambda f: jax.jit(vmap_of_grad(f)),
    "scan of checkpoint": lambda f: grad_of_sum(lambda xs, shared: lax.map(lambda x: jax.checkpoint(f)(x, shared), xs)),
    "shard_map of vmap": sharded,
    "vmap in strict 64-bit mode": strict,
}


@pytest.mark.parametrize("op", [SLOW("paged"), SLOW("dense"), "pool"])
def test_the_plain_gradient(backend, op):
    loss, xs, shared = (
        losses(backend)[op],
        normal(np.random.default_rng(0), 2, 2, 20, 2, 16),
        np.array([0.1, 0.3], FP32),
    )
    plain = jax.jit(jax.grad(loss, (0, 1)))
    d_xs, d_shared = (np.array(parts, FP32) for parts in zip(*(plain(x, shared) for x in xs), strict=True))
    for name, transformation in TRANSFORMATIONS.items():
        for got, want in zip(transformation(loss)(xs, shared), (d_xs, d_shared.sum(axis=0)), strict=True):
            assert abs(np.asarray(got, FP32) - want).max() <= 2**-6 * abs(want).max() > 0, name


def ops_of_two(backend):
    """Functions of two [2, 20, 2, 16] arrays."""
    on, table, lengths = {"backend": backend}, np.arange(4).reshape(2, 2), [20, 27]

    def cache_of(y):
        return jattn.append_kv(jattn.PagedKVCache.empty(4, 16, 2, 16, BF16), y, y, table, lengths, **on)

    def step(x, y):
        return jattn.append_attention(jnp.tile(x, (3, 1)), cache_of(y), table, [24, 32], **on)[0]

    def delta(x, y):
        return jattn.linear_attention(x, x, y, 0.1, beta=np.ones((2, 20, 2), FP32), normalize=True, **on)[0]

    return {
        "softmax": lambda x, y: jattn.attention(x, y, y, **on),
        "paged": lambda x, y: jattn.paged_attention(x, cache_of(y), table, lengths, **on),
        "step": step,
        "linear": lambda x, y: jattn.linear_attention(x, y, y, 0.1, **on)[0],
        "delta": delta,
        "convolution": lambda x, y: jattn.causal_conv(x[:, :, 0], y[0, :4, 0].T, **on)[0],
        "merge": lambda x, y: jattn.merge_states(x, y[..., 0].astype(FP32), **on)[0],
    }


@pytest.mark.parametrize("name", ["softmax", "step", *map(SLOW, ["paged", "linear", "delta", "convolution", "merge"])])
def test_calls_of_one_shape_each_get_the_gradients_that_they_want(backend, name):
    """They share one traced program, as a model's frozen and trained layers do."""
    op = ops_of_two(backend)[name]
    x, y = normal(np.random.default_rng(0), 2, 2, 20, 2, 16)

    def gradients(wrapper, *stops):
        def total(x, y):
            return sum(op(x, stop(y)).astype(FP32).sum() for stop in stops)

        return jax.grad(wrapper(total), (0, 1))(x, y)

    d_x, d_y = gradients(jax.jit, jnp.asarray)
    for wrapper in (jax.jit, jax.checkpoint, lambda f: lambda *xs: jax.vmap(f)(*(x[None] for x in xs))[0]):
        for stops in ((jnp.asarray, lax.stop_gradient), (lax.stop_gradient, jnp.asarray)):
            for got, want in zip(gradients(wrapper, *stops), (2 * d_x, d_y), strict=True):
                assert abs(got - want).max() <= 2**-6 * abs(want).max() > 0


OPS = {
    "softmax": functools.partial(jattn.attention, causal=True),
    "linear": lambda *xs, **options: jattn.linear_attention(*xs, 0.1, **options)[0],
}


def saved_bytes(function, *inputs):
    kept = jax.eval_shape(lambda *inputs: jax.vjp(function, *inputs)[1], *inputs)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))


def test_the_forward_pass_saves_only_inputs_output_and_lse():
    x, pool = jnp.zeros((2, 500, 4, 64), BF16), jnp.zeros((100, 4, 64, 64))
    assert saved_bytes(OPS["softmax"], x, x, x) == 4 * x.nbytes + x[..., 0].size * 4
    assert saved_bytes(OPS["linear"], x, x, x) < 3 * x.nbytes + 100
    in_pool = saved_bytes(lambda *xs: jattn.segmented_linear_attention(*xs[:3], 0.1, xs[3], [5, 7]), x, x, x, pool)
    assert in_pool < 3 * x.nbytes + pool[:2].nbytes + 100
    cache = jattn.PagedKVCache(x, x)
    assert saved_bytes(lambda cache, x: jattn.append_kv(cache, x, x, [[0], [1]], [500, 500]), cache, x) < 100


@pytest.mark.parametrize("op", OPS)
def test_a_checkpoint_policy_spares_the_second_forward_pass(op):
    def calls(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        layer = jax.checkpoint(lambda x: jnp.sin(OPS[op](x, x, x)).sum(), policy=policy)
        return str(jax.make_jaxpr(jax.value_and_grad(layer))(jnp.ones((1, 8, 1, 8)))).count("jattn_call")

    assert calls("jattn_out", "jattn_lse") == calls() - 1


@pytest.mark.parametrize("op", OPS)
def test_memory_is_linear_in_length(backend, op):
    def both_passes(*inputs):
        out, back = jax.vjp(functools.partial(OPS[op], backend=backend), *inputs)
        return out, back(out)

    def temporary_bytes(length):
        inputs = [jax.ShapeDtypeStruct((1, length, 4, 64), BF16)] * 3
        return jax.jit(both_passes).lower(*inputs).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(81920) <= 10 * temporary_bytes(8192)


@pytest.mark.parametrize("op", losses(None))
def test_forward_mode_and_second_derivatives_say_what_to_use(op):
    loss, shared = functools.partial(losses("xla")[op], jnp.ones((2, 20, 2, 16), BF16)), jnp.ones(2)
    for forward in (lambda x: jax.jvp(loss, (x,), (x,)), jax.jacfwd(loss)):
        with pytest.raises(NotImplementedError, match=r"no forward-mode derivative .* use jax\.grad"):
            forward(shared)
    for second in (jax.hessian(loss), jax.grad(lambda x: jax.grad(loss)(x).sum())):
        with pytest.raises(NotImplementedError, match="no second derivative: take finite differences"):
            jax.eval_shape(second, shared)


def test_the_dropout_rate_has_no_gradient():
    x = jnp.ones((1, 4, 1, 8))
    with pytest.raises(NotImplementedError, match="dropout_rate has no gradient"):
        jax.grad(
            lambda r: jattn.attention(x, x, x, dropout_rate=r, dropout_key=jax.random.key(0), backend="xla").sum()
        )(0.1)
