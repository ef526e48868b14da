"""What the ops on tensors return, for type checkers. Their parameters are those of the JAX ops."""

from typing import Any, Literal, Protocol, overload

from torch import Tensor

from torch_bridge._cache import PagedKVCache
from torch_bridge._latent_cache import LatentCache


class WithOptionalLse[Plain, WithLse](Protocol):
    @overload
    def __call__(self, *arguments: Any, return_lse: Literal[False] = ..., **keywords: Any) -> Plain: ...
    @overload
    def __call__(self, *arguments: Any, return_lse: Literal[True], **keywords: Any) -> WithLse: ...
    @overload
    def __call__(self, *arguments: Any, return_lse: bool, **keywords: Any) -> Plain | WithLse: ...


class Attention(Protocol):
    @overload
    def __call__(
        self, *arguments: Any, return_lse: Literal[False] = ..., return_max_logit: Literal[False] = ..., **keywords: Any
    ) -> Tensor: ...
    @overload
    def __call__(
        self, *arguments: Any, return_lse: Literal[True], return_max_logit: Literal[False] = ..., **keywords: Any
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...


type AppendAttention = WithOptionalLse[tuple[Tensor, PagedKVCache], tuple[Tensor, Tensor, PagedKVCache]]


class Verify(Protocol):
    @overload
    def __call__(self, *arguments: Any, snapshots: None = ..., **keywords: Any) -> Tensor: ...
    @overload
    def __call__(self, *arguments: Any, snapshots: Tensor, **keywords: Any) -> tuple[Tensor, Tensor]: ...


class LatentAppend(Protocol):
    @overload
    def __call__(
        self, *arguments: Any, q_latent: None = ..., **keywords: Any
    ) -> tuple[Tensor, Tensor, LatentCache]: ...
    @overload
    def __call__(
        self, *arguments: Any, q_latent: Tensor, **keywords: Any
    ) -> tuple[Tensor, Tensor, Tensor, LatentCache]: ...
