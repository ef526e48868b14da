"""The block sizes of a sweep, by rules over shapes."""

from dataclasses import dataclass, replace

from pallas_kernels.core.sizes import least, most, varies
from pallas_kernels.core.target import Target
from pallas_kernels.device.fragments import PANEL, ROWS
from pallas_kernels.hopper.prefill.transposed_values import KEYS, TransposedKeys
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.tiled.memory.kv_stream import quantised_stage_bytes
from pallas_kernels.tiled.memory.tiles import most_room, room_for_tiles, tile_bytes
from pallas_kernels.tiled.query_tiles import QueryTiling, pack_of

_WAVES = 2
_FEWEST_KEYS = 256  # in a part at wide heads


@dataclass(frozen=True, kw_only=True)
class PrefillTiling(QueryTiling):
    """Each band has a warpgroup that computes, its consumer. At wide heads two share one band, by columns."""

    registers: tuple[int, int] | None  # per thread of a producer and of a consumer, if those must differ
    key_stages: int
    query_stages: int
    keys_first: bool = False  # whether K is fetched a tile ahead of V, which leaves it time to look up its pages
    sharers: int = 1  # consumers of a band
    producers: int = 1  # a second one dequantises V

    @classmethod
    def choose(cls, target: Target, problem: Attention, *, forward: bool) -> "PrefillTiling":
        dims = (problem.q.shape[-1], problem.value_dim)
        pack = pack_of(problem)
        scores = problem.scores
        if problem.is_wide:
            registers = _registers(problem, forward)
            wide = cls(bands=1, keys=ROWS, pack=pack, registers=registers, key_stages=1, query_stages=1, sharers=2)
            return replace(wide, keys_first=True, parts=wide._parts_with_decodes(target, problem))
        if isinstance(problem.keys, TransposedKeys):
            in_fp8 = cls(bands=3, keys=KEYS, pack=pack, registers=(32, 160), key_stages=3, query_stages=2)
            return in_fp8.spread(target, problem)
        if forward and _suits_four_consumers(target, problem, pack):
            return cls(bands=4, keys=ROWS, pack=pack, registers=(32, 112), key_stages=4, query_stages=2)

        # A wide result, or more work for each pair, leaves too few registers for 128 keys.
        light = scores.bias is None if forward else scores.plain_factor and scores.dropout is None
        sizes = [2 * ROWS, ROWS] if light and dims[forward] <= 128 else [ROWS]
        # Short jobs are bound by memory, and need the queries of several in flight.
        stages = [(4, 4), (2, 3), (2, 2), (2, 1)] if forward else [(2, 2), (2, 1)]
        choices = [(keys, *counts) for keys in sizes for counts in stages]
        keys, key_stages, query_stages = next((x for x in choices if _fits(problem, forward, *x)), (ROWS, 1, 1))
        registers = _registers(problem, forward)
        tiling = cls(
            bands=2, keys=keys, pack=pack, registers=registers, key_stages=key_stages, query_stages=query_stages
        )
        if not forward:
            return tiling
        if _suits_two_producers(problem):
            tiling = replace(tiling, producers=2, registers=(40, 216))
        tiling = replace(tiling, keys_first=isinstance(problem.keys, PagedKeys)).spread(target, problem)
        return replace(tiling, bands=1, registers=None) if tiling._suits_one_consumer(target, problem) else tiling

    @property
    def consumers(self) -> int:
        return self.bands * self.sharers

    @property
    def consumers_differ(self) -> bool:
        """Whether a consumer often sees none of a tile of keys. Finding that out takes time."""
        return self.bands > 2 or (self.bands > 1 and self.parts > 1)

    def _suits_one_consumer(self, target: Target, problem: Attention) -> bool:
        """Returns whether a short call leaves half of the chip idle, so that each band can have a block of its own.

        Such a call takes less time than the host's, so sizes that are given at launch get no further program for it.
        """
        tasks = self.schedule(problem, 0).tasks
        if varies(tasks, self.parts) or not _is_plain(problem):
            return False
        return self.parts == 1 and self.bands * tasks <= target.multiprocessors

    def _parts_with_decodes(self, target: Target, problem: Attention) -> int:
        """Wide heads have no other kernel, so here decodes too have jobs. Those are uneven, so there are more."""
        if problem.split_size or problem.return_remainder or problem.return_max_logit:
            return 1
        wanted = _WAVES * target.multiprocessors // self.schedule(problem, 0).tasks
        return most(1, least(wanted, problem.keys.capacity // _FEWEST_KEYS))


def _is_plain(problem: Attention) -> bool:
    """Returns whether a call has 16-bit operands, scaled products for logits, ranges for masks and no `split_size`."""
    scores = problem.scores
    if problem.q.dtype.itemsize != 2 or problem.keys.is_quantised or problem.split_size is not None:
        return False
    has_masks = problem.visibility.tree is not None or problem.visibility.masks
    return bool(scores.plain_factor) and scores.dropout is None and not has_masks


def _suits_four_consumers(target: Target, problem: Attention, pack: int) -> bool:
    """At head dim 64 the softmax is the limit, and more warps hide its waits. They have no registers for options."""
    queries = problem.queries
    if max(problem.keys.dims) > PANEL or not _is_plain(problem):
        return False
    mean_height = queries.rows // queries.count * pack
    return least(mean_height, queries.rows * problem.heads // target.multiprocessors) >= 8 * ROWS


def _suits_two_producers(problem: Attention) -> bool:
    """One producer dequantises more slowly than the consumers compute. But two have no registers for scales."""
    keys = problem.keys
    return isinstance(keys, PagedKeys) and keys.is_quantised and keys.k_coding.is_plain and keys.v_coding.is_plain


def _registers(problem: Attention, forward: bool) -> tuple[int, int]:
    """Returns the registers per thread of one producer and of two consumers, which have 504 between them."""
    if problem.keys.is_quantised:  # the one that fetches also dequantises
        return 72, 216
    is_wide_gradient = not forward and max(problem.keys.dims) > 2 * PANEL and not isinstance(problem.keys, PagedKeys)
    return (24, 240) if is_wide_gradient or problem.keys.k_rope is not None else (40, 232)


def _fits(problem: Attention, forward: bool, keys: int, key_stages: int, query_stages: int) -> bool:
    """Returns whether the tiles for two consumers fit in shared memory."""
    dims = (problem.q.shape[-1], problem.value_dim)
    itemsize = problem.q.dtype.itemsize
    total = key_stages * (tile_bytes(keys, dims[0], itemsize) + tile_bytes(keys, dims[1]))
    if itemsize == 1:  # the output has tiles of its own
        total += query_stages * tile_bytes(2 * ROWS, dims[0], 1) + tile_bytes(2 * ROWS, dims[1])
    else:
        total += query_stages * tile_bytes(2 * ROWS, max(dims)) * (1 if forward else 2)
    if problem.keys.is_quantised:
        return total + quantised_stage_bytes(problem.keys, keys) <= room_for_tiles()
    return total <= most_room()
