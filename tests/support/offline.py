"""Compiles for GPUs that are not attached. Needs JAX's CUDA plugin and ptxas, and no driver."""

import functools
import os
import re

import jax
import jax.numpy as jnp
from jax._src import lib, xla_bridge  # jax.experimental.topologies needs a live CUDA backend

from tests import ROOT
from tests.support.cards import CARDS

DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "{name}"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.5
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared} shared_memory_per_core: {shared}
  device_memory_size: 85000000000 memory_bandwidth: 2000000000000 l2_cache_size: 41943040
}}
"""


@functools.cache
def mesh(card="H100", count=1):
    if lib.cuda_path:  # the ptxas that was installed beside the plugin, not the system's
        os.environ["PATH"] = os.pathsep.join([os.path.join(lib.cuda_path, "bin"), os.environ["PATH"]])
    jax.devices()  # registers the plugins
    make = xla_bridge._topology_factories["cuda"]
    major, minor = map(int, CARDS[card].capability.split("."))
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    description = DESCRIPTION.format(**CARDS[card]._asdict(), major=major, minor=minor, features=features)
    topology = make(card, target_config=description, topology=f"1x1x{count}")
    return jax.sharding.Mesh(topology._make_compile_only_devices(), ("gpu",))


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


INTS = functools.partial(array, dtype=jnp.int32)
FLOATS = functools.partial(array, dtype=jnp.float32)


def lower(function, *args, card="H100", **jit_options):
    sharding = jax.NamedSharding(mesh(card), jax.P())
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return jax.jit(function, **jit_options).lower(*placed)


def kernels_of(lowered):
    return set(re.findall(r"\\00(?!stable)(\w+)_mosaic_gpu\\00", lowered.as_text()))


def kernels_in(*folders):
    """Returns the names that the source in those folders of `pallas_kernels` gives its kernels."""
    paths = (path for folder in folders for path in (ROOT / "pallas_kernels" / folder).rglob("*.py"))
    source = "".join(path.read_text() for path in paths)
    with_roles = re.findall(r'(?:launch_roles|blocks\.launch)\(\s*"(\w+)"', source)
    named = set(re.findall(r'(?<!blocks\.)(?:launch|launch_split|sweep)\(\s*"(\w+)"', source))
    return named | {f"{rule}_{name}" for rule in ("gated", "delta") for name in with_roles}
