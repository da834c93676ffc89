"""RNN, GRU and LSTM: what they share around one direction's run through time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias, TypedDict, Unpack

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import check_shape
from onnx_aa.kernels._indices import checked_range
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels.nn.activations import recurrent_activations
from onnx_aa.primitives.recurrent import Activation, State

Layer: TypeAlias = Callable[..., tuple[Array, State]]
"""A recurrent primitive, with the options of one direction."""

_RUNS_BACKWARD = {
    "forward": (False,),
    "reverse": (True,),
    "bidirectional": (False, True),
    "foward": (False,),  # The default of GRU's first version.
}


class RecurrentAttributes(TypedDict, total=False):
    """The attributes that all recurrent layers have. Kernels hand them on."""

    activation_alpha: tuple[float, ...]
    activation_beta: tuple[float, ...]
    activations: tuple[str, ...]
    clip: float
    direction: str
    hidden_size: int


@kernel("RNN")
def rnn(
    ctx: Context,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    layout: int = 0,
    output_sequence: int = 0,
    **attributes: Unpack[RecurrentAttributes],
) -> tuple[Array, ...]:
    """H = f(X Wᵀ + H Rᵀ + Wb + Rb) at each step, in one or both directions. f is Tanh by default.

    The results are H at every step, and the last H. `clip` bounds what f takes. Past its length
    in `sequence_lens` a sequence gives zeros, and backward it starts from its own end.
    """
    backward, chosen = _directions(ctx, w, r, b, 1, ("Tanh",), **attributes)
    layers = [partial(ctx.primitives.rnn, activations=functions) for functions in chosen]
    return _run(ctx, layers, x, w, r, b, sequence_lens, {"initial_h": initial_h}, backward, layout)


@kernel("GRU")
def gru(
    ctx: Context,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    layout: int = 0,
    linear_before_reset: bool = False,
    output_sequence: int = 0,
    **attributes: Unpack[RecurrentAttributes],
) -> tuple[Array, ...]:
    """A gated recurrent unit. At each step, with f = Sigmoid and g = Tanh by default:

        z = f(X Wzᵀ + H Rzᵀ + Wbz + Rbz)
        r = f(X Wrᵀ + H Rrᵀ + Wbr + Rbr)
        h = g(X Whᵀ + (r * H) Rhᵀ + Rbh + Wbh)
        H = (1 - z) * h + z * H

    With `linear_before_reset`, h takes r * (H Rhᵀ + Rbh) instead. Directions, `clip` and
    `sequence_lens` are as in RNN.
    """
    backward, chosen = _directions(ctx, w, r, b, 3, ("Sigmoid", "Tanh"), **attributes)
    layers = [
        partial(ctx.primitives.gru, activations=functions, linear_before_reset=linear_before_reset)
        for functions in chosen
    ]
    return _run(ctx, layers, x, w, r, b, sequence_lens, {"initial_h": initial_h}, backward, layout)


@kernel("LSTM")
def lstm(
    ctx: Context,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    p: Array | None = None,
    input_forget: bool = False,
    layout: int = 0,
    output_sequence: int = 0,
    **attributes: Unpack[RecurrentAttributes],
) -> tuple[Array, ...]:
    """A long short-term memory. At each step, with f = Sigmoid and g = h = Tanh by default:

        i = f(X Wiᵀ + H Riᵀ + Pi * C + Wbi + Rbi)
        k = f(X Wfᵀ + H Rfᵀ + Pf * C + Wbf + Rbf), or 1 - i with `input_forget`
        C = k * C + i * g(X Wcᵀ + H Rcᵀ + Wbc + Rbc)
        o = f(X Woᵀ + H Roᵀ + Po * C + Wbo + Rbo)
        H = o * h(C)

    As in onnxruntime, `clip` bounds what f and g take, but not C. Directions and `sequence_lens`
    are as in RNN.
    """
    backward, chosen = _directions(ctx, w, r, b, 4, ("Sigmoid", "Tanh", "Tanh"), **attributes)
    check_shape("P", p, (len(backward), 3 * r.shape[2]))
    layers = [
        partial(
            ctx.primitives.lstm,
            activations=functions,
            peepholes=None if p is None else p[index, ...],
            input_forget=input_forget,
        )
        for index, functions in enumerate(chosen)
    ]
    initial = {"initial_h": initial_h, "initial_c": initial_c}
    return _run(ctx, layers, x, w, r, b, sequence_lens, initial, backward, layout)


def _directions(
    ctx: Context,
    w: Array,
    r: Array,
    b: Array | None,
    gates: int,
    usual: tuple[str, ...],
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
) -> tuple[Sequence[bool], Sequence[Sequence[Activation] | None]]:
    """For each direction: whether it runs backward, and its activations, or None for the usual."""
    if direction not in _RUNS_BACKWARD:
        raise InvalidArgumentError(
            f'"direction" is "{direction}". Choose from: forward, reverse, bidirectional.'
        )
    count = len(_RUNS_BACKWARD[direction])
    check_shape("R", r, (count, f"{gates} * hidden_size", "hidden_size"))
    size = r.shape[2] if hidden_size is None else hidden_size
    check_shape("R", r, (count, gates * size, size))
    check_shape("W", w, (count, gates * size, "input_size"))
    check_shape("B", b, (count, 2 * gates * size))
    each, names = len(usual), activations or usual * count
    if gates == 1 and len(names) == 2:  # RNN's default names two, whatever the direction.
        names = names[:count]
    if len(names) != each * count:
        raise InvalidArgumentError(
            f'"activations" is {list(names)}. Name {each} per direction: {each * count} in all.'
        )
    if clip is None and names == usual * count:
        return _RUNS_BACKWARD[direction], [None] * count
    chosen = ctx.primitives.gate_activations(each, names, activation_alpha, activation_beta, clip)
    return _RUNS_BACKWARD[direction], chosen


@primitive
def gate_activations(
    ctx: Context,
    each: int,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    clip: float | None,
) -> list[Sequence[Activation]]:
    """The functions that a recurrent layer names, `each` for one direction."""
    functions = recurrent_activations(ctx, names, alphas, betas)
    if clip is not None:
        if not clip > 0:
            raise InvalidArgumentError(f'"clip" is {clip:g}. Make it positive, or leave it out.')
        functions = [  # LSTM's third takes the cell state.
            function if index % each == 2 else _clipped(ctx, function, clip)
            for index, function in enumerate(functions)
        ]
    return [tuple(functions[start : start + each]) for start in range(0, len(names), each)]


def _clipped(ctx: Context, function: Activation, bound: float) -> Activation:
    return lambda x: function(ctx.primitives.clip(x, -bound, bound))


def _run(
    ctx: Context,
    layers: Sequence[Layer],
    x: Array,
    w: Array,
    r: Array,
    b: Array | None,
    sequence_lens: Array | None,
    initial: Mapping[str, Array | None],
    runs_backward: Sequence[bool],
    layout: int,
) -> tuple[Array, ...]:
    """Run each direction's layer. Returns Y and the last states."""
    if layout not in (0, 1):
        raise InvalidArgumentError(
            f'"layout" is {layout}. Choose 0 (time first) or 1 (batch first).'
        )
    xp, count, size = ctx.xp, len(layers), r.shape[2]
    zeros = partial(xp.zeros, dtype=x.dtype, device=ctx.device)

    def time_first(array: Array) -> Array:  # Its own inverse.
        return xp.permute_dims(array, (1, 0, 2)) if layout else array

    check_shape("X", x, (*(("batch", "steps") if layout else ("steps", "batch")), w.shape[2]))
    x = time_first(x)
    steps, batch, _ = x.shape
    for name, given in initial.items():
        check_shape(name, given, (batch, count, size) if layout else (count, batch, size))
    first = [zeros((count, batch, size)) if s is None else time_first(s) for s in initial.values()]
    b = zeros((count, 2 * r.shape[1])) if b is None else b
    mask = _step_mask(ctx, sequence_lens, steps, batch)

    if steps:
        runs = []
        for index, backward in enumerate(runs_backward):
            weights = [array[index, ...] for array in (w, r, b)]
            state = [array[index, ...] for array in first]
            runs.append(_run_direction(ctx, layers[index], x, weights, state, mask, backward))
        outputs, *states = zip(*runs, strict=True)
        y, last = xp.stack(outputs, axis=1), [xp.stack(state) for state in states]
    else:
        y, last = zeros((0, count, batch, size)), [xp.zeros_like(state) for state in first]
    return xp.permute_dims(y, (2, 0, 1, 3)) if layout else y, *map(time_first, last)


def _run_direction(
    ctx: Context,
    layer: Layer,
    x: Array,
    weights: Sequence[Array],
    state: State,
    mask: Array | None,
    backward: bool,
) -> tuple[Array, ...]:
    xp = ctx.xp

    def in_order(array: Array) -> Array:
        return xp.flip(array, axis=0) if backward else array

    if mask is None:
        y, last = layer(in_order(x), *weights, state)
        return in_order(y), *last
    # Backward, the masked steps come first, so each sequence starts from its own end. What x holds
    # past that end must not reach the gradients.
    y, last = layer(in_order(xp.where(mask, x, 0.0)), *weights, state, mask=in_order(mask))
    has_steps = mask[0, ...]
    return xp.where(mask, in_order(y), 0.0), *(xp.where(has_steps, s, 0.0) for s in last)


def _step_mask(ctx: Context, sequence_lens: Array | None, steps: int, batch: int) -> Array | None:
    """Whether [step, batch, 1] lies within its sequence, or None without lengths."""
    if sequence_lens is None:
        return None
    check_shape("sequence_lens", sequence_lens, (batch,))
    sequence_lens = checked_range(ctx, "sequence_lens", sequence_lens, 0, steps)
    numbers = ctx.xp.arange(steps, dtype=sequence_lens.dtype, device=ctx.device)
    return numbers[:, None, None] < sequence_lens[:, None]
