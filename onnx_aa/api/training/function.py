"""`aa.to_function` and `aa.to_torch`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import onnx_ir as ir

from onnx_aa.api import stored
from onnx_aa.api.session import Session, chosen_backend, describe_values
from onnx_aa.api.training.layers import take_layers
from onnx_aa.api.training.layers.calls import DOMAIN
from onnx_aa.api.training.modes import Modes, in_mode, updated
from onnx_aa.api.training.split import Names, Split, is_used, split_weights
from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.limits import Limits
from onnx_aa.core.seeds import Stream
from onnx_aa.core.value_types import Array, HostArray, Value, element_type, parse_type, read_only
from onnx_aa.dispatch.operator import did_you_mean
from onnx_aa.load import ModelSource, naming_file, nodes
from onnx_aa.passes.float_ranges import FITS, Fit, convert_floats, fit_of, float_type
from onnx_aa.passes.float_uses import Use

_OPTIONS = list(inspect.signature(Session).parameters)[1:]


class ModelFunction:
    """A model whose weights are inputs, with the options of its sessions."""

    def __init__(self, model: ir.Model, weights: Sequence[str], options: Mapping[str, Any]) -> None:
        self.model = model
        self.weights = dict.fromkeys(weights)
        self.options = {name: value for name, value in options.items() if name != "weights"}
        names = {str(v.name): v for v in model.graph.inputs if v.name not in self.weights}
        self._accepted = set(names)
        self._inputs = [name for name, value in names.items() if not value.is_initializer()]
        self._needed = [name for name in self._inputs if is_used(names[name])]
        # An input that nothing reads, as after a cut, need not be given.
        self._unread = set(self._inputs) - set(self._needed)
        self._outputs = [value.name or "" for value in model.graph.outputs]
        self.modes = Modes(model, self.weights)
        self.statistics: dict[str, Array] = {}
        """The stored running statistics that training changes. `params` may have newer ones."""
        self._constants: dict[str, Array] = {}
        """The stored exponents, bounds and their like. `params` may have others."""
        self._sessions: dict[tuple[Any, ...], Session] = {}
        self.out_of_range: frozenset[str] = frozenset()
        """The weights that keep their type, because `float_dtype` cannot hold their values."""

    def __repr__(self) -> str:
        session = self.session()
        inputs = [value for value in session.get_inputs() if value.name in self._needed]
        signature = describe_values(inputs, session.get_outputs())
        count = len(self.weights) - len(self.statistics) - len(self._constants)
        return f"<function of {count} parameters and {signature}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # As for any function: nothing in it changes.

    def __copy__(self) -> Self:
        return self

    def to_plain(self) -> dict[str, Any]:
        return {**stored.to_plain(self.model, self.options), "weights": list(self.weights)}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        model, options = stored.from_plain(plain)
        return cls(model, plain["weights"], options)

    def __getstate__(self) -> dict[str, Any]:
        return self.to_plain() | {
            "backend": chosen_backend(self.session()),
            "misfits": self.out_of_range,
            "statistics": transfer.to_numpy(self.statistics),
            "fixed": transfer.to_numpy(self._constants),
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        model, options = stored.from_plain(state)
        ModelFunction.__init__(self, model, state["weights"], options)
        self.options["backend"], self.out_of_range = state["backend"], state["misfits"]
        self.statistics = self.initial(state["statistics"])
        self._constants = self.initial(state.get("fixed", {}))

    def find_out_of_range(
        self, weights: Iterable[tuple[str, HostArray]], dtype: Any
    ) -> frozenset[str]:
        """Return the names of the weights that a float type cannot hold.

        A layer's tensor, which is no input of the model, is named `path:name`.
        """
        type_, uses = float_type(dtype), {v.name: Use(v) for v in self.model.graph.inputs}

        def fits(name: str, array: HostArray) -> bool:
            reader = "MatMul" if "weight" in name.partition(":")[2] else "Add"
            use = uses.get(name) or Use(reads={(reader, 1)})
            return fit_of(array, type_, use) is Fit.ROUNDED

        return frozenset(name for name, array in weights if not fits(name, array))

    def session(
        self,
        out_of_range: frozenset[str] | None = None,
        eval_nodes: frozenset[int] = frozenset(),
        reseeds: bool = False,
        **changes: Any,
    ) -> Session:
        """Return the session in which these weights keep their type, in a mode of `in_mode`."""
        out_of_range = self.out_of_range if out_of_range is None else out_of_range
        key = (out_of_range, eval_nodes, reseeds, *changes.items())
        if key not in self._sessions:
            is_changed = eval_nodes or reseeds
            graph = (in_mode(self.model, eval_nodes, reseeds) if is_changed else self.model).graph
            for value in graph.inputs:
                if value.name in self.weights:
                    value.meta[FITS] = value.name not in out_of_range
            wide = {name.partition(":")[0] for name in out_of_range}
            for node in nodes.all_nodes(graph):
                if node.domain == DOMAIN:
                    node.metadata_props[FITS] = str(node.attributes.get_string("path") not in wide)
            part = ir.GraphView(
                [value for value in graph.inputs if value.name not in self._unread],
                graph.outputs,
                nodes=graph,
                initializers=tuple(graph.initializers.values()),
                opset_imports=graph.opset_imports,
                name=graph.name,
            )
            functions = list(self.model.functions.values())
            model = ir.Model(part, ir_version=self.model.ir_version, functions=functions)  # type: ignore[arg-type]
            self._sessions[key] = Session(model, **(self.options | changes))
        return self._sessions[key]

    def __call__(
        self,
        params: Mapping[str, Array],
        /,
        *inputs: Value,
        seed: Any = None,
        training: Any = None,
        return_statistics: bool = False,
        **named: Value,
    ) -> Any:
        """Run the model with these weights, for a tuple. Inputs go by position or by name.

        With `training=False`, nodes that were exported for training run as for inference.
        `return_statistics` gives a pair of that tuple and the new running statistics.
        """
        self._check_weights(params)
        if training is not None and "training" in self._accepted:
            named["training"], training = training, None
        eval_nodes = frozenset(() if training is None or training else self.modes.updates)
        stream = Stream.of(seed)
        # Compiled code takes its random numbers from the host, where a traced seed is unknown.
        interprets = stream.is_traced and self.options.get("compile")
        changes: dict[str, Any] = {"compile": False} if interprets else {}
        reseeds = stream.has_seed and self.modes.has_seeded_dropout
        session = self.session(None, eval_nodes, reseeds, **changes)
        feeds = {**self._constants, **self.statistics, **params, **self.feeds(inputs, named)}
        with stream.in_use():
            if not return_statistics:
                return tuple(session.run(None, feeds))
            outputs, new = self.run_with_statistics(session, feeds, eval_nodes)
        return outputs, {key: new.get(key, feeds[key]) for key in self.statistics}

    def run_with_statistics(
        self, session: Session, feeds: Mapping[str, Value], eval_nodes: frozenset[int]
    ) -> tuple[tuple[Value, ...], dict[str, Array]]:
        """Return the outputs, and the new statistics of the nodes in training mode."""
        updates, count = self.modes.pending(eval_nodes), len(self._outputs)
        results = session.run([*self._outputs, *(update.result for update in updates)], feeds)
        return tuple(results[:count]), updated(updates, results[count:], feeds)

    def feeds(self, inputs: Sequence[Value], named: Mapping[str, Value]) -> dict[str, Value]:
        expected = ", ".join(self._needed) or "none"
        order = self._needed if len(inputs) <= len(self._needed) else self._inputs
        if len(inputs) > len(order):
            raise InvalidArgumentError(
                f"got {len(inputs)} inputs, but the model has {len(order)}. Its inputs are: "
                f"{expected}."
            )
        feeds = dict(zip(order, inputs, strict=False))
        for name in named:
            if name in feeds:
                raise InvalidArgumentError(
                    f'input "{name}" is given both by position and by name. Give it once.'
                )
            if name not in self._accepted:
                raise InvalidArgumentError(
                    f'the model has no input "{name}".{did_you_mean(name, self._inputs)} Its '
                    f"inputs are: {expected}."
                )
        feeds.update(named)
        for name in self._needed:
            if name not in feeds:
                raise InvalidArgumentError(f'the input "{name}" is missing. Give: {expected}.')
        return {name: feed for name, feed in feeds.items() if name not in self._unread}

    def initial(self, weights: Mapping[str, HostArray]) -> dict[str, Array]:
        """Copies of the stored weights, in the session's backend and types."""
        session = self.session()
        backend, declared = session.backend, {info.name: info.type for info in session.get_inputs()}
        arrays = {}
        for name, weight in weights.items():
            type_ = element_type(parse_type(str(declared[name])))
            converted = convert_floats(weight, type_)
            arrays[name] = transfer.publish(backend, read_only(converted), type_)
        return arrays

    def upload(self, weight: HostArray) -> Array:
        """Return a copy of a layer's weight, in the session's backend and its own type."""
        type_ = element_type(transfer.type_of(weight))
        return transfer.publish(self.session().backend, read_only(weight), type_)

    def _check_weights(self, params: Mapping[str, Array]) -> None:
        if not isinstance(params, Mapping):
            raise InvalidArgumentError(
                f"the first argument is a {type(params).__name__}. Give the dict of parameters "
                "first, as in `fn(params, x)`."
            )
        for name in params.keys() - self.weights.keys():
            raise InvalidArgumentError(
                f'the model has no parameter "{name}".{did_you_mean(str(name), [*self.weights])} '
                "Use the keys that `to_function` returned."
            )
        for name in self.weights.keys() - params.keys() - {*self.statistics, *self._constants}:
            raise InvalidArgumentError(
                f'the parameter "{name}" is missing. Give them all; to train only some, pass '
                "`{**frozen, **trained}`."
            )


def to_function(
    model: ModelSource,
    backend: str | Backend | None = None,
    *,
    inputs: Names = None,
    outputs: Names = None,
    **options: Any,
) -> tuple[ModelFunction, dict[str, Array]]:
    """The model as a pure function `fn(params, *inputs, seed=None)`, and its float weights by name.

    Args:
        model: Anything that `Session` takes.
        backend: The library of the weights and results. With None the weights are NumPy's, and each
            call follows its arguments.
        inputs: The names of the values at which the function begins, if not the model's inputs.
        outputs: The names of those that it returns, if not the model's outputs.
        options: Those of `Session`.
    """
    options["backend"] = backend
    split = _split(model, inputs, outputs, options, with_statistics=False)
    function = _function(model, split, options)
    function.statistics = function.initial(split.statistics)
    function._constants = function.initial(split.constants)
    return function, function.initial(split.parameters)


def to_torch(
    model: ModelSource,
    *,
    inputs: Names = None,
    outputs: Names = None,
    layers: bool = False,
    **options: Any,
) -> Any:
    """The model as a `torch.nn.Module`, whose `forward` returns a tuple.

    With `layers`, it has torch's own layers at the paths of the module that was exported, and
    calls them. The other arguments are those of `to_function`.
    """
    if options.get("backend") is None and options.get("providers") is None:
        options["backend"] = "torch"
    split = _split(model, inputs, outputs, options, with_statistics=True)
    kernels, limits = options.get("kernels") or {}, options.get("limits") or Limits()
    layout = [take_layers(split, kernels, limits)] if layers else []
    function = _function(model, split, options)
    backend = function.session().backend
    if backend.make_module is None:
        raise InvalidArgumentError(
            f"`to_torch` needs a backend of torch's, but the options choose {backend}. Leave out "
            "`backend` and `providers`, or use `to_function`."
        )
    buffers = function.initial(split.statistics | split.constants)
    return backend.make_module(function, function.initial(split.parameters), buffers, *layout)


def _split(
    model: ModelSource,
    inputs: Names,
    outputs: Names,
    options: dict[str, Any],
    with_statistics: bool,
) -> Split:
    for name in options.keys() - set(_OPTIONS):
        raise InvalidArgumentError(
            f'there is no option "{name}".{did_you_mean(name, [*_OPTIONS, "inputs", "outputs"])} '
            f"Besides `inputs` and `outputs`, they are: {', '.join(_OPTIONS)}."
        )
    if options.get("float_dtype") is not None:
        options["float_dtype"] = float_type(options["float_dtype"]).numpy().name
    return split_weights(model, inputs, outputs, options, with_statistics)


def _function(model: ModelSource, split: Split, options: Mapping[str, Any]) -> ModelFunction:
    function = ModelFunction(split.model, list(split.weights()), options)
    if options.get("float_dtype") is not None:
        weights = split.weights().items()
        function.out_of_range = function.find_out_of_range(weights, options["float_dtype"])
    with naming_file(model):
        function.session()
    return function
