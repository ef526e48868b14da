"""What each kind of parameter is in a torch schema, to a compiled program, and to the JAX op.

A role splits its parameter into slots, and joins it again from JAX arrays. torch.compile traces `split`, which must
keep to what that understands.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch import Tensor

import jattn
from jattn._backends import dispatch
from jattn._cache import CODINGS
from jattn._inputs import arguments
from pallas_kernels.core.views import View
from torch_bridge._schema.slots import REQUIRED, Declarations, Slots, Values, from_host, host_value, listed
from torch_bridge._tensors import operands
from torch_bridge._tensors.operands import FLOATS, QUANTISED


class Role:
    """By default one tensor, which may also be given as a number, a list or a NumPy array."""

    differentiable = False
    broadcasts = False  # whether an axis of size 1 stands for any size
    padding: int | None = 0  # what bucketing fills it with; None if that is never read

    def schema(self, name: str, default: Any) -> Declarations:
        return {name: ("Tensor", default)}

    def split(self, name: str, value: Any, slots: Slots) -> None:
        slots.tensors[name] = value if isinstance(value, Tensor) else from_host(name, value, slots)

    def join(self, name: str, values: Values) -> Any:
        return values.get(name)

    def of_slot(self, slot: str) -> "Role":
        return self

    def dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        """The type in which a slot enters the program."""
        return torch.float32 if tensor.dtype == torch.float64 else tensor.dtype

    def accepts(self, view: View) -> bool:
        return len(view.shape) > 1

    def check(self, name: str, tensor: Tensor) -> None:
        """Looks at the values of a slot that is on the host. The program sees only types."""


class Reshaped(Role):
    """Takes no views, since the program changes its axes. This and the next two go before another role."""

    def accepts(self, view: View) -> bool:
        return False


class Optional(Role):
    """A positional parameter that may be None."""

    def schema(self, name: str, default: Any) -> Declarations:
        return {name: ("Tensor", None)}

    def split(self, name: str, value: Any, slots: Slots) -> None:
        if value is not None:
            super().split(name, value, slots)


class Detached(Role):
    differentiable = False

    def split(self, name: str, value: Any, slots: Slots) -> None:
        """Detaches only where it must: a call is recognised again only if its slots are the caller's own tensors."""
        super().split(name, value.detach() if isinstance(value, Tensor) and value.requires_grad else value, slots)


class Activation(Role):
    """Rows of floats, which kernels read by TMA or in wide runs."""

    differentiable = True
    padding = None
    types: tuple[torch.dtype, ...] = FLOATS

    def split(self, name: str, value: Any, slots: Slots) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
        slots.tensors[name] = value

    def dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        operands.require_dtype(name, tensor, self.types)
        return tensor.dtype

    def accepts(self, view: View) -> bool:
        return view.has_whole_rows


class Heads(Activation):
    """q, k, v and the output, which follow autocast. Other head dims are padded, and only XLA could pad a view."""

    types = *FLOATS, torch.float8_e4m3fn

    def accepts(self, view: View) -> bool:
        return view.has_whole_rows and view.shape[-1] % 8 == 0


class OptionalHeads(Optional, Heads):
    pass


class Scored(Detached, Reshaped, Heads):
    """The indexer's q and k, which only decide a choice."""


class Fused(Reshaped, Heads):
    """The op takes its own views of it."""


class Compact(Reshaped, Activation):
    types = *FLOATS, *QUANTISED


class Unread(Activation):
    """Stands for an updated tensor's old value, of which a backward pass needs only the type."""

    types = Compact.types

    def accepts(self, view: View) -> bool:
        return True


class Pool(Activation):
    """It is never copied on a GPU, and never padded."""


class Channels(Activation):
    """The convolution's input, which is often some columns of a wider projection."""

    def accepts(self, view: View) -> bool:
        return view.has_runs(8)


class Windows(Pool):
    """The convolution's pool, which some engines hold with the channels before the tokens."""

    def accepts(self, view: View) -> bool:
        return True


class Cache(Pool):
    """A scale or zero point has a slot of its own if it is per token, since only then is it updated."""

    types: tuple[torch.dtype, ...] = Compact.types
    kind: type = jattn.PagedKVCache
    leaves = "k, v"
    static = "layout"

    def schema(self, name: str, default: Any) -> Declarations:
        codings = dict.fromkeys([*CODINGS, *(f"token_{coding}" for coding in CODINGS)], ("Tensor", None))
        return {"cache_k": ("Tensor", default), "cache_v": ("Tensor", default), "layout": ("str", "NHD")} | codings

    def split(self, name: str, value: Any, slots: Slots) -> None:
        if not isinstance(value, self.kind):
            raise TypeError(f"cache must be a {self.kind.__name__}({self.leaves}), got {type(value).__name__}")
        for slot, tensor in cache_slots(value).items():
            super().split(slot, tensor, slots)
        slots.statics[self.static] = getattr(value, self.static)

    def join(self, name: str, values: Values) -> Any:
        codings = {coding: values.get(coding, values.get(f"token_{coding}")) for coding in CODINGS}
        leaves = values["cache_k"], values["cache_v"], *codings.values()
        return jattn.PagedKVCache.tree_unflatten(values["layout"], leaves)

    def of_slot(self, slot: str) -> Role:
        return _SCALES if slot in CODINGS else _TOKEN_SCALES if slot.startswith("token_") else self


class Latents(Cache):
    types = Heads.types
    kind = jattn.LatentCache
    leaves = "kv"
    static = "rope_dim"

    def schema(self, name: str, default: Any) -> Declarations:
        return {"cache_kv": ("Tensor", default), "cache_scale": ("Tensor", None), "rope_dim": ("int", 64)}

    def join(self, name: str, values: Values) -> Any:
        return jattn.LatentCache(values["cache_kv"], rope_dim=values["rope_dim"], scale=values.get("cache_scale"))

    def of_slot(self, slot: str) -> Role:
        return _SCALES if slot == "cache_scale" else self


class TokenScales(Pool):
    def dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        if tensor.dtype != torch.float32:
            raise TypeError(f"{name.removeprefix('token_')} must be float32 if it is per token, got {tensor.dtype}")
        return tensor.dtype


def cache_slots(cache: Any) -> Values:
    if isinstance(cache, jattn.LatentCache):
        return {"cache_kv": cache.kv} if cache.scale is None else {"cache_kv": cache.kv, "cache_scale": cache.scale}
    slots = {"cache_k": cache.k, "cache_v": cache.v}
    for name in CODINGS:
        if (coding := getattr(cache, name)) is not None:
            slots[f"token_{name}" if coding.ndim == 3 else name] = coding
    return slots


@dataclass(frozen=True)
class Parts(Activation):
    """One stacked tensor, or a sequence. Entry i of a list of tensors has the slot "name[i]"."""

    rows: bool = True  # whether the last axis stays one, and is not flattened with the others

    def schema(self, name: str, default: Any) -> Declarations:
        return {name: ("Tensor[]", default), f"{name}_stacked": ("bool", False)}

    def split(self, name: str, value: Any, slots: Slots) -> None:
        slots.statics[f"{name}_stacked"] = stacked = not isinstance(value, (list, tuple))
        if not stacked and not value:
            raise ValueError(f"{name} must hold at least 1 part, got 0")
        for i, part in enumerate([value] if stacked else value):
            super().split(f"{name}[{i}]", part, slots)

    def join(self, name: str, values: Values) -> Any:
        parts = listed(name, values)
        return parts[0] if values[f"{name}_stacked"] else parts

    def accepts(self, view: View) -> bool:
        return self.rows and view.has_whole_rows


@dataclass(frozen=True)
class Indices(Role):
    padding: int = 0
    extra: int = 0  # entries beyond the size of its axis

    def dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
        return torch.int32 if is_integer or not tensor.numel() else tensor.dtype  # the op refuses the others


class Positions(Reshaped, Indices):
    pass


class Bounds(Positions):
    broadcasts = True


class Starts(Bounds):
    """Left out, they are 0."""

    def schema(self, name: str, default: Any) -> Declarations:
        return {name: ("Tensor", None)}

    def join(self, name: str, values: Values) -> Any:
        return values.get(name, 0)


class Flags(Role):
    def dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        return torch.int32 if tensor.dtype == torch.int32 else torch.bool


class Window(Indices):
    SIDES = "window_left", "window_right"

    def schema(self, name: str, default: Any) -> Declarations:
        return dict.fromkeys(self.SIDES, ("Tensor", None))

    def split(self, name: str, value: Any, slots: Slots) -> None:
        if not (len(value) == 2 if isinstance(value, (tuple, list)) else getattr(value, "shape", None) == (2,)):
            raise ValueError(f"window must be a pair (left, right), got {value!r}")
        for i, side in enumerate(self.SIDES):
            is_number = isinstance(value[i], (int, np.integer))
            if is_number and value[i] < -1:
                raise ValueError(f"window[{i}] must be >= 0, or -1 or None for no bound, got {value[i]}")
            if value[i] is not None and not (is_number and value[i] == -1):
                super().split(side, value[i], slots)

    def join(self, name: str, values: Values) -> Any:
        return tuple(map(values.get, self.SIDES))

    def check(self, name: str, tensor: Tensor) -> None:
        arguments.window_side(f"window[{self.SIDES.index(name)}]", host_value(tensor))


class Floats(Role):
    differentiable = True

    def dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        return tensor.dtype if tensor.dtype in (*FLOATS, torch.bool) or tensor.is_complex() else torch.float32


class OptionalFloats(Optional, Floats):
    pass


class ScoreWeights(Detached, Reshaped, Floats):
    pass


class Decay(Floats):
    _ADVICE = ", since the state is multiplied by exp(-decay)"

    def split(self, name: str, value: Any, slots: Slots) -> None:
        if isinstance(value, (int, float)) and not isinstance(value, bool):
            if not value >= 0:
                raise ValueError(f"decay must be >= 0{self._ADVICE}, got {value}")
            value = float(value)
        super().split(name, value, slots)

    def check(self, name: str, tensor: Tensor) -> None:
        if tensor.ndim < 2:  # a decay for each token has a rule of its own, which leaves out the padding
            arguments.require_not_negative(name, host_value(tensor), self._ADVICE)


class Scalar(Floats):
    """A number is compiled in, as in JAX, and a tensor stays data."""

    def schema(self, name: str, default: Any) -> Declarations:
        return {name: ("float", None if default is REQUIRED else default), f"{name}_tensor": ("Tensor", None)}

    def split(self, name: str, value: Any, slots: Slots) -> None:
        if isinstance(value, Tensor):
            slots.tensors[f"{name}_tensor"] = value
        elif isinstance(value, float | torch.SymFloat) or type(value) is int:
            slots.statics[name] = float(value)
        else:
            slots.statics[name] = float(arguments.floats(name, value, ())[0])

    def join(self, name: str, values: Values) -> Any:
        return values.get(f"{name}_tensor", values[name])


class Bias(Floats):
    broadcasts = True

    def split(self, name: str, value: Any, slots: Slots) -> None:
        """An expanded axis becomes one that broadcasts, so that nothing ever builds it."""
        if isinstance(value, Tensor) and not value.requires_grad and 0 in value.stride():
            value = value[tuple(slice(None if stride else 1) for stride in value.stride())]
        super().split(name, value, slots)

    def accepts(self, view: View) -> bool:
        return True


class Mask(Bias):
    differentiable = False

    def dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        if tensor.is_floating_point():
            return tensor.dtype if tensor.dtype in FLOATS else torch.float32  # the op refuses it
        return tensor.dtype if tensor.dtype in (torch.int8, torch.uint8, torch.int32) else torch.bool

    def check(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype != torch.bool:
            arguments.mask(host_value(tensor), tuple(tensor.shape))


class TreeMask(Role):
    def dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        return Mask().dtype(name, tensor)

    def check(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype != torch.bool:
            arguments.zeros_and_ones(name, host_value(tensor))


class Key(Role):
    """Words of 32 bits. torch draws signed ones, and they count by their bits."""

    def dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        if tensor.dtype not in (torch.int32, torch.uint32) or tensor.ndim != 1:
            raise TypeError(f"{name} must be a vector of int32 or uint32, got {tensor.dtype}{list(tensor.shape)}")
        return tensor.dtype

    def join(self, name: str, values: Values) -> Any:
        return lax.bitcast_convert_type(values[name], jnp.uint32) if name in values else None


class Switch(Role):
    def schema(self, name: str, default: Any) -> Declarations:
        return {name: ("bool", default)}

    def split(self, name: str, value: Any, slots: Slots) -> None:
        slots.statics[name] = value if isinstance(value, bool) else arguments.switch(name, value)


class Size(Role):
    def schema(self, name: str, default: Any) -> Declarations:
        return {name: ("int", default)}

    def split(self, name: str, value: Any, slots: Slots) -> None:
        slots.statics[name] = value if type(value) is int else arguments.size(name, value)


class OutputType(Role):
    def schema(self, name: str, default: Any) -> Declarations:
        return {name: ("ScalarType", default)}

    def split(self, name: str, value: Any, slots: Slots) -> None:
        if not isinstance(value, torch.dtype) or value not in (*FLOATS, *QUANTISED[:2]):
            raise TypeError(f"{name} must be torch.bfloat16, float16, float32, int8 or float8_e4m3fn, got {value!r}")
        slots.statics[name] = value

    def join(self, name: str, values: Values) -> Any:
        return None if values[name] is None else operands.jax_dtype(name, values[name])


class Name(Role):
    def schema(self, name: str, default: Any) -> Declarations:
        return {name: ("str", default)}

    def split(self, name: str, value: Any, slots: Slots) -> None:
        if not isinstance(value, str):
            raise TypeError(f"{name} must be None or a string, got {value!r}")
        slots.statics[name] = value


class Backend(Role):
    def schema(self, name: str, default: Any) -> Declarations:
        return {name: ("str", default)}

    def split(self, name: str, value: Any, slots: Slots) -> None:
        if not isinstance(value, str):
            dispatch.require_known(value)
        slots.statics[name] = value


_SCALES = Floats()
_TOKEN_SCALES = TokenScales()
