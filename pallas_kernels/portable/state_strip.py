"""A block's strip of one head's state in registers: all key channels and some value channels, about 8,192 elements."""

from dataclasses import dataclass, replace
from typing import Any

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment

_ELEMENTS = 64 * 128


@dataclass(frozen=True)
class StateStrip:
    """The tile lies as the state is stored, so that threads move whole runs. It is the `StateAxes` of a rule."""

    tile: Fragment
    transposed: bool
    count: int  # of strips in a state

    @classmethod
    def of(cls, states: Ref, transposed: bool) -> "StateStrip":
        rows, columns = states.shape[-2:]
        if not transposed:
            widest = max(32, _ELEMENTS >> (rows - 1).bit_length())
            tile = Fragment.streaming(columns, run=4, max_columns=widest, rows=rows)
            return cls(tile, transposed, pl.cdiv(columns, tile.columns))
        tile = Fragment.streaming(columns, run=4, rows=min(rows, _ELEMENTS >> (columns - 1).bit_length()))
        whole_rows = replace(tile, columns=columns + -columns % tile.columns)
        return cls(whole_rows, transposed, pl.cdiv(rows, tile.rows))

    @property
    def keys(self) -> int:
        return self.tile.columns if self.transposed else self.tile.rows

    @property
    def values(self) -> int:
        return self.tile.rows if self.transposed else self.tile.columns

    @property
    def key_layout(self) -> Any:
        return self.tile.column_layout if self.transposed else self.tile.row_layout

    @property
    def value_layout(self) -> Any:
        return self.tile.row_layout if self.transposed else self.tile.column_layout

    def key_channels(self) -> Array:
        return self.tile.column_vector_numbers() if self.transposed else self.tile.row_numbers()

    def value_channels(self, first: Int) -> Array:
        return (self.tile.row_numbers() if self.transposed else self.tile.column_vector_numbers()) + first

    def along_keys(self, vector: Array) -> Array:
        return self.tile.per_column(vector) if self.transposed and vector.ndim else self.tile.per_row(vector)

    def along_values(self, vector: Array) -> Array:
        return self.tile.per_row(vector) if self.transposed else self.tile.per_column(vector)

    def sum_over_keys(self, state: Array) -> Array:
        return state.sum(axis=1 if self.transposed else 0)

    def load(self, states: Ref | None, index: tuple[Int, ...], first: Int) -> Array:
        """Returns states[*index] from the value channel `first` on. No `states` stands for zeros."""
        if states is None:
            return self.tile.full(0.0)
        rows, first_column = self._corner(first)
        return indexed.load_rows(states, (*index, rows), self.tile, first_column).astype(F32)

    def store(self, states: Ref, index: tuple[Int, ...], first: Int, state: Array) -> None:
        rows, first_column = self._corner(first)
        indexed.store_rows(states, (*index, rows), state, self.tile, first_column)

    def store_values(self, out: Ref, index: tuple[Int, ...], first: Int, vector: Array) -> None:
        indexed.scatter(out, (*index, self.value_channels(first)), vector, self.value_layout, runs=not self.transposed)

    def _corner(self, first: Int) -> tuple[Array, Int]:
        return (self.tile.row_numbers() + first, 0) if self.transposed else (self.tile.row_numbers(), first)
