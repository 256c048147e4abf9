"""Index arithmetic on integers and on source text. Terms that are known while generating are folded."""

from typing import NamedTuple

# An integer, or the source of an expression that computes one.
Index = int | str


class Location(NamedTuple):
    """An element of an array. It prints as the first two arguments of `get`, `put`, `load` and `store`."""

    pointer: str
    offset: Index

    def __str__(self) -> str:
        return f"{self.pointer}, {self.offset}"

    def advance(self, *offsets: Index) -> "Location":
        """Return the location that is the sum of `offsets` elements further on."""
        return Location(self.pointer, add_indices(self.offset, *offsets))


def add_indices(*terms: Index) -> Index:
    """Return the sum of `terms`."""
    constant = sum(term for term in terms if isinstance(term, int))
    expressions = [term for term in terms if isinstance(term, str)]
    if not expressions:
        return constant
    if constant:
        expressions.append(str(constant))
    return " + ".join(expressions)


def scale_index(index: Index, factor: Index) -> Index:
    """Return `index` × `factor`."""
    if isinstance(index, int) and isinstance(factor, int):
        return index * factor
    if 0 in (index, factor):
        return 0
    if factor == 1:
        return index
    return f"{_parenthesize(index)} * {_parenthesize(factor)}"


def divide_index(index: Index, divisor: int) -> Index:
    """Return `index` // `divisor`. A power of two becomes a shift: Numba can't know that no index is negative."""
    if isinstance(index, int):
        return index // divisor
    if divisor == 1:
        return index
    shift = divisor.bit_length() - 1
    if divisor == 2**shift:
        return f"({index} >> {shift})"
    return f"{_parenthesize(index)} // {divisor}"


def flatten_index(row: Index, row_length: Index, *offsets: Index) -> Index:
    """Return the flat index of the element at the sum of `offsets` in `row` of a row-major array."""
    return add_indices(scale_index(row, row_length), *offsets)


def _parenthesize(index: Index) -> Index:
    return f"({index})" if " " in str(index) else index
