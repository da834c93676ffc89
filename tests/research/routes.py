"""The ways in which a model can be run. Each checks a generated graph against the definitions.

A route raises `NotApplicable` for a graph that the manual says it does not take.
"""

import pickle
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.printer

import onnx_aa as aa
from onnx_aa.research.comparison.distance import relative_error
from onnx_aa.research.comparison.judge import RoundingNoise
from onnx_aa.research.generation.graphs import with_feeds
from onnx_aa.research.gradient_check import gradient_errors
from onnx_aa.research.operator_check import difference
from onnx_aa.research.watch import Watcher

ROUTES = {}
EVERY = ("numpy", "strict", "torch", "jax")


class NotApplicable(Exception):
    pass


def route(*libraries):
    def register(function):
        ROUTES[function.__name__] = function, libraries
        return function

    return register


def check(case, outputs):
    found = difference(
        case, aa.to_numpy([y.detach() if hasattr(y, "detach") else y for y in outputs])
    )
    assert found is None, found


def narrowed(case, library):
    """JAX gives 32-bit integers unless x64 is on."""
    if not library.backend.narrowed:
        return case
    outputs = [y.astype(np.int32) if y.dtype == np.int64 else y for y in case.outputs]
    return replace(case, outputs=outputs)


def resized(case, sizes=((2, 4), (5, 13), (1, 1), (3, 7))):
    rng = np.random.RandomState(0)
    others = (with_feeds(case.model, {"N": n, "L": length}, rng) for n, length in sizes)
    return [other for other in others if other]


def inputs(case, library):
    return [library.array(x) for x in case.feeds.values()]


def dimensions(case):
    for declared in case.model.graph.input:
        yield [d.dim_param or d.dim_value for d in declared.type.tensor_type.shape.dim]


@route(*EVERY)
def optimised(case, library):
    check(narrowed(case, library), library.run_model(case.model, case.feeds))


@route("numpy", "torch")
def at_changing_sizes(case, library):
    """The last is large enough for the forms that only large tensors take."""
    session = library.session(case.model)
    for other in [case, *resized(case, [(1, 1), (5, 13), (9, 70)]), case]:
        check(other, session.run(None, other.feeds))


@route("torch", "jax")
def compiled(case, library):
    check(narrowed(case, library), library.run_model(case.model, case.feeds, compile=True))


@route("torch", "jax")
def compiled_at_changing_sizes(case, library):
    session = library.session(case.model, compile=True)
    for other in [case, *resized(case), case]:
        check(narrowed(other, library), session.run(None, other.feeds))


@route("torch", "jax")
def exported(case, library):
    check(narrowed(case, library), _export(case, library, False)(*inputs(case, library)))


@route("torch", "jax")
def exported_with_symbolic_sizes(case, library):
    example, *others = resized(case, [(3, 7), (5, 13), (4, 9)]) or [None]
    if example is None:
        raise NotApplicable
    program = _export(example, library, True)
    for other in [example, *others]:
        check(narrowed(other, library), program(*inputs(other, library)))


def _export(case, library, is_symbolic):
    example = inputs(case, library)
    if library.name == "torch":
        import torch

        free = torch.export.Dim.AUTO
        shapes = [{i: free for i, d in enumerate(x) if d in ("N", "L")} for x in dimensions(case)]
        dynamic = (tuple(shapes),) if is_symbolic else None
        module = aa.to_torch(case.model).eval()
        return torch.export.export(module, tuple(example), dynamic_shapes=dynamic).module()

    import jax

    fn, params = aa.to_function(case.model, backend="jax")
    if is_symbolic:
        free = sorted({d for x in dimensions(case) for d in x if isinstance(d, str)})
        least = [f"{d} >= {7 if d == 'L' else 3}" for d in free]
        sizes = jax.export.symbolic_shape(", ".join(free), constraints=least)
        named = dict(zip(free, sizes, strict=True))
        shapes = [[named.get(d, d) for d in x] for x in dimensions(case)]
        example = [jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(shapes, example, strict=True)]
    program = jax.export.export(jax.jit(fn))(params, *example)
    return lambda *arrays: program.call(params, *arrays)


@route("torch")
def with_layers(case, library):
    module = aa.to_torch(case.model, layers=True).eval()
    check(case, module(*inputs(case, library)))
    check(case, pickle.loads(pickle.dumps(module))(*inputs(case, library)))


@route("torch")
def saved_and_loaded(case, library):
    """After the weights have changed, the file computes what the module does."""
    import torch

    for layers in (False, True):
        module = aa.to_torch(case.model, layers=layers).eval()
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            aa.save(case.model, module, path := Path(folder, "same.onnx"))
            check(case, aa.Session(path).run(None, case.feeds))
            for index, weight in enumerate(p for p in module.parameters() if p.requires_grad):
                weight.mul_(1.01 + index / 100)
            aa.save(case.model, module, path)
            sizes = {"N": 2, "L": 5}
            if changed := with_feeds(onnx.load(path), sizes, np.random.RandomState(0)):
                check(changed, module(*inputs(changed, library)))
    check(case, pickle.loads(pickle.dumps(library.session(case.model))).run(None, case.feeds))


@route("numpy", "torch")
def in_float64(case, library):
    outputs = library.run_model(case.model, case.feeds, float_dtype="float64")
    check(case, [y.astype(np.float32) if y.dtype == np.float64 else y for y in outputs])


@route("numpy", "torch", "jax")
def in_halves(case, library):
    """An output may stray a few times as far as noise of the type's step takes it."""
    exact = aa.Session(case.model, "numpy", optimize=False)
    for name, eps in [("float16", 2**-10), ("bfloat16", 2**-7)]:
        outputs = library.run_model(case.model, case.feeds, float_dtype=name)
        with np.errstate(all="ignore"):
            noisy = [
                Watcher(exact, RoundingNoise(t, 2 * eps).compute).run(case.feeds) for t in range(8)
            ]
        for index, (y, expected) in enumerate(zip(outputs, case.outputs, strict=True)):
            assert y.shape == expected.shape
            if (
                expected.dtype == np.float32
                and 1e-3 < np.abs(expected).max() < 1e4
                and not _has_steps(case)
            ):
                assert y.dtype.name == name
                allowed = 4 * max(eps, *(relative_error(run[index], expected) for run in noisy))
                error = relative_error(y, expected)
                assert error <= allowed, f"output {index} in {name} errs by {error:.1e}"


def _has_steps(case):
    """A half may round a feed across a step, which no noise on later nodes shows."""
    steps = """Floor Ceil Round Sign Cast ThresholdedRelu Greater Less GreaterOrEqual LessOrEqual
        Equal ArgMax ArgMin TopK Hardmax QuantizeLinear DynamicQuantizeLinear"""
    return any(f"= {op}" in _text(case) for op in steps.split())


def _text(case):
    return onnx.printer.to_text(case.model)


@route("torch", "jax")
def differentiated(case, library):
    errors = gradient_errors(case, library.backend)
    if errors is None:
        raise NotApplicable
    assert not errors, errors


@route("torch")
def on_a_simulated_gpu(case, library):
    from tests.backends.devices.simulated import Cuda, plugged_in

    with plugged_in(Cuda()):
        outputs = aa.Session(case.model, "torch", "cuda", fallback="allow").run(None, case.feeds)
        check(case, outputs)
