"""A loaded model with its options: the source of plans, for any backend, inputs and outputs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from threading import RLock
from typing import Any

import onnx_ir as ir

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error, InvalidArgumentError, NarrowingError
from onnx_aa.core.libraries import backend_of, host
from onnx_aa.core.limits import Limits
from onnx_aa.core.memory import LruCache, TensorOwner, constant_tensors, keep_freed_memory
from onnx_aa.core.run import current_run
from onnx_aa.core.value_types import Type, Value, declared_type
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.fallback import Fallback, Fallbacks
from onnx_aa.dispatch.operator import did_you_mean
from onnx_aa.kernels._kernel import KERNELS
from onnx_aa.load import ModelSource, load, record_versions
from onnx_aa.load.copying import copy_model
from onnx_aa.load.nodes import named_values
from onnx_aa.passes import straight_through
from onnx_aa.passes.float_dtype import set_float_dtype
from onnx_aa.passes.float_ranges import FITS, FloatRangeError, float_type
from onnx_aa.passes.rewrites import Folder, rewrite
from onnx_aa.passes.survey import Constants
from onnx_aa.runtime.compiling import Compilation, cache, require_compiler
from onnx_aa.runtime.execution import Names, execute
from onnx_aa.runtime.feeds import ModelInput
from onnx_aa.runtime.lower import Lowering
from onnx_aa.runtime.plan import Plan, step_by_step

_MAX_PLANS = 32


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `Session` that shape its plans."""

    optimize: bool = True
    native: bool = True
    compile: bool = False
    float_dtype: Any = None
    fallback: Fallback = "warn"
    kernels: registry.Kernels | None = None
    limits: Limits | None = None


class Program:
    def __init__(
        self, source: ModelSource, weights: Mapping[str, Any] | None, options: Options
    ) -> None:
        self._fallbacks = Fallbacks(options.fallback)
        self.options = options
        self.kernels = dict(options.kernels or {})
        self.limits = options.limits or Limits()
        self.model = load(source, weights or {}, self.kernels, self.limits)
        """Never changed: rewrites work on copies."""
        self._owner = TensorOwner(self.model)
        self.before_retyping = self.model
        self._wider: dict[str, Program] = {}
        if options.float_dtype is not None:
            record_versions(self.model.graph)
            self.before_retyping = copy_model(self.model)
            set_float_dtype(self.model, float_type(options.float_dtype), self.kernels, self.limits)
            self._owner.tensors += constant_tensors(self.model)
        self.inputs = [value for value in self.model.graph.inputs if not value.is_initializer()]
        self.feedable = {value.name or "": ModelInput(value) for value in self.model.graph.inputs}
        self.outputs = list(self.model.graph.outputs)
        self._constants = Constants()
        folding_backend = host() if options.native else host().portable
        self._folder = Folder(folding_backend, self._constants, self.limits)
        self._surveyed: dict[Hashable, tuple[Lowering, Plan]] = {}
        """The latest survey. The first plan mostly starts with the same work, and takes it over."""
        self._compilation = Compilation() if options.compile else None
        self._plans = LruCache[Plan](_MAX_PLANS)
        self._lock = RLock()
        registry.caches.add(self)

    def __del__(self) -> None:
        """Let go of the weights now. What lowering leaves in cycles refers to these caches."""
        if hasattr(self, "_folder"):
            self.clear_cache()
            self._constants.clear()
            self._owner.tensors += self._folder.made.values()

    def value(self, name: str) -> ir.Value:
        """Any value of the main graph."""
        if name not in self._values:
            outputs = ", ".join(str(value.name) for value in self.outputs)
            raise InvalidArgumentError(
                f'the model has no value named "{name}".'
                f"{did_you_mean(str(name), list(self._values))} Its outputs are: {outputs}."
            )
        return self._values[name]

    def run(
        self, backend: Backend, feeds: Mapping[str, Value], names: Sequence[str]
    ) -> list[Value]:
        """The named values, from feeds of any of the graph's inputs."""
        shortcuts = self._compilation and self._compilation.shortcuts
        if shortcuts and (results := shortcuts.run(backend, feeds, names)) is not None:
            return results
        types, values = {}, []
        for name, input_ in self.feedable.items():
            if name in feeds:
                try:
                    types[name], value = input_.check(backend, feeds[name])
                except FloatRangeError:
                    if input_.declared.meta.get(FITS) is False:  # Nor does it fit the old type.
                        raise
                    return self._keeping_type_of(name).run(backend, feeds, names)
                values.append(value)
        is_differentiated = self._quantizes and self._may_differentiate(backend, values)
        program = self._straight_through if is_differentiated else self
        prepare = partial(program.plan, inputs=types, outputs=names)
        results = execute(backend, prepare, values, list(types.values()), Names(list(types), names))
        if shortcuts:
            shortcuts.learn(backend, feeds, types, names, results)
        return results

    @cached_property
    def may_draw(self) -> bool:
        """Whether a node is random, or has no built-in kernel to vouch for it."""
        found = (KERNELS.get((node.domain, node.op_type)) for node in self.model.graph.all_nodes())
        return any(not known or any(k.random for k in known.values()) for known in found)

    def _may_differentiate(self, backend: Backend, feeds: Sequence[Value]) -> bool:
        """Whether a gradient may have to pass quantised values."""
        if backend.gradient is None:
            return False
        own = (x for x in transfer.device_arrays(feeds) if backend_of(x).xp is backend.xp)
        return current_run().layers_need_gradients or any(map(backend.may_differentiate, own))

    @cached_property
    def _quantizes(self) -> bool:
        return straight_through.quantizes(self.model)

    @cached_property
    def _straight_through(self) -> Program:
        model = straight_through.with_surrogates(self.model, self.kernels, self.limits)
        program = Program(model, None, replace(self.options, float_dtype=None))
        program._fallbacks = self._fallbacks
        return program

    def _keeping_type_of(self, name: str) -> Program:
        """The program for a feed that `float_dtype` cannot hold."""
        with self._lock:
            if name not in self._wider:
                model = copy_model(self.before_retyping)
                next(value for value in model.graph.inputs if value.name == name).meta[FITS] = False
                self._wider[name] = Program(model, None, self.options)
            return self._wider[name]

    def plan(self, backend: Backend, inputs: Mapping[str, Type], outputs: Sequence[str]) -> Plan:
        """The plan from any values, of the given types, to any others."""
        key = (backend, *inputs.items(), *outputs)
        with self._lock:
            known = self._plans.find(key)
            return known or self._plans.put(key, self._lower(backend, inputs, outputs))

    def survey(self, backend: Backend, problems: list[Error] | None = None) -> Lowering:
        """Bind the model node for node, as it declares itself, without reading its weights."""
        lowering = self._lowering(backend if problems is None else backend.wide, problems)
        types = {value: declared_type(value) for value in self.inputs}
        try:
            plan = lowering.lower(self.model.graph, types, self.outputs)
        except NarrowingError:
            if backend.wide is backend:
                raise
            return self.survey(backend.wide)
        if problems is None and not self._plans:
            self._surveyed = {(backend, *types.items(), *self.outputs): (lowering, plan)}
        return lowering

    def report_fallbacks(self, lowering: Lowering) -> None:
        self._fallbacks.report(lowering.fallback_reasons())

    def clear_cache(self) -> None:
        with self._lock:
            self._plans.clear()
            self._surveyed.clear()
            if self._compilation:
                self._compilation.shortcuts.known.clear()

    @cached_property
    def _digest(self) -> str:
        return cache.model_digest(self.before_retyping)

    @cached_property
    def _values(self) -> dict[str, ir.Value]:
        return named_values(self.model.graph)

    def _lowering(self, backend: Backend, problems: list[Error] | None = None) -> Lowering:
        backend = backend if self.options.native else backend.portable
        opsets = self.model.opset_imports
        return Lowering(
            backend,
            opsets,
            self.limits,
            self.kernels,
            self._constants,
            problems=problems,
            fallbacks=self._fallbacks,
            schedule=self._compilation.subgraph if self._compilation else step_by_step,
        )

    def _lower(self, backend: Backend, inputs: Mapping[str, Type], outputs: Sequence[str]) -> Plan:
        keep_freed_memory()
        types = {self.value(name): type_ for name, type_ in inputs.items()}
        results = [self.value(name) for name in outputs]
        # The user's own nodes are bound first, so no rewrite can hide an error or a fallback.
        lowering, plan = self._as_written(backend, types, results)
        self.report_fallbacks(lowering)
        if self.options.optimize:
            graph = rewrite(lowering, self.model.graph, list(types), results, self._folder)
            new_types = dict(zip(graph.inputs, types.values(), strict=True))
            # Binding may refuse a folded value, though its node is in a branch that never runs.
            with suppress(InvalidArgumentError):
                rewritten = replace(self._lowering(backend), python_sizes=True)
                plan = rewritten.lower(graph, new_types, graph.outputs)
        if self._compilation:
            require_compiler(backend)
            # A user's kernel may do anything, so the code of its model is never stored.
            is_known = cache.size_limit() and not (self.kernels or registry.has_users_kernels())
            name = is_known and (self._digest, self.options, inputs, list(outputs))
            return replace(
                plan, schedule=partial(self._compilation.main_graph, name and repr(name))
            )
        return plan

    def _as_written(
        self, backend: Backend, types: Mapping[ir.Value, Type], outputs: Sequence[ir.Value]
    ) -> tuple[Lowering, Plan]:
        surveyed, self._surveyed = self._surveyed, {}
        if (key := (backend, *types.items(), *outputs)) in surveyed:
            return surveyed[key]
        lowering = self._lowering(backend)
        return lowering, lowering.lower(self.model.graph, types, outputs)
