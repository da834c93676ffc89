"""Branches and loops that `torch.compile` and `torch.export` cannot decide while they trace.

`torch.cond` and its like would have Dynamo trace the interpreter, so their operators are called.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_innermost_proxy_mode
from torch.overrides import TorchFunctionMode

from onnx_aa.core.context import Context
from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.run import current_run, running
from onnx_aa.core.symbols import is_symbol, is_zero, simplified
from onnx_aa.core.transfer import device_arrays, is_on_host
from onnx_aa.core.value_types import HOST_ARRAYS, Array, Symbolic, Value
from onnx_aa.primitives.control_flow import Values, check_single, cond, loop, scan, stack_rows
from onnx_aa.tuned.control_flow import (
    LoopRun,
    repeatable,
    rows_of_unknown_length,
    too_many_trips,
    unequal_branches,
    unsteady_state,
)
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import (
    base_of,
    is_fake,
    is_faking,
    materialize_as_graph,
    tree_leaves,
    tree_map_only,
)
from onnx_aa_backends.torch.exporting import is_exporting
from onnx_aa_backends.torch.modes import stored

_HAS_GRADIENTS = torch.__version__ >= "2.9"
"""Since then all three operators can be differentiated."""


def _may_trace() -> bool:
    is_transformed = _private.innermost_transform() is not None
    return _HAS_GRADIENTS and is_faking() and not current_run().is_compiling and not is_transformed


@override(cond)
def torch_cond(
    ctx: Context, condition: Array, if_true: Callable[[], Values], if_false: Callable[[], Values]
) -> Any:
    if not is_faking() or not ctx.is_traced(condition):
        return NotImplemented
    check_single(condition, "the condition")
    if not isinstance(condition, Symbolic) or condition.items is None:
        return _branch(ctx, condition, if_true, if_false) if _may_trace() else NotImplemented
    if _may_trace():
        try:
            return _branch(ctx, condition, if_true, if_false)
        except Error:
            pass
    # Sizes decide it. torch keeps the example's branch, for the sizes that take it.
    flag = condition.items.item()
    is_taken = bool(flag == 1)
    _private.assert_scalar(flag == int(is_taken), "an If takes its other branch here.")
    return if_true() if is_taken else if_false()


def _branch(ctx: Context, condition: Array, *branches: Callable[[], Values]) -> Values:
    captures = Captures(ctx)
    tried = []
    for is_true, branch in zip((True, False), branches, strict=True):
        try:
            tried.append(captures.dry_run(branch))
        except InvalidArgumentError as error:
            if type(error) is not InvalidArgumentError or not current_run().assumes_fit:
                raise
            # It may be written for other shapes, as for audio of another sample rate.
            _private.assert_tensor(ctx.to_device(condition).reshape(()) != is_true, str(error))
            return branches[is_true]()
    first, second = tried
    # A host value that both branches give stays on the host.
    results = list(first)
    differing = [
        i for i, (a, b) in enumerate(zip(first, second, strict=True)) if not _is_same(a, b)
    ]
    # Where data chooses, an export follows the results' sizes with unbacked symbols.
    items = getattr(condition, "items", None)
    may_differ = is_exporting() and (items is None or not items.item().node.has_hint())
    for index in differing:
        a, b = first[index], second[index]
        if not (
            _are_alike(a, b)
            or (may_differ and _are_alike(a, a) and _are_alike(b, b) and a.ndim == b.ndim)
        ):
            raise unequal_branches(index, _describe(a), _describe(b))
    if not differing:
        return results

    # torch cannot merge strides that hold a computed size, so such results leave flat.
    flat = [
        i for i in differing if _are_alike(first[i], second[i]) and _has_computed_stride(first[i])
    ]

    def chosen(branch: Callable[[], Values]) -> Callable[[], Values]:
        return lambda: [
            y.flatten() if i in flat else y for i, y in enumerate(branch()) if i in differing
        ]

    operands = tuple(map(_with_fixed_strides, captures.operands()))
    graphs = [captures.graph(chosen(branch), operands) for branch in branches]
    taken = _private.control_flow_operator("cond")(
        ctx.to_device(condition).reshape(()), *graphs, operands
    )
    for index, y in zip(differing, taken, strict=True):
        results[index] = y.reshape(first[index].shape) if index in flat else y
    return results


def _with_fixed_strides(x: Array) -> Array:
    """Inductor may lay an operand out with its channels last, and not tell the branches."""
    return x if x.ndim < 2 or isinstance(x, torch.nn.Parameter) else stored(x)


def _has_computed_stride(x: Array) -> bool:
    return any(isinstance(n, torch.SymInt) and not n.node.expr.is_Atom for n in x.shape[1:])


@override(loop)
def torch_loop(
    ctx: Context, body: Callable[..., Values], trips: Array | None, condition: Array, state: Values
) -> Any:
    if not _may_trace():
        return NotImplemented
    run = LoopRun.of(ctx, body, trips, condition, state)
    while run.has_trips_left():
        if ctx.is_traced(run.condition) or (run.traced_trips is not None and run.goes_on()):
            return _while_loop(run), None
        if not run.goes_on():
            break
        run.take_trip()
    return run.state, stack_rows(ctx, run.rows)


def _while_loop(run: LoopRun) -> Values:
    ctx, captures, limit = run.ctx, Captures(run.ctx), int(run.ctx.limits.max_loop_trips)
    check_single(run.condition, "the condition")
    for index, x in enumerate(run.state):
        if not _are_alike(x, x):
            raise unsteady_state(index, _describe(x), "another")
    most = np.int64(2**62 if run.most is None else min(run.most, 2**62))
    most = captures.own(most if run.traced_trips is None else run.traced_trips).reshape(())
    first = [np.int64(len(run.rows)), ctx.to_device(run.condition).reshape(()), *run.state]
    carried = tuple(map(captures.own, first))

    def goes_on(trip: Array, going: Array, *state: Array) -> Array:
        return going & (trip < most) & (trip < min(limit, 2**62))

    def take_trip(trip: Array, going: Array, *state: Array) -> Values:
        going, *results = run.body(trip, np.ones(run.condition.shape, bool), *state)
        check_single(going, "the condition")
        return [trip + 1, ctx.to_device(going).reshape(()), *results]

    captures.dry_run(lambda *values: [goes_on(*values)], *carried)
    _, _, *results = captures.dry_run(take_trip, *carried)
    if len(results) > len(run.state):
        raise rows_of_unknown_length()
    _check_steady(run.state, results)
    operands = captures.operands()
    graphs = [captures.graph(part, carried + operands) for part in (goes_on, take_trip)]
    trip, going, *last = _private.control_flow_operator("while_loop")(*graphs, carried, operands)
    _private.assert_tensor(~(going & (trip < most)), str(too_many_trips(limit)))
    # Without a trip, torch's gradient is that of one.
    return [torch.where(trip > carried[0], *pair) for pair in zip(last, carried[2:], strict=True)]


@override(scan)
def torch_scan(
    ctx: Context, body: Callable[..., Values], state: Values, inputs: Sequence[Array]
) -> Any:
    if not is_symbol(simplified(inputs[0].shape[0])) or not _may_trace():
        return NotImplemented
    if not _private.may_trace_item():  # Inductor's loop reads its counter so. The graph breaks.
        return NotImplemented

    captures = Captures(ctx)
    state, inputs = list(map(captures.own, state)), list(map(captures.own, inputs))
    own = (*state, *(x[0].clone() for x in inputs))
    tried = captures.dry_run(body, *own)
    _check_steady(state, tried)
    # Inductor allocates the results from the symbols that it finds among the operands.
    sizes = {n.node.expr: n for x in (*own, *tried) for n in x.shape if is_symbol(n)}
    operands = (*sizes.values(), *captures.operands())
    graph = captures.graph(lambda *values: body(*values[: len(own)]), own + operands)
    results = _private.control_flow_operator("scan")(graph, state, inputs, operands)
    return results[: len(state)], results[len(state) :]


def _check_steady(state: Values, results: Values) -> None:
    for index, (old, new) in enumerate(zip(state, results, strict=False)):
        if not _are_alike(old, new):
            raise unsteady_state(index, _describe(old), _describe(new))


def _is_same(a: Value, b: Value) -> bool:
    if isinstance(a, HOST_ARRAYS) and isinstance(b, HOST_ARRAYS):
        return np.array_equal(a, b)
    if not all(isinstance(x, Symbolic) and x.array is None for x in (a, b)):
        return a is b and is_on_host(a)
    return a.shape == b.shape and _are_equal(a.items.flat, b.items.flat)


def _are_alike(a: Value, b: Value) -> bool:
    """Whether both are tensors that torch can hold, of one shape."""
    if not all(
        hasattr(x, "shape") and getattr(x, "dtype", None) != np.dtype(object) for x in (a, b)
    ):
        return False
    return a.ndim == b.ndim and _are_equal(a.shape, b.shape)


def _are_equal(first: Any, second: Any) -> bool:
    return all(is_zero(simplified(a - b)) for a, b in zip(first, second, strict=True))


def _describe(x: Value) -> str:
    return f"a tensor of shape {list(x.shape)}" if hasattr(x, "shape") else "no tensor"


class _CaptureMode(TorchFunctionMode):
    """Passes each tensor that goes into an operation through `read`, and notes what comes out."""

    def __init__(self, read: Callable[[Array], Array], made: dict[int, Array]) -> None:
        super().__init__()
        self._read, self._made = read, made

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not is_faking():  # A constant is being made.
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(torch.Tensor, self._read, (args, kwargs))
        results = func(*args, **(kwargs or {}))
        # The base of a view is looked up, and not made.
        if getattr(func, "__self__", None) is not _private.BASE:
            self._made.update((id(y), y) for y in tree_leaves(results) if torch.is_tensor(y))
        return results


class Captures:
    """The tensors that some bodies read from outside. Only running a body tells which they are.

    torch's control flow takes graphs that have no hidden inputs.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._found: dict[int, Array] = {}
        outer = current_run().uploads
        self._uploading = partial(running, uploads={} if outer is None else outer)

    def dry_run(self, body: Callable[..., Values], *inputs: Array) -> Values:
        """The results of a body, which leaves no trace in the graph."""
        made = {id(x): x for x in inputs}

        def read(x: Array) -> Array:
            return x if id(x) in made else self._found.setdefault(id(x), x)

        with disable_proxy_modes_tracing(), _CaptureMode(read, made), self._uploading():
            results: Values = repeatable(body)(*inputs)
            for y in filter(is_on_host, results):  # The graph will need their uploads.
                if _are_alike(y, y):
                    self.own(y)
        for y in device_arrays(results):
            read(y)
        return results

    def operands(self) -> tuple[Array, ...]:
        """No two may share memory, and none may be a real tensor."""
        found = self._found.values()
        return tuple(x if base_of(x) is None and is_fake(x) else x.clone() for x in found)

    def graph(self, body: Callable[..., Any], inputs: Sequence[Array]) -> Any:
        """A body after its dry run. `inputs` are its own, and then the `operands`."""
        count = len(inputs) - len(self._found)

        def closed(*arrays: Array) -> Any:
            placeholders = dict(zip(self._found, arrays[count:], strict=True))
            with _CaptureMode(lambda x: placeholders.get(id(x), x), {}), self._uploading():
                results = repeatable(body)(*arrays[:count])
                return (
                    self.own(results) if torch.is_tensor(results) else tuple(map(self.own, results))
                )

        # A dry run needs no graph.
        return materialize_as_graph(closed, tuple(inputs)) if get_innermost_proxy_mode() else closed

    def own(self, x: Value) -> Array:
        """Results and carried values must be dense, and share no memory."""
        return self._ctx.to_device(x).clone(memory_format=torch.contiguous_format)
