"""Einstein summation, as a chain of matrix products."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from math import prod

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.matmul import steady_matmul, upcast

Labels = tuple[str, ...]
"""A name for each axis: a letter, or the negative index of an axis under an ellipsis."""

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"

LONG_SUM = 2**12
"""A sum of more terms than this is not left to a library's einsum, in which it may drift."""


@primitive
def einsum(ctx: Context, equation: str, *operands: Array) -> Array:
    """NumPy's `einsum` of arrays of one dtype, with the precision of `matmul`."""
    xp = ctx.xp
    terms, output = read_equation(equation, tuple(tuple(x.shape) for x in operands))
    pending = [
        _distinct(ctx, upcast(ctx, x), term) for x, term in zip(operands, terms, strict=True)
    ]
    y, labels = pending.pop(0)
    while pending:
        # An operand that shares an axis goes first, which avoids needless outer products.
        shared = [len(set(labels) & set(term) - set(output)) for _, term in pending]
        x, term = pending.pop(shared.index(max(shared)))
        needed = {*output, *(label for _, later in pending for label in later)}
        y, labels = _contract(
            ctx,
            *_sum_all_but(ctx, y, labels, {*needed, *term}),
            *_sum_all_but(ctx, x, term, {*needed, *labels}),
            needed,
        )
    y, labels = _sum_all_but(ctx, y, labels, output)
    sizes = dict(zip(labels, y.shape, strict=True))
    y = _grouped(ctx, y, labels, *([label] if label in sizes else [] for label in output))
    return xp.astype(y, operands[0].dtype, copy=False)


def read_equation(
    equation: str, shapes: tuple[tuple[int, ...], ...]
) -> tuple[tuple[Labels, ...], Labels]:
    """The labels of each operand and of the output, checked against the operands' shapes."""

    def refusal(reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"the equation {equation!r} does not suit operands of the shapes "
            f"{list(map(list, shapes))}: {reason}."
        )

    text = equation.replace(" ", "")
    if not re.fullmatch(rf"{_TERM}(,{_TERM})*(->{_TERM})?", text):
        raise refusal('write it in letters, as in "...ij,...jk->...ik"')
    left, arrow, right = text.partition("->")
    if left.count(",") + 1 != len(shapes):
        raise refusal("give one term for each operand")

    terms: list[Labels] = []
    sizes: dict[str, int] = {}
    for term, shape in zip(left.split(","), shapes, strict=True):
        terms.append(_expand(term, len(shape) - len(term.replace("...", ""))))
        if len(terms[-1]) != len(shape):
            raise refusal(f'"{term}" must name {len(shape)} axes')
        own = dict(zip(terms[-1], shape, strict=True))
        for label, size in zip(terms[-1], shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            if size != own[label] or size not in (1, sizes[label]):
                raise refusal(f'the axes "{label if label.isalpha() else "..."}" must be equal')

    if not arrow:
        right = "..." + "".join(sorted(label for label in sizes if _is_once(label, left)))
    output = _expand(right, sum(not label.isalpha() for label in sizes))
    if len(set(output)) < len(output) or not sizes.keys() >= set(output):
        raise refusal("the output may use only the operands' letters, each once")
    return tuple(terms), output


def _is_once(label: str, text: str) -> bool:
    return label.isalpha() and text.count(label) == 1


def _expand(term: str, unnamed: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return (*before, *map(str, range(-unnamed if ellipsis else 0, 0)), *after)


def _distinct(ctx: Context, x: Array, labels: Labels) -> tuple[Array, Labels]:
    """Take the diagonal of repeated labels, and drop the axes of size one, which broadcast."""
    sizes = dict(zip(labels, x.shape, strict=True))
    for label, size in sizes.items():
        while labels.count(label) > 1:
            first, second = [axis for axis, name in enumerate(labels) if name == label][:2]
            rest = [axis for axis in range(x.ndim) if axis not in (first, second)]
            x = ctx.xp.permute_dims(x, (*rest, first, second))
            x = ctx.xp.reshape(x, (*x.shape[:-2], size * size))[..., :: size + 1]
            labels = (*(labels[axis] for axis in rest), label)
    labels = tuple(label for label in labels if sizes[label] != 1)
    return ctx.xp.reshape(x, tuple(sizes[label] for label in labels)), labels


def _sum_all_but(
    ctx: Context, x: Array, labels: Labels, kept: Collection[str]
) -> tuple[Array, Labels]:
    if axes := tuple(axis for axis, label in enumerate(labels) if label not in kept):
        x = ctx.xp.astype(ctx.xp.sum(x, axis=axes, dtype=x.dtype), x.dtype, copy=False)
    return x, tuple(label for label in labels if label in kept)


def _grouped(ctx: Context, x: Array, labels: Labels, *groups: Sequence[str]) -> Array:
    """Give `x` one axis for each group of labels."""
    axes = [[labels.index(label) for label in group] for group in groups]
    shape = tuple(prod(x.shape[axis] for axis in group) for group in axes)
    order = tuple(axis for group in axes for axis in group)
    return ctx.xp.reshape(ctx.xp.permute_dims(x, order), shape)


def _contract(
    ctx: Context, a: Array, left: Labels, b: Array, right: Labels, needed: Collection[str]
) -> tuple[Array, Labels]:
    sizes = dict(zip((*left, *right), (*a.shape, *b.shape), strict=True))
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]
    labels = (*batch, *rows, *columns)
    shape = tuple(sizes[label] for label in labels)
    a, b = (
        _grouped(ctx, a, left, batch, rows, inner),
        _grouped(ctx, b, right, batch, inner, columns),
    )
    if inner:
        return ctx.xp.reshape(steady_matmul(ctx, a, b, LONG_SUM), shape), labels
    return ctx.xp.reshape(ctx.xp.broadcast_to(a, (*a.shape[:2], b.shape[2])) * b, shape), labels
