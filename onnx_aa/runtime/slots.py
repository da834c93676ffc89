"""Gives each value of a plan its slots, and adds the steps that move it between them.

A value has a slot where it is made. It gets others, each filled just before the first node that
needs it: on the device, on the host, and as a Python size.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error, TracedValueError
from onnx_aa.core.run import current_run
from onnx_aa.core.value_types import INTEGERS, Symbolic, Value, element_type
from onnx_aa.dispatch.fallback import check_gradients
from onnx_aa.dispatch.parameters import Role
from onnx_aa.load import nodes
from onnx_aa.passes.sizes import Sizes
from onnx_aa.passes.survey import Survey
from onnx_aa.runtime.plan import NOTHING, Kind, Step
from onnx_aa.runtime.size_arithmetic import to_array, to_size


@dataclass(slots=True)
class _Places:
    made_on: Backend | None = None
    """None where only running will tell."""
    made: int | None = None
    device: int | None = None
    host: int | None = None
    size: int | None = None


class Slots:
    def __init__(self, survey: Survey, sizes: Sizes, opsets: Mapping[str, int]) -> None:
        self._survey, self._sizes, self._opsets = survey, sizes, opsets
        self._backend = survey.backend
        self._places: dict[ir.Value, _Places] = {}
        self.count = NOTHING + 1
        self.steps: list[Step] = []
        self.constants: dict[int, Callable[[], Value]] = {}
        self.leaving: dict[ir.Value, str] = {}
        """The values from which a fallback computes floats, with its reason."""
        self.bounds: set[ir.Value | None] = set()
        """The starts and ends of slices whose width is known, which need not be read."""

    def define(self, value: ir.Value, made_on: Backend | None, as_size: bool = False) -> int:
        """The slot in which a value is made."""
        slot = self._new()
        if value not in self._places:  # Else it is fed, and its node runs for its other outputs.
            places = self._places[value] = _Places(made_on)
            if as_size:
                places.size = slot
            else:
                self._made_in(places, slot)
        return slot

    def is_on_host(self, value: ir.Value) -> bool:
        """Whether it is bound to be there without a transfer."""
        if self._backend.is_host or self._survey.constant(value) is not None:
            return True
        made_on = self._places[value].made_on
        return made_on is not None and made_on.is_host

    def has_size(self, value: ir.Value) -> bool:
        return value in self._places and self._places[value].size is not None

    def of_size(self, value: ir.Value | None, node: ir.Node) -> int:
        if value is None:
            return NOTHING
        places = self._places.setdefault(value, _Places())
        if places.size is None:
            if (tensor := self._survey.constant(value)) is not None:
                read = self._survey.constants.on_host
                places.size = self._constant(lambda: to_size(read(tensor)))
            else:
                source = self._made(value, node)
                places.size = self._step(Kind.CONVERT, to_size, source, value, node)
        return places.size

    def of(self, value: ir.Value | None, role: Role, node: ir.Node | None) -> int:
        """The slot in which a value is an array, where its role needs it."""
        if value is None or role is Role.UNUSED:
            return NOTHING
        places = self._places.setdefault(value, _Places())
        is_size = value in self._sizes.values
        if role is Role.ANYWHERE:
            role = Role.CONDITION if is_size else Role.DEVICE
        if self._survey.constant(value) is None:
            made = self._made(value, node)
            if role in (Role.CONDITION, Role.SHAPE):
                return made
        elif role in (Role.CONDITION, Role.SHAPE):
            role = Role.HOST if is_size else Role.DEVICE
        if role is Role.HOST:
            places.host = places.host or self._download(value, node)
            return places.host
        places.device = places.device or self._upload(value, node)
        return places.device

    def _new(self) -> int:
        self.count += 1
        return self.count - 1

    def _constant(self, make: Callable[[], Value]) -> int:
        slot = self._new()
        self.constants[slot] = make
        return slot

    def _made_in(self, places: _Places, slot: int) -> None:
        places.made, made_on = slot, places.made_on
        if self._backend.is_host or made_on is self._backend:
            places.device = slot
        if self._backend.is_host or (made_on is not None and made_on.is_host):
            places.host = slot

    def _made(self, value: ir.Value, node: ir.Node | None) -> int:
        places = self._places[value]
        if places.made is None:
            assert places.size is not None
            convert = partial(to_array, element_type(self._survey.types[value]))
            self._made_in(places, self._step(Kind.CONVERT, convert, places.size, value, node))
        assert places.made is not None
        return places.made

    def _upload(self, value: ir.Value, node: ir.Node | None) -> int:
        survey, backend = self._survey, self._backend
        # What a feed holds is the user's data, which must never saturate.
        shape = value in self._sizes.values and not value.is_graph_input()
        if (tensor := survey.constant(value)) is not None:
            return self._constant(partial(survey.constants.on_device, tensor, backend, shape))
        upload = partial(transfer.to_device, backend, type_=survey.types[value], shape=shape)
        return self._step(Kind.UPLOAD, upload, self._made(value, node), value, node)

    def _download(self, value: ir.Value, node: ir.Node | None) -> int:
        survey, backend, leaving, bounds = self._survey, self._backend, self.leaving, self.bounds
        if (tensor := survey.constant(value)) is not None:
            return self._constant(partial(survey.constants.on_host, tensor))
        type_ = survey.types[value]

        def download(x: Value) -> Value:
            if value in leaving:
                check_gradients(backend, [x], leaving[value])
            # What the device has computed from symbols is no more of a size than data is.
            is_opaque = type(x) is Symbolic and x.items is None
            array = x.array if is_opaque else x
            try:
                return transfer.to_host(backend, array, type_)
            except TracedValueError:
                pass
            is_mask = node is not None and node.op_type == "Compress" and value not in leaving
            if is_mask or (value in bounds and current_run().assumes_fit):
                return Symbolic(element_type(type_), None, array, "a tensor")
            is_size = type_ in INTEGERS and value not in bounds and value not in leaving
            if is_size and (symbols := backend.read_symbols(array)) is not None:
                return Symbolic.of(symbols, array.shape, element_type(type_))
            if is_opaque:
                return x
            raise _cannot_read(value)

        return self._step(Kind.DOWNLOAD, download, self._made(value, node), value, node)

    def _step(
        self,
        kind: Kind,
        move: Callable[[Value], Value],
        source: int,
        value: ir.Value,
        node: ir.Node | None,
    ) -> int:
        def run(x: Value) -> Sequence[Value]:
            return (move(x),)

        slot = self._new()
        user = "output" if node is None else f"{nodes.describe(node, self._opsets)}, input"
        step = Step(kind, run, (source,), (slot,), node, f'{user} "{value.name}"')
        step.decides = kind is Kind.DOWNLOAD or (
            kind is Kind.CONVERT and value in self._sizes.deciding
        )
        self.steps.append(step)
        return slot


def _cannot_read(value: ir.Value) -> Error:
    sources: dict[ir.Value, None] = {}
    pending = [value]
    while pending:
        if (current := pending.pop()) not in sources:
            sources[current] = None
            producer = current.producer()
            if producer is not None and producer.op_type not in ("Shape", "Size"):
                pending += nodes.reads(producer)
    names = ", ".join(f'"{source.name}"' for source in sources if source.is_graph_input())
    return TracedValueError(
        f"cannot read this input. It decides an output's shape or layout, but depends on "
        f"{names or 'a tensor'}, which has no value while tracing. Give that as a NumPy array or "
        "an initializer, or run without tracing."
    )
