"""The workloads by name."""

from dataclasses import replace
from typing import Any

from benchmarks.hybrid import Gated, ShortConv
from benchmarks.latent import Absorbed, LatentAppend, Unabsorbed
from benchmarks.masks import DOCUMENTS, Masked
from benchmarks.serving import Drafts, Fp8, Paged
from benchmarks.shapes import SHAPES
from benchmarks.sparse import Chosen, Indexer
from benchmarks.workloads import Linear, Merge, Softmax, Training
from jattn._backends.family import BackendName

type Workload = (
    Softmax
    | Merge
    | Linear
    | Training
    | Paged
    | Fp8
    | Drafts
    | Absorbed
    | LatentAppend
    | Unabsorbed
    | Gated
    | ShortConv
    | Masked
    | Chosen
    | Indexer
)

_UNEVEN = 8192, 4096, 2048, 1024, 512, 256, 128, 77, 33, 18

_FLASH = {
    "F1": Softmax((4096,) * 4, (4096,) * 4),
    "F2": Softmax((8192,) * 2, (8192,) * 2, heads=16, kv_heads=16, causal=False),
    "F3": Softmax((1024,) * 16, (1024,) * 16, kv_heads=32, dim=64),
    "F4": Softmax(_UNEVEN, _UNEVEN),
}

_P1 = Softmax((1,) * 64, (4096,) * 64, 64)
_P5 = Softmax((1024,) * 4, (8192,) * 4, 64)
_P7 = Softmax((1,) * 64, (8448,) * 64, 64)
_NARROW = {"fp8": "float8_e4m3fn", "int8": "int8", "int4": "int4"}

WORKLOADS: dict[str, Workload] = {
    **_FLASH,
    **{f"{name}/fp8": Fp8(_FLASH[name]) for name in ("F1", "F2")},
    **{f"{name}b": Training(forward) for name, forward in _FLASH.items()},
    **{f"{name}b/det": Training(replace(forward, deterministic=True)) for name, forward in _FLASH.items()},
    "F5b": Training(Softmax((4096,), (4096,), kv_heads=1)),
    "P1/16": Softmax((1,) * 64, (4096,) * 64, 16),
    "P1/64": _P1,
    **{f"P1/{name}": Paged(_P1, dtype=dtype) for name, dtype in _NARROW.items()},
    "P1/int4/token": Paged(_P1, dtype="int4", per_token=True),
    **{f"P1/split{size}": Paged(_P1, split_size=size) for size in (512, 2048)},
    "P2": Softmax((1,), (131072,), 64),
    "P3": Softmax((1,) * 256, (1024,) * 256, 16),
    "P3/uneven": Softmax((1,) * 129, (1024,) * 128 + (131072,), 16),
    "P5": _P5,
    **{f"P5/{name}": Paged(_P5, dtype=dtype) for name, dtype in _NARROW.items()},
    "P5/8": Softmax((1024,) * 4, (8192,) * 4, 8),
    "P6": Softmax((1024,) * 2 + (1,) * 62, (4096,) * 64, 64),
    "P6/prompts": Softmax((1024,) * 2, (4096,) * 2, 64),
    "P6/decodes": Softmax((1,) * 62, (4096,) * 62, 64),
    "P7": Paged(_P7, shared=8192),
    "P7/plain": Paged(_P7, shared=8192, declared=False),
    "M1": Absorbed((4096,) * 64, 128),
    "M1/fp8": Absorbed((4096,) * 64, 128, dtype=_NARROW["fp8"]),
    "M1/drafts": Absorbed((4096,) * 64, 128, tokens=2),
    "M1/uneven": Absorbed(tuple(range(100, 8100, 100)), 128),
    "M2": Absorbed((4096,) * 64, 16),
    "M2/fp8": Absorbed((4096,) * 64, 16, dtype=_NARROW["fp8"]),
    "M2/long": Absorbed((131072,), 16),
    "M3": LatentAppend((4096,) * 4, 128),
    "M3/16": LatentAppend((4096,) * 4, 16),
    "M4": Unabsorbed(_FLASH["F1"]),
    "G1": Merge((8, 4096, 32, 128)),
    "L1": Linear(8, 4096, 32),
    "L1b": Training(Linear(8, 4096, 32)),
    "L2": Linear(1, 32768, 16),
    "L3": Linear(256, 1, 32),
    "L3/packed": Linear(256, 1, 32, packed=True),
    "L4": Drafts(Linear(64, 4, 32), snapshots=True),
    "L4/replay": Drafts(Linear(64, 4, 32)),
    "L4/tree": Drafts(Linear(64, 63, 32), tree=True),
}

FP8: dict[str, Workload] = {f"{name}/fp8/weights": Fp8(_FLASH[name], fp8_weights=True) for name in ("F1", "F2")}

PROMPTS: dict[str, Gated | ShortConv] = {
    "D1": Gated("gated_delta", 8, 4096),
    "D1/packed": Gated("gated_delta", 8, 4096, packed=True),
    "D2": Gated("gated_delta", 1, 32768),
    "K1": Gated("kda", 8, 4096),
    "S1": Gated("mamba2", 8, 4096, key_heads=8, heads=64, dims=(128, 64)),
    "C1": ShortConv(8, 4096),
}

HYBRID: dict[str, Workload] = {
    **PROMPTS,
    **{f"{name[:2]}b{name[2:]}": Training(forward) for name, forward in PROMPTS.items()},
    "D3": Gated("gated_delta", 256, 1),
    "D3/transposed": Gated("gated_delta", 256, 1, transposed=True),
    "K3": Gated("kda", 256, 1, transposed=True),
    "S3": Gated("mamba2", 256, 1, key_heads=8, heads=64, dims=(128, 64), transposed=True),
    "C3": ShortConv(256, 1),
}

_PACKED = sum(DOCUMENTS, ())
_MASKED: dict[str, Masked | Softmax] = {
    "X1": Masked("documents"),
    "X1/varlen": Softmax(_PACKED, _PACKED),
    "X1/array": Masked("documents", as_array=True),
    "X2": Masked("prefix"),
    "X3": Masked("chunks"),
    "X4": Masked("blocks"),
}

MASKS: dict[str, Workload] = {
    **_MASKED,
    **{f"{name[:2]}b{name[2:]}": Training(forward) for name, forward in _MASKED.items()},
}


def on_backend(workload: Any, backend: BackendName) -> Any:
    if isinstance(workload, Training):
        return Training(on_backend(workload.forward, backend))
    return replace(workload, backend=backend)


_ON_MMA = {name: name for name in ("F1", "F1b", "F3", "F3b", "L1", "D1", "M1")} | {"P1": "P1/16"}
_TF32 = replace(_FLASH["F1"], dtype="float32", backend="mosaic_mma")

MMA: dict[str, Workload] = {
    **{f"{name}/mma": on_backend((WORKLOADS | HYBRID)[own], "mosaic_mma") for name, own in _ON_MMA.items()},
    "F1/tf32": _TF32,
    "F1b/tf32": Training(_TF32),
}

_T1 = Chosen(1024, 8192, 2048)
_H1 = Softmax((8192,), (8192,), heads=16, kv_heads=2, dim=512)

SPARSE: dict[str, Workload] = {
    "T1": _T1,
    "T1b": Training(_T1),
    "T1/fp8": replace(_T1, dtype=_NARROW["fp8"]),
    "T1/decode": replace(_T1, tokens=64),
    "T2": Indexer(4096, 8192),
    "T2/decode": Indexer(1, 131072),
    "M5b": Training(Chosen(1024, 2048, None)),
    "H1": _H1,
    "H1b": Training(_H1),
    "H2": replace(_H1, q_lens=(1,) * 32, kv_lens=(8192,) * 32, page_size=64),
}

MAIN = {
    "F1": "causal, 4 x 4096",
    "F2": "full, 2 x 8192, 16 heads on 16",
    "F3": "causal, 16 x 1024, 32 heads on 32, dim 64",
    "F4": "causal, packed, 18 to 8192 tokens",
    **{f"{name}b": f"{name}, forward and backward" for name in _FLASH},
    "P1/16": "decode, 64 x 4096 keys, page 16",
    "P1/64": "decode, 64 x 4096 keys, page 64",
    "P2": "decode, 1 x 131072 keys, page 64",
    "P3": "decode, 256 x 1024 keys, page 16",
    "P1/fp8": "P1/64 on an fp8 cache",
    "P5": "4 x 1024 queries on 8192 keys, page 64",
    "G1": "merge of 8 parts, 4096 tokens",
    "M1": "latent decode, 64 x 4096 keys, 128 heads",
    "M2": "latent decode, 64 x 4096 keys, 16 heads",
    "L1": "linear scan, 8 x 4096",
    "L1b": "L1, forward and backward",
    "L2": "linear scan, 1 x 32768, 16 heads",
    "L3": "linear step, 256 requests",
    "L4": "linear drafts, 64 chains of 4",
}

EVERY_WORKLOAD: dict[str, Workload] = WORKLOADS | SHAPES | FP8 | HYBRID | MASKS | MMA | SPARSE
GROUPS = {
    "main": list(MAIN),
    "variants": [name for name in WORKLOADS if name not in MAIN],
    "shapes": list(SHAPES),
    "fp8": list(FP8),
    "hybrid": list(HYBRID),
    "masks": list(MASKS),
    "mma": list(MMA),
    "sparse": list(SPARSE),
}
