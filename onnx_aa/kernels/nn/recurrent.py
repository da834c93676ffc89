"""RNN, GRU and LSTM: what they share around one direction's run through time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._indices import checked_range
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.nn._named_activations import recurrent_activations
from onnx_aa.primitives.recurrent import Activation, State

Layer: TypeAlias = Callable[..., tuple[Array, State]]
"""A recurrent primitive, with the options of one direction."""

_RUNS_BACKWARD = {
    "forward": (False,),
    "reverse": (True,),
    "bidirectional": (False, True),
    "foward": (False,),  # The default of GRU's first version.
}


@kernel("RNN")
def rnn(
    ctx: Context,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    count = _check_weights(w, r, b, direction, hidden_size, gates=1)
    if len(activations) == 2:  # The schema's default names two, whatever the direction.
        activations = activations[:count]
    chosen = _choose(ctx, ("Tanh",), count, activations, activation_alpha, activation_beta, clip)
    layers = [partial(ctx.primitives.rnn, activations=functions) for functions in chosen]
    return _run(ctx, layers, x, w, r, b, sequence_lens, {"initial_h": initial_h}, direction, layout)


@kernel("GRU")
def gru(
    ctx: Context,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: bool = False,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    count = _check_weights(w, r, b, direction, hidden_size, gates=3)
    usual = ("Sigmoid", "Tanh")
    chosen = _choose(ctx, usual, count, activations, activation_alpha, activation_beta, clip)
    layers = [
        partial(ctx.primitives.gru, activations=functions, linear_before_reset=linear_before_reset)
        for functions in chosen
    ]
    return _run(ctx, layers, x, w, r, b, sequence_lens, {"initial_h": initial_h}, direction, layout)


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
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
    layout: int = 0,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    count = _check_weights(w, r, b, direction, hidden_size, gates=4)
    check_shape("P", p, (count, 3 * r.shape[2]))
    usual = ("Sigmoid", "Tanh", "Tanh")
    chosen = _choose(ctx, usual, count, activations, activation_alpha, activation_beta, clip)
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
    return _run(ctx, layers, x, w, r, b, sequence_lens, initial, direction, layout)


def _check_weights(
    w: Array, r: Array, b: Array | None, direction: str, hidden_size: int | None, gates: int
) -> int:
    """Returns the number of directions."""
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
    return count


def _choose(
    ctx: Context,
    usual: Sequence[str],
    count: int,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    clip: float | None,
) -> list[Sequence[Activation] | None]:
    """The activations of each direction, or None where they are the usual ones."""
    each, names = len(usual), names or [*usual] * count
    if len(names) != each * count:
        raise InvalidArgumentError(
            f'"activations" is {list(names)}. Name {each} per direction: {each * count} in all.'
        )
    if clip is None and list(names) == [*usual] * count:
        return [None] * count
    # The same functions on every run let a backend keep what it compiles from them.
    return ctx.once("activations", partial(_make, ctx, each, names, alphas, betas, clip))


def _make(
    ctx: Context,
    each: int,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    clip: float | None,
) -> list[Sequence[Activation] | None]:
    functions = recurrent_activations(ctx, names, alphas, betas)
    if clip is not None:
        if not clip > 0:
            raise InvalidArgumentError(f'"clip" is {clip:g}. Make it positive, or leave it out.')
        # As in onnxruntime, the gates are clipped, but not the cell state that LSTM's third takes.
        functions = [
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
    direction: str,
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
        for index, backward in enumerate(_RUNS_BACKWARD[direction]):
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
    """Whether [step, batch, 1] lies within its sequence; None if all are known to."""
    if sequence_lens is None:
        return None
    check_shape("sequence_lens", sequence_lens, (batch,))
    if ctx.may_check(sequence_lens):
        lengths = ctx.to_host(sequence_lens)
        if (wrong := lengths[(lengths < 0) | (lengths > steps)]).size:
            raise InvalidArgumentError(
                f'"sequence_lens" holds {wrong[0]}, but "X" has {steps} steps. Give lengths from 0 '
                f"to {steps}."
            )
        if (lengths == steps).all():
            return None
    else:
        sequence_lens = checked_range(ctx, "sequence_lens", sequence_lens, 0, steps)
    numbers = ctx.xp.arange(steps, dtype=sequence_lens.dtype, device=ctx.device)
    return numbers[:, None, None] < sequence_lens[:, None]
