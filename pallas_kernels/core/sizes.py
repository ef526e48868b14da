"""Sizes that are known only at launch, so that one compiled kernel serves many.

A `Size` takes the place of an int, in shapes and in the code that plans a launch. Arithmetic on it builds a polynomial.
A comparison answers for the example that is being traced, and leaves a *guard*: a condition that other sizes must meet
to share the program. So a program does at any size that passes its guards what it would do if compiled for that size.

Each decision that Python takes on a size doubles the programs, `min` and `max` too. `least`, `most` and `if_less` do
not.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from pallas_kernels.core import jax_private

type Terms = dict[tuple[int, ...], int]
"""The coefficient of each product of atoms. The empty product is the constant."""

FIRST_SIZE = 2**12
"""The entry that stands for the first of a scope's `parameters`, in the table of a kernel's operands."""

_numbers = itertools.count()


class NeedsConstants(Exception):
    """The code that would serve a call takes no `Size`."""


class Range(NamedTuple):
    low: float
    high: float

    def __mul__(self, other: Any) -> "Range":
        products = [a * b if a and b else 0 for a in self for b in other]
        return Range(min(products), max(products))


@dataclass
class _Atom:
    """A symbol, or a result that is no polynomial, such as a quotient."""

    text: str  # a Python expression of earlier atoms. A symbol has none
    needs: set[int]
    example: int
    natural: Range
    guarded: Range


class Scope:
    """The symbols of one trace, and the guards that it has left."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.atoms: list[_Atom] = []
        self.guards: dict[str, set[int]] = {}  # those on several atoms, which they name
        self.parameters: list[Size] = []  # that kernels read
        self._known: dict[str, int] = {}

    def symbol(self, example: int, least: int = 2) -> Any:
        """Sizes of 0 and 1 are special to so much code that they are better compiled in."""
        self.atoms.append(_Atom("", set(), example, Range(-math.inf, math.inf), Range(least, math.inf)))
        return Size(self, {(len(self.atoms) - 1,): 1})

    def atom(self, text: str, operands: Iterable[Any], example: int, bounds: Range) -> Any:
        if text not in self._known:
            self._known[text] = len(self.atoms)
            self.atoms.append(_Atom(text, _atoms_in(operands), example, bounds, bounds))
        return Size(self, {(self._known[text],): 1})

    @property
    def symbols(self) -> str:
        """Their names, as a list of Python parameters."""
        return "".join(f"n{i}, " for i, atom in enumerate(self.atoms) if not atom.text)

    def lines(self, sizes: Any = ()) -> tuple[str, ...]:
        """Returns statements that return None if a guard fails, and else assign all that the sizes' texts name."""
        narrowed = {i for i, atom in enumerate(self.atoms) if atom.guarded != atom.natural}
        needed = _atoms_in(jax.tree.leaves(sizes)).union(narrowed, *self.guards.values())
        for i in reversed(range(len(self.atoms))):
            needed |= self.atoms[i].needs if i in needed else set()
        lines = []
        for i in sorted(needed):
            atom = self.atoms[i]
            conditions = [f"n{i} >= {atom.guarded.low}"] * (atom.guarded.low > atom.natural.low)
            conditions += [f"n{i} <= {atom.guarded.high}"] * (atom.guarded.high < atom.natural.high)
            conditions += [guard for guard, atoms in self.guards.items() if max(atoms) == i]
            lines += [f"n{i} = {atom.text}"] * bool(atom.text)
            lines += [f"if not ({' and '.join(conditions)}): return None"] * bool(conditions)
        return tuple(lines)


def function_of(symbols: str, lines: Iterable[str], result: str = "True") -> Callable[..., Any]:
    """Takes a scope's symbols and lines, and returns a function of the first that gives the result or None."""
    names: dict[str, Any] = {}
    exec("\n    ".join([f"def function({symbols}):", *lines, f"return {result}"]), names)
    return names.pop("function")


class Size:
    """An integer that depends on a scope's symbols. It converts to no int, or JAX would take it for a constant."""

    __array_ufunc__ = None  # NumPy's integers then leave their operators to these

    def __init__(self, scope: Scope, terms: Terms) -> None:
        self.scope = scope
        self.terms = terms
        self.example: int = sum(n * math.prod(scope.atoms[i].example for i in atoms) for atoms, n in terms.items())

    def __repr__(self) -> str:
        return repr(self.example)

    def __format__(self, form: str) -> str:
        return format(self.example, form)

    def __hash__(self) -> int:
        return hash((self.scope.number, frozenset(self.terms.items())))

    def __bool__(self) -> bool:
        return self != 0

    def __add__(self, other: Any) -> Any:
        if (theirs := self._terms_of(other)) is None:
            return NotImplemented
        return self._with({atoms: self.terms.get(atoms, 0) + theirs.get(atoms, 0) for atoms in self.terms | theirs})

    def __mul__(self, other: Any) -> Any:
        if (theirs := self._terms_of(other)) is None:
            return NotImplemented
        terms: Terms = {}
        for (own, n), (their, m) in itertools.product(self.terms.items(), theirs.items()):
            atoms = tuple(sorted(own + their))
            terms[atoms] = terms.get(atoms, 0) + n * m
        return self._with(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return NotImplemented if self._terms_of(other) is None else self + -other

    def __rsub__(self, other: Any) -> Any:
        return (-self).__add__(other)

    def __floordiv__(self, other: Any) -> Any:
        return NotImplemented if self._terms_of(other) is None else self._quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return NotImplemented if self._terms_of(other) is None else self._quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        return NotImplemented if self._terms_of(other) is None else self._remainder(self, other)

    def __rmod__(self, other: Any) -> Any:
        return NotImplemented if self._terms_of(other) is None else self._remainder(other, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __ge__(self, other: Any) -> Any:
        return NotImplemented if self._terms_of(other) is None else _is_not_negative(self - other)

    def __gt__(self, other: Any) -> Any:
        return NotImplemented if self._terms_of(other) is None else _is_not_negative(self - other - 1)

    def __le__(self, other: Any) -> Any:
        return NotImplemented if self._terms_of(other) is None else _is_not_negative(other - self)

    def __lt__(self, other: Any) -> Any:
        return NotImplemented if self._terms_of(other) is None else _is_not_negative(other - self - 1)

    def __eq__(self, other: Any) -> Any:
        if self._terms_of(other) is None:
            return NotImplemented
        difference = self - other
        if example(difference) == 0:
            return _is_not_negative(difference) and _is_not_negative(-difference)
        low, high = bounds(difference)
        if low == 0 or high == 0:
            return _is_not_negative(difference if high == 0 else -difference)
        if low < 0 < high:
            self.scope.guards[text(difference)] = _atoms_in([difference])
        return False

    def dimension_as_value(self) -> jax.Array:
        """JAX takes whatever has this method for a dimension, and calls it where one meets an array."""
        return size_p.bind(size=_Opaque(self))

    __jax_array__ = dimension_as_value

    def max(self, other: Any) -> Any:
        return most(self, other)

    def min(self, other: Any) -> Any:
        return least(self, other)

    rmax = max
    rmin = min

    def _terms_of(self, other: Any) -> Terms | None:
        """Returns None for an array, and for a size of another trace, which JAX's caches may still hold."""
        if isinstance(other, Size):
            return other.terms if other.scope is self.scope else None
        is_integer = hasattr(other, "__index__") and not isinstance(other, jax.Array) and not getattr(other, "ndim", 0)
        return {(): operator.index(other)} if is_integer else None

    def _with(self, terms: Terms) -> Any:
        terms = {atoms: n for atoms, n in terms.items() if n}
        return Size(self.scope, terms) if any(terms) else terms.get((), 0)

    def _quotient(self, dividend: Any, divisor: Any) -> Any:
        if divisor < 0:
            return -dividend // -divisor
        if divisor == 0:
            raise ZeroDivisionError("a size is divided by zero")
        whole, rest = self._divided(dividend, divisor)
        low, high = bounds(rest)
        least_divisor, most_divisor = bounds(divisor)
        least_divisor = max(least_divisor, 1)
        low = _floor(low, most_divisor if low >= 0 else least_divisor)
        high = _floor(high, least_divisor if high >= 0 else most_divisor)
        if low == high:
            return whole + low
        quotient = f"({text(rest)}) // ({text(divisor)})"
        return whole + self.scope.atom(quotient, (rest, divisor), example(rest) // example(divisor), Range(low, high))

    def _remainder(self, dividend: Any, divisor: Any) -> Any:
        if divisor <= 0:
            return dividend - dividend // divisor * divisor
        _, rest = self._divided(dividend, divisor)
        if not isinstance(rest, Size) and (rest == 0 or not isinstance(divisor, Size)):
            return rest and rest % divisor
        remainder = f"({text(rest)}) % ({text(divisor)})"
        value = example(rest) % example(divisor)
        return self.scope.atom(remainder, (rest, divisor), value, Range(0, bounds(divisor).high - 1))

    def _divided(self, dividend: Any, divisor: Any) -> tuple[Any, Any]:
        """Returns a polynomial and a rest, for which dividend = polynomial * divisor + rest."""
        terms = self._terms_of(divisor) or {}
        leading = max(terms, key=lambda atoms: (len(atoms), atoms))
        whole: Terms = {}
        for atoms, n in (self._terms_of(dividend) or {}).items():
            if n % terms[leading] == 0 and all(atoms.count(i) >= leading.count(i) for i in leading):
                others = list(atoms)
                for i in leading:
                    others.remove(i)
                whole[tuple(others)] = n // terms[leading]
        rest = dividend - self._with(whole) * divisor
        is_simpler = len(terms) == 1 or not isinstance(rest, Size)
        return (self._with(whole), rest) if is_simpler else (0, dividend)


def example(size: Any) -> int:
    return size.example if isinstance(size, Size) else int(size)


def scope_of(*sizes: Any) -> Scope | None:
    return next((size.scope for size in sizes if isinstance(size, Size)), None)


def fixed(size: Any) -> int:
    """Returns the example's value, and restricts the program to it."""
    value = example(size)
    _is_not_negative(size - value)
    _is_not_negative(value - size)
    return value


def varies(*sizes: Any) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def are_same(size: Any, other: Any) -> bool:
    """Returns whether two sizes are equal for all values of the symbols, and so leaves no guard."""
    return not varies(size - other) and size == other


def bounds(size: Any) -> Range:
    """Returns a range that holds the size wherever the guards so far do."""
    if not isinstance(size, Size):
        return Range(size, size)
    ranges = [
        math.prod((size.scope.atoms[i].guarded for i in atoms), start=Range(n, n)) for atoms, n in size.terms.items()
    ]
    return Range(sum(x.low for x in ranges), sum(x.high for x in ranges))


def least(*sizes: Any) -> Any:
    """Returns `min(sizes)`, without a guard."""
    return _extreme(min, "<", sizes)


def most(*sizes: Any) -> Any:
    """Returns `max(sizes)`, without a guard."""
    return _extreme(max, ">", sizes)


def if_less(size: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """Returns `then if size < limit else otherwise`, without a guard."""
    low, high = bounds(size - limit)
    if high < 0 or low >= 0 or are_same(then, otherwise):
        return then if high < 0 else otherwise
    choice = f"({text(then)}) if {text(size)} < {text(limit)} else ({text(otherwise)})"
    value = example(then if example(size) < example(limit) else otherwise)
    ends = [*bounds(then), *bounds(otherwise)]
    return (size - limit).scope.atom(choice, (size, limit, then, otherwise), value, Range(min(ends), max(ends)))


def bit_length(size: Any) -> Any:
    """Returns that of a size that is not negative."""
    if not isinstance(size, Size):
        return size.bit_length()
    return size.scope.atom(f"({text(size)}).bit_length()", [size], size.example.bit_length(), Range(0, 63))


def reciprocal(divisor: Size) -> tuple[Size, Size]:
    """Returns the int32 multiplier and the shift with which a kernel divides by a size, for any int32 dividend.

    The method is that of Granlund and Montgomery (1994), for signed words.
    """
    length = bit_length(most(divisor - 1, 1))
    formula = f"(2**31 << {text(length)}) // ({text(divisor)}) + 1 - 2**32"
    multiplier = (2**31 << example(length)) // divisor.example + 1 - 2**32
    return divisor.scope.atom(formula, [length, divisor], multiplier, Range(-(2**31), 1)), length - 1


def capped(size: Any, limit: int) -> int:
    """Returns a constant from `min(size, limit)` up to the limit, for a choice that costs little if it is too large."""
    return int(min(bounds(size).high, limit))


def text(sizes: Any) -> str:
    """Returns a size, or a nest of tuples of them, as a Python expression."""
    if isinstance(sizes, tuple):
        return f"({''.join(f'{text(size)}, ' for size in sizes)})"
    if not isinstance(sizes, Size):
        return repr(sizes)
    products = ([str(n)] * (n != 1 or not atoms) + [f"n{i}" for i in atoms] for atoms, n in sorted(sizes.terms.items()))
    return " + ".join(map(" * ".join, products))


def _extreme(choose: Callable[..., Any], relation: str, sizes: tuple[Any, ...]) -> Any:
    found, *others = sizes
    for other in others:
        low, high = bounds(found - other)
        if low >= 0 or high <= 0:
            found = found if (low >= 0) == (choose is max) else other
            continue
        scope = (found if isinstance(found, Size) else other).scope
        extreme = f"({text(found)}) if {text(found)} {relation} {text(other)} else ({text(other)})"
        value = choose(example(found), example(other))
        found = scope.atom(extreme, (found, other), value, Range(*map(choose, bounds(found), bounds(other))))
    return found


def _is_not_negative(size: Any) -> bool:
    """A guard on a single atom narrows its range, which settles many later ones."""
    low, high = bounds(size)
    if low >= 0 or high < 0:
        return low >= 0
    holds = size.example >= 0
    size = size if holds else -size - 1
    (atoms, n), *others = ((atoms, n) for atoms, n in size.terms.items() if atoms)
    if others or len(atoms) > 1:
        size.scope.guards[f"{text(size)} >= 0"] = _atoms_in([size])
        return holds
    atom = size.scope.atoms[atoms[0]]
    edge = size.terms.get((), 0) // abs(n)
    atom.guarded = Range(-edge, atom.guarded.high) if n > 0 else Range(atom.guarded.low, edge)
    return holds


def _atoms_in(sizes: Iterable[Any]) -> set[int]:
    return {i for size in sizes if isinstance(size, Size) for atoms in size.terms for i in atoms}


def _floor(dividend: float, divisor: float) -> float:
    return dividend if math.isinf(dividend) else int(dividend // divisor)


@dataclass(frozen=True, eq=False)
class _Opaque:
    """Keeps JAX from comparing a primitive's size with another, which would leave a guard."""

    size: Size


size_p = Primitive("jattn_size")
"""A size as a scalar. Only a kernel can lower it, as one of its parameters."""

_SCALAR = jax.core.ShapedArray((), jnp.int32, weak_type=True)
size_p.def_abstract_eval(lambda size: _SCALAR)
jax_private.treat_as_int(Size, _SCALAR)
