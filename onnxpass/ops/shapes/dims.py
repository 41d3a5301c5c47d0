"""Sizes as polynomials over symbols. Two sizes compare equal only if they are equal on every run."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeAlias

# Past these, a polynomial costs more than it tells, and becomes one new symbol.
_MAX_TERMS = 8
_MAX_DEGREE = 8


class Symbol(NamedTuple):
    """An integer known only at run time. Unless it is `signed`, it is zero or more."""

    serial: int
    name: str | None
    signed: bool


Monomial = tuple[Symbol, ...]
Dim: TypeAlias = "int | Polynomial"
Dims: TypeAlias = tuple[Dim, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Polynomial:
    """A sum of products of symbols, in one canonical order. Never a plain number."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _collect((*self.terms, *_terms(other)))

    def __mul__(self, other: Dim) -> Dim:
        pairs = itertools.product(self.terms, _terms(other))
        return _collect((tuple(sorted(m + n)), a * b) for (m, a), (n, b) in pairs)

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return (((), dim),) if isinstance(dim, int) else dim.terms


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    """Add up like terms, and return the sum in canonical form: a number if no symbol is left."""
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = sorted(term for term in sums.items() if term[1])
    return Polynomial(tuple(kept)) if kept and kept[-1][0] else sums.get((), 0)


def symbols_in(dim: Dim) -> list[Symbol]:
    return [symbol for monomial, _ in _terms(dim) for symbol in monomial]


def at_least(dim: Dim, bound: int) -> bool:
    """Whether `dim >= bound` is certain."""
    if isinstance(dim, int):
        return dim >= bound
    grows = all(factor > 0 and not any(s.signed for s in m) for m, factor in dim.terms if m)
    return grows and dict(dim.terms).get((), 0) >= bound


def as_ints(dims: Iterable[Dim] | None) -> tuple[int, ...] | None:
    """Return the sizes as numbers, or None unless they all are."""
    if dims is None:
        return None
    numbers = []
    for dim in dims:
        if not isinstance(dim, int):
            return None
        numbers.append(dim)
    return tuple(numbers)


def exact_quotient(dividend: Dim, divisor: Dim) -> "Dim | None":
    """Return `dividend / divisor` if the divisor is one product that divides every term, else None."""
    if divisor == 0 or len(_terms(divisor)) != 1:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    ((symbols, number),) = _terms(divisor)
    needed = Counter(symbols)
    terms = []
    for monomial, factor in _terms(dividend):
        held = Counter(monomial)
        if factor % number or not needed <= held:
            return None
        terms.append((tuple(sorted((held - needed).elements())), factor // number))
    return _collect(terms)


def dim_text(dim: Polynomial) -> str | None:
    """Format a size such as `past + 2*seq`. Return None if a symbol has no name that fits in a formula."""
    names = [symbol.name for symbol in symbols_in(dim)]
    if len(names) == 1 and len(dim.terms) == 1 and dim.terms[0][1] == 1:
        return names[0]
    if not all(name and name.isidentifier() for name in names):
        return None
    products = [_term_text(monomial, factor) for monomial, factor in dim.terms]
    return " + ".join(sorted(products, key=lambda text: (not text[0].isalpha(), text))).replace("+ -", "- ")


def _term_text(monomial: Monomial, factor: int) -> str:
    names = sorted(str(symbol.name) for symbol in monomial)
    return "*".join(names if factor == 1 and names else [str(factor), *names])


class Symbols:
    """Creates the symbols of one analysis. With `as_intended`, facts need not hold for empty tensors."""

    def __init__(self, *, as_intended: bool = False) -> None:
        self.count = 0
        self.as_intended = as_intended
        self._derived: dict[Hashable, Dim] = {}
        # For a size, those that leave it unchanged when it is broadcast with them.
        self._absorbs: dict[Dim, frozenset[Dim]] = {}
        self._clamps: dict[Dim, Dim] = {}

    def fresh(self, name: str | None = None, *, signed: bool = False) -> Dim:
        """Return a new symbol, equal to no other."""
        self.count += 1
        return Polynomial((((Symbol(self.count, name, signed),), 1),))

    def derived(self, *recipe: Hashable, signed: bool = False) -> Dim:
        """Return a symbol for a computation that no polynomial expresses. Equal recipes get the same one."""
        if recipe not in self._derived:
            self._derived[recipe] = self.fresh(signed=signed)
        return self._derived[recipe]

    def bounded(self, dim: Dim) -> Dim:
        """Return `dim`, or a symbol for it if it has grown too long or could overflow."""
        terms = _terms(dim)
        if len(terms) <= _MAX_TERMS and all(len(m) <= _MAX_DEGREE and abs(f) < 2**62 for m, f in terms):
            return dim
        return self.derived("long", dim, signed=not at_least(dim, 0))

    def as_size(self, dim: Dim) -> Dim:
        """Return `dim`, or a non-negative symbol for it, since no size is negative in a run that succeeds."""
        return dim if at_least(dim, 0) else self.derived("size", dim)

    def product(self, dims: Iterable[Dim]) -> Dim:
        total: Dim = 1
        for dim in dims:
            total = self.bounded(total * dim)
        return total

    def clamped(self, dim: Dim, limit: int) -> Dim:
        """Return `min(dim, limit)` for a positive limit, as when a table of positions is cut to the input."""
        result = self.derived("min", dim, limit)
        self._clamps[result] = dim
        return result

    def broadcast_from(self, dim: Dim) -> frozenset[Dim]:
        """Return the sizes whose broadcasting gave this one. It is empty for any other size."""
        return self._absorbs.get(dim, frozenset())

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        """Return the size that broadcasting two axes of these sizes gives."""
        if a == b or b == 1:
            return a
        if a == 1 or isinstance(b, int):
            return b
        if isinstance(a, int):
            return a
        left, right = (self._absorbs.get(dim) or frozenset([dim]) for dim in (a, b))
        if right <= left or self._clamps.get(b) in left:
            return a
        if left <= right or self._clamps.get(a) in right:
            return b
        members = left | right if len(left | right) <= _MAX_TERMS else frozenset([a, b])
        result = self.derived("broadcast", members)
        self._absorbs[result] = members
        return result
