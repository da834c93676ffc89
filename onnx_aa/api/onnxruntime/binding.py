"""`IOBinding`: feeds, and places for results, that last from run to run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from onnx_aa.api.onnxruntime.values import (
    ElementType,
    OrtValue,
    at_address,
    device,
    in_c_order,
    moved,
    value_of,
    write,
)
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import HostArray, Value


class _Device(NamedTuple):
    type: str
    id: int


class IOBinding:
    """A bound input is read at each run, so it may be changed in place between them."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._feeds: dict[str, Value] = {}
        self._places: dict[str, OrtValue | _Device] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: HostArray) -> None:
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._feeds[name] = value_of(ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._feeds[name] = at_address(device_type, device_id, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._places[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            device(device_type, device_id)
            self._places[name] = _Device(device_type, device_id)
        elif element_type is None or shape is None:
            raise InvalidArgumentError("a `buffer_ptr` needs `element_type` and `shape` too.")
        else:
            buffer = at_address(device_type, device_id, element_type, shape, buffer_ptr)
            self._places[name] = OrtValue(buffer, device_type)

    def get_outputs(self) -> list[OrtValue]:
        """Those of the latest run, in the order in which they were first bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Value]:
        return [deepcopy(result.numpy()) for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._feeds.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """A run uses the library's own stream, so there is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        self._session._session.backend.wait([value_of(result) for result in self._results])

    def _run(self, run: Callable[[Sequence[str], Mapping[str, Value]], list[Value]]) -> None:
        if not self._places:
            raise InvalidArgumentError("no output is bound. Call `bind_output` for at least one.")
        results = []
        values = run(list(self._places), self._feeds)
        for (name, place), value in zip(self._places.items(), values, strict=True):
            if isinstance(place, _Device):
                place = OrtValue(in_c_order(moved(value, *place)), place.type)
            else:
                write(value_of(place), value, f'the output "{name}"')
            results.append(place)
        self._results = results
