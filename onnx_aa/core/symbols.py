"""Sizes that a trace leaves symbolic, as `torch.export` and `jax.export` do.

A symbol adds, multiplies and divides like an int. But to compare or hash it either fails or ties
the trace to its example, and in JAX `==` is false wherever it is not always true. These functions
take ints and symbols alike, and tie nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from onnx_aa.core.backend import Symbols
from onnx_aa.core.errors import SymbolicSizeError
from onnx_aa.core.libraries import symbols_of
from onnx_aa.core.value_types import HostArray

_ENDLESS = 2**62
"""Exporters write "no bound" as a number near the limits of int64."""
_TRIED = 2**22
"""A closed form is compared with float arithmetic on all sizes below this."""
_LEAST_AGREEING, _MOST_BELOW = 2**14, 2**12


def is_symbol(size: object) -> bool:
    return type(size) is not int and symbols_of(size) is not None


def has_symbols(sizes: Iterable[object]) -> bool:
    for size in sizes:  # noqa: SIM110 - `any` takes three times as long.
        if type(size) is not int and symbols_of(size) is not None:
            return True
    return False


def has_negative(sizes: Iterable[int]) -> bool:
    """Whether one that is no symbol is negative. The library checks the others."""
    for size in sizes:  # noqa: SIM110
        if type(size) is int and size < 0:
            return True
    return False


def is_zero(size: float) -> bool:
    """Whether it is the number 0, as opposed to a symbol that may be."""
    return (type(size) is int or not is_symbol(size)) and size == 0


def simplified(size: Any) -> Any:
    """An int in place of a symbol that can have only one value."""
    if type(size) is int:
        return size
    if symbols := symbols_of(size):
        return symbols.simplify(size)
    return size.item() if hasattr(size, "item") else size  # `torch.jit.trace` makes it a tensor.


def is_at_least(size: int, bound: float) -> bool:
    """Whether that is so at every size. A threshold for speed alone is tested with this."""
    if type(size) is type(bound) is int or not (is_symbol(size) or is_symbol(bound)):
        return size >= bound
    if (type(size) is int and size >= _ENDLESS) or (type(bound) is int and bound <= -_ENDLESS):
        return True
    difference = simplified(size - bound)
    return _of(difference).is_natural(difference) if is_symbol(difference) else difference >= 0


def larger(a: int, b: int) -> int:
    if type(a) is type(b) is int:
        return a if a > b else b
    if is_at_least(a, b):
        return a
    return b if is_at_least(b, a) else _of(a, b).maximum(a, b)


def smaller(a: int, b: int) -> int:
    if type(a) is type(b) is int:
        return a if a < b else b
    if is_at_least(a, b):
        return b
    return a if is_at_least(b, a) else _of(a, b).minimum(a, b)


def expect_at_least(size: int, bound: int, problem: str) -> None:
    """Have traced code refuse the sizes at which that is not so."""
    if not is_at_least(size, bound):
        if is_at_least(bound - 1, size):
            raise SymbolicSizeError(problem)
        _of(size, bound).expect_natural(size - bound, problem)


def as_numbers(sizes: Sequence[int], purpose: str) -> tuple[int, ...]:
    """The sizes, for work that no symbol can do. `purpose` ends "it needs a number ..."."""
    numbers = tuple(map(simplified, sizes))
    if has_symbols(numbers):
        raise cannot_stay_symbolic(list(numbers), purpose)
    return numbers


def cannot_stay_symbolic(sizes: object, purpose: str) -> SymbolicSizeError:
    return SymbolicSizeError(
        f"the size {sizes} is symbolic in this trace, but it needs a number {purpose}. Trace "
        "with a fixed size on the axes that decide it."
    )


def through_floats(size: int, compute: Callable[[HostArray], HostArray]) -> int:
    """The integer that float arithmetic makes of a symbol, as `(a * size + b) // c * d + e`.

    `compute` does that arithmetic on an array of sizes, so its rounding is the very same. Traced
    code refuses sizes past those at which the two agree.
    """
    sizes = np.arange(_TRIED)
    with np.errstate(all="ignore"):
        found = compute(sizes).astype(np.int64)
    d = int(np.gcd.reduce(np.diff(found[:_LEAST_AGREEING]))) or 1
    d = 1 if ((found - found[0]) % d).any() else d
    found, e = found // d, int(found[0]) % d
    # Rounding toward zero bends the line where it is negative, which is of no use as a size.
    first = max(int(np.argmax(found > 0)) - 1, 0) if found[0] < 0 else 0
    for last in (_TRIED, _LEAST_AGREEING):
        rise = int(found[last - 1]) - int(found[last // 2 - 1])
        slope = Fraction(rise, last // 2).limit_denominator(_MOST_BELOW)
        for most in (2**3, 2**5, 2**7, 2**9, 2**10, _MOST_BELOW):
            a, c = slope.limit_denominator(most).as_integer_ratio()
            b = int((found * c - a * sizes)[first:_LEAST_AGREEING].max(initial=-(2**62)))
            differs = np.flatnonzero(((a * sizes + b) // c != found)[first:]) + first
            if (stop := int(differs[0]) if len(differs) else _TRIED) >= _LEAST_AGREEING > first:
                problem = f"float arithmetic on a size was traced for {first} to {stop - 1} only."
                expect_at_least(size, first, problem)
                expect_at_least(stop - 1, size, problem)
                return ((a * size + b) // c if c > 1 else a * size + b) * d + e
    raise cannot_stay_symbolic(size, "for float arithmetic that no ratio of integers matches")


def _of(*sizes: object) -> Symbols:
    return next(filter(None, map(symbols_of, sizes)))
