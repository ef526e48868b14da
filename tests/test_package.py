"""What programs written against a release rely on."""

import functools
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import jattn
from jattn import __main__ as demo
from pallas_kernels.core import jax_private

ROOT = Path(__file__).parents[1]
OUTPUT = "out_dtype=None, out_scale=None, out_shift=None, out_smooth=None, backend=None"
FP8 = "k_rope=None, q_descale=None, k_descale=None, v_descale=None, round_to_fp8=False"
CODINGS = "k_scale=None, v_scale=None, k_zero=None, v_zero=None"
SOFTMAX = (
    "scale=None, window=None, softcap=None, alibi_slopes=None, sinks=None, kv_starts=None, q_offset=None, "
    "dropout_rate=0.0, dropout_key=None, deterministic=False, return_lse=False, " + OUTPUT
)
LINEAR = "q_lens=None, cu_seqlens=None"
SIGNATURES = {
    "attention": f"(q, k, v, *, causal=False, q_lens=None, kv_lens=None, bias=None, mask=None, {FP8}, {SOFTMAX})",
    "varlen_attention": f"(q, k, v, cu_seqlens_q, cu_seqlens_k, *, causal=False, kv_lens=None, {FP8}, {SOFTMAX})",
    "paged_attention": (
        "(q, cache, page_table, kv_lens, *, causal=True, q_lens=None, cu_seqlens_q=None, tree_mask=None, "
        f"split_size=None, shared_prefix_len=None, {SOFTMAX})"
    ),
    "append_kv": "(cache, k, v, page_table, kv_lens, *, q_lens=None, cu_seqlens=None, backend=None)",
    "merge_states": f"(outs, lses, *, {OUTPUT})",
    "linear_attention": f"(q, k, v, decay, *, {LINEAR}, initial_state=None, scale=None, backend=None)",
    "segmented_linear_attention": (
        f"(q, k, v, decay, pool, slots, *, {LINEAR}, has_state=None, scale=None, backend=None)"
    ),
    "PagedKVCache": f"(k, v, *, layout='NHD', {CODINGS})",
    "calibrate_kv": "(k, v, dtype, *, per='head', zero_points=False, margin=1.0)",
    "rotary_tables": "(length, rotary_dim, *, base=None, frequencies=None, magnitude=1.0, yarn=None)",
    "apply_rotary": f"(x, cos, sin, *, positions=None, q_offset=None, {LINEAR}, interleaved=False, backend=None)",
    "rotary_append_kv": (
        f"(cache, q, k, v, cos, sin, page_table, kv_lens, *, {LINEAR}, positions=None, tree_mask=None, "
        "interleaved=False, backend=None)"
    ),
    "commit_kv": "(cache, page_table, kv_lens, tree_sizes, accepted, *, backend=None)",
    "verify_linear_attention": (
        f"(q, k, v, decay, pool, slots, *, {LINEAR}, has_state=None, tree_mask=None, snapshots=None, "
        "snapshot_rows=None, scale=None, backend=None)"
    ),
    "commit_linear_attention": f"(k, v, decay, pool, slots, accepted, *, {LINEAR}, has_state=None, backend=None)",
    "commit_snapshots": "(snapshots, pool, slots, accepted, *, snapshot_rows=None, backend=None)",
    "LatentCache": "(kv, *, rope_dim=64, scale=None)",
    "mla_append": (
        f"(cache, q_rope, latent, k_rope, cos, sin, page_table, kv_lens, *, {LINEAR}, positions=None, q_descale=None, "
        "q_latent=None, backend=None)"
    ),
    "mla_attention": (
        "(q_latent, q_rope, cache, page_table, kv_lens, *, scale, causal=True, q_lens=None, cu_seqlens_q=None, "
        "split_size=None, q_descale=None, deterministic=False, return_lse=False, out_dtype=None, out_scale=None, "
        "backend=None)"
    ),
    "append_attention": (
        "(qkv, cache, page_table, kv_lens, *, cos=None, sin=None, positions=None, interleaved=False, causal=True, "
        f"{LINEAR}, tree_mask=None, split_size=None, shared_prefix_len=None, scale=None, window=None, softcap=None, "
        f"alibi_slopes=None, sinks=None, kv_starts=None, deterministic=False, return_lse=False, {OUTPUT})"
    ),
    "checking": "()",
    "dot_product_attention": (
        "(query, key, value, bias=None, mask=None, *, scale=None, is_causal=False, query_seq_lengths=None, "
        "key_value_seq_lengths=None, local_window_size=None, implementation=None, return_residual=False)"
    ),
    "flax_attention": (
        "(query, key, value, bias=None, mask=None, broadcast_dropout=True, dropout_rng=None, dropout_rate=0.0, "
        "deterministic=False, dtype=None, precision=None, module=None, *, is_causal=False, "
        "force_fp32_for_softmax=False, qk_attn_weights_einsum=None, attn_weights_value_einsum=None, backend=None)"
    ),
    "ring_attention": (
        f"(q, k, v, *, axis_name, causal=False, {LINEAR}, scale=None, window=None, softcap=None, alibi_slopes=None, "
        "sinks=None, dropout_rate=0.0, dropout_key=None, deterministic=False, return_lse=False, out_dtype=None, "
        "backend=None)"
    ),
    "ring_linear_attention": f"(q, k, v, decay, *, axis_name, {LINEAR}, initial_state=None, scale=None, backend=None)",
    "spread_paged_attention": (
        "(q, cache, page_table, kv_lens, *, axis_name, causal=True, q_lens=None, split_size=None, scale=None, "
        f"window=None, softcap=None, sinks=None, kv_starts=None, deterministic=False, return_lse=False, {OUTPUT})"
    ),
    "local_page_table": "(cache, page_table, *, axis_name)",
}
JAX_ONLY = list(SIGNATURES)[list(SIGNATURES).index("checking") :]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def test_the_public_signatures():
    assert set(jattn.__all__) == {*SIGNATURES, "FallbackWarning"}
    assert {name: signature(getattr(jattn, name)) for name in SIGNATURES} == SIGNATURES
    sizes = "num_pages, page_size, num_kv_heads, head_dim"
    assert signature(jattn.PagedKVCache.empty) == f"({sizes}, dtype, *, v_head_dim=None, layout='NHD', {CODINGS})"
    assert (
        signature(jattn.LatentCache.empty)
        == "(num_pages, page_size, dtype, *, latent_dim=512, rope_dim=64, scale=None)"
    )


def test_importing_needs_no_torch_touches_no_device_and_changes_no_setting():
    program = """
import os, sys, jax
settings, environment = dict(jax.config.values), dict(os.environ)
import jattn
assert "torch" not in sys.modules
assert not jax._src.xla_bridge.backends_are_initialized()
assert settings.items() <= jax.config.values.items() and environment == os.environ
sys.modules["torch"] = None  # as if it were not installed
try:
    import torch_bridge
except ImportError as error:
    sys.exit("pip install 'jattn[torch]'" not in str(error))
sys.exit("torch_bridge did not need torch")
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=False).returncode == 0


def test_private_names_stand_in_one_module_of_each_package():
    sources = [path for name in ("jattn", "pallas_kernels", "torch_bridge") for path in ROOT.glob(f"{name}/**/*.py")]
    private = [path.name for path in sources if re.search(r"\b(jax|torch)\._[a-zA-Z]", path.read_text())]
    assert private == ["jax_private.py", "_private.py"]


def test_private_jax_names_have_not_moved():
    assert not jax_private.interpreting()
    with plgpu.force_gpu_interpret_mode():
        assert jax_private.interpreting()
    with jax_private.unchecked_varying_axes():
        assert not jax.config.values["check_vma"] and not jax_private.checks_varying_axes()
    assert jax_private.explicit_axes_of_vmap() == frozenset()
    devices, tile = jax.devices("cpu")[:4], np.array([1, 0, 0, 1])
    assert jax_private.spread_over(devices).num_devices == 4
    sharding = jax_private.tiled_like(jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P()), [1, 2], tile)
    np.testing.assert_equal(
        jax_private.tiles_of(jax.ShapeDtypeStruct((3, 2), int, sharding=sharding)), [(1, 0), (2, tile)]
    )


def test_the_demo_reports_a_wrong_result(capsys, monkeypatch):
    def doubled(*sizes, cases=demo._cases):
        yield (case := next(cases(*sizes)))._replace(expected=2 * case.expected)

    monkeypatch.setattr(demo, "_cases", doubled)
    monkeypatch.setattr(demo, "_gradient_cases", lambda *sizes: ())
    assert demo.main() == 1
    printed = capsys.readouterr()
    assert "5.0e-01" in printed.out and "FAILED" in printed.err


@pytest.mark.slow
@pytest.mark.optimised
def test_the_demo(capsys):
    assert demo.main() == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in list(SIGNATURES)[: list(SIGNATURES).index("PagedKVCache")])
    assert printed.count("gradient") == 6


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("api", "training", "serving", "quantisation", "latent", "models"))],
)
def test_the_code_in_the_docs_runs(page):
    run_samples(page)


def test_the_code_on_meshes_runs(monkeypatch):
    monkeypatch.setattr(jax, "make_mesh", functools.partial(jax.make_mesh, devices=jax.devices("cpu")))
    with jax.default_device(jax.devices("cpu")[0]):
        run_samples("docs/sharding.md")


def run_samples(page):
    """Those that need torch run in test_torch_package.py."""
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert samples
    exec("\n".join(sample for sample in samples if "import torch" not in sample), {})


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == jattn.__version__
