"""Meshes of this machine's devices, and what a program exchanges on one."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

_COLLECTIVE = re.compile(
    r"= (\([^=]*\)|\S+) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-\w+?)(?:-start)?\("
)


def mesh_of(kind, devices=None, **sizes):
    """`kind` is Auto or Explicit, or a tuple of those. With too few devices, as on one GPU, every axis has size 1."""
    devices = np.array(jax.devices() if devices is None else devices).ravel()
    shape = tuple(sizes.values()) if math.prod(sizes.values()) <= len(devices) else (1,) * len(sizes)
    types = tuple(getattr(AxisType, x) for x in ((kind,) * len(sizes) if isinstance(kind, str) else kind))
    return jax.sharding.Mesh(devices[: math.prod(shape)].reshape(shape), tuple(sizes), types)


def spec_of(letters):
    """A letter names the mesh axis of each dimension, or is "-". Several stand in brackets."""
    return jax.P(*(None if x == "-" else tuple(x.strip("()")) for x in re.findall(r"\(\w+\)|.", letters)))


def placed(mesh, tree, letters):
    """`letters` may be a prefix of the tree. This works in each of several processes."""

    def place(x, letters):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec_of(letters)), x.__getitem__)

    return jax.tree.map(lambda own, part: jax.tree.map(lambda x: place(np.asarray(x), own), part), letters, tree)


def exchanges(compiled):
    """Each collective of a program, with the shapes of its results."""
    return [
        (name, [tuple(map(int, filter(None, shape.split(",")))) for shape in re.findall(r"\[([\d,]*)\]", types)])
        for types, name in _COLLECTIVE.findall(compiled.as_text())
        if name != "collective-permute-done"
    ]


def collectives(compiled):
    return {name for name, _ in exchanges(compiled)}


def along_axis(function, size, sharded, out_axes):
    """Runs function(**arrays) with each of `size` devices of the axis "s" holding a run of the `sharded` dimensions.

    Without so many devices, `vmap` stands for them. That takes the real kernels through every step on one GPU.
    """

    def on_mesh(**arrays):
        def spec(axis):
            return jax.P() if axis is None else jax.P(*[None] * axis, "s")

        in_specs = ({name: spec(sharded.get(name)) for name in arrays},)
        mapped = jax.shard_map(
            lambda arrays: function(**arrays),
            mesh=mesh_of("Auto", s=size),
            in_specs=in_specs,
            out_specs=tuple(map(spec, out_axes)),
        )
        return mapped(arrays)

    def on_one_device(**arrays):
        """JAX forgets a vmap's axis name before the backward pass, so that gets a vmap of its own."""

        def runs(x, axis):
            return jnp.stack([x] * size if axis is None else jnp.split(x, size, axis))

        def pull_back(own, cotangents):
            floats = {name: x for name, x in own.items() if jnp.issubdtype(x.dtype, jnp.floating)}
            return (dict.fromkeys(own) | jax.vjp(lambda floats: function(**own | floats), floats)[1](cotangents)[0],)

        mapped = jax.custom_vjp(jax.vmap(lambda own: function(**own), axis_name="s"))
        mapped.defvjp(lambda own: (mapped(own), own), jax.vmap(pull_back, axis_name="s"))
        results = mapped({x: jax.tree.map(functools.partial(runs, axis=sharded.get(x)), arrays[x]) for x in arrays})
        return tuple(
            x[0] if axis is None else jnp.concatenate(x, axis) for x, axis in zip(results, out_axes, strict=True)
        )

    return jax.jit(on_mesh if jax.device_count() >= size else on_one_device)
