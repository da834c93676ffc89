"""Makes one random call of a primitive or an operator, through a form and by its definition."""

from dataclasses import dataclass
from functools import partial
from math import prod
from types import SimpleNamespace
from unittest.mock import patch

import ml_dtypes
import numpy as np

import onnx_aa as aa
from onnx_aa.core import transfer
from onnx_aa.core.context import Context
from onnx_aa.core.overrides import PRIMITIVES, RESCUES, TUNED
from onnx_aa.core.run import running
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.binder import Call, bind
from tests.support import assert_matches

WIDE = (np.float32, np.float32, np.float32, np.float64)
FLOATS = (*WIDE, np.float32, np.float16, ml_dtypes.bfloat16)
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 2**-9, "bfloat16": 2**-6}
"""Relative and absolute. Operands are scaled so that results are near 1."""

SWEEPS = {}


def sweep(*names, exact=False, traced=None):
    """Register what draws arguments for these primitives or operators, as in "ai.onnx.ml.Scaler".

    An operator takes its attributes, `opset` and `outputs`. `traced` ones need JAX's `jit`, and
    it is False for one that is never traced, because its result's size depends on data.
    """

    def register(draw):
        SWEEPS.update({name: Sweep(name, draw, exact, traced) for name in names})
        return draw

    return register


class Weight(np.ndarray):
    """An array that is passed as a model's constant, which a backend may pack."""


class Draw:
    def __init__(self, name, seed):
        self.name, self.rng = name, np.random.default_rng([seed, *name.encode()])

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share=0.5):
        return bool(self.rng.random() < share)

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def size(self, most):
        """Often thin, and often next to a multiple of a vector's length."""
        edge = min(self.pick(8, 16, 32, 64, 128) + self.integer(-1, 1), most)
        return self.pick(1, min(2, most), edge, self.integer(1, most), most)

    def shape(self, elements=70_000, ranks=(1, 2, 3, 4)):
        sizes = [self.size(40) for _ in range(self.pick(*ranks) - 1)]
        rest = max(elements // prod(sizes), 1)
        sizes.insert(self.integer(0, len(sizes)), self.pick(self.size(rest), rest))
        return tuple(sizes)

    def floats(self, shape, dtype, scale=1.0, special=False):
        x = np.asarray(self.rng.standard_normal(shape) * scale)
        if special and self.chance():
            for value in self.rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], 4):
                x.flat[self.rng.integers(x.size)] = value
        return x.astype(dtype)

    def integers(self, shape, dtype, low=None, high=None):
        info = np.iinfo(dtype)
        low, high = info.min if low is None else low, info.max if high is None else high
        return np.asarray(self.rng.integers(low, high, shape, dtype, endpoint=True))

    def weight(self, array):
        return array.view(Weight) if self.chance(0.7) else array

    def maybe(self, value):
        return value if self.chance() else None


@dataclass
class Sweep:
    name: str
    draw: object
    exact: bool
    traced: bool | None

    def agrees(self, library, seed, form=None):
        """Whether a form, or else the library's own, took this seed's call. Then it is checked."""
        d = Draw(self.name, seed)
        call = self.draw(d)
        originals, placed = [], []

        def place(array):
            originals.append(array)
            placed.append(_place(library, d, array))
            return placed[-1]

        arguments = _map(place, call)
        form = form or library.backend.overrides[self.name]
        native = partial(_run, self.name, library.backend, form)
        described = f"seed {seed}: {_map(lambda x: f'{x.dtype}{list(x.shape)}', call)}"
        try:
            with np.errstate(all="ignore"):
                may_trace = library.name == "jax" and self.name in PRIMITIVES
                if may_trace and (d.chance(0.3) if self.traced is None else self.traced):
                    found = _compiled(native, arguments, originals, placed)
                else:
                    found = native(*arguments)
                if found is NotImplemented:
                    return False
                self._compare(found, _map(np.array, call))
            assert_matches(placed, list(map(np.asarray, originals)), rtol=0, atol=0)
        except Exception as error:
            error.add_note(described)
            raise
        return True

    def _compare(self, found, call):
        # On NumPy, so that a fault of the library cannot be on both sides.
        expected = _run(self.name, aa.get_backend("numpy").definitions, None, *call)
        for y, right in zip(_leaves(found), _leaves(expected), strict=True):
            tolerance = 0 if self.exact else TOLERANCES.get(right.dtype.name, 0)
            y = np.asarray(aa.to_numpy(y))
            if self.name == "top_k":  # Indices may have either width.
                y = y.astype(right.dtype)
            assert_matches(y, right, rtol=tolerance, atol=tolerance)


def _run(name, backend, form, positional, keywords):
    """A primitive or an operator through one form, which may decline, or else by its definition."""
    if name in PRIMITIVES:
        return (form or PRIMITIVES[name])(Context(backend, aa.Limits()), *positional, **keywords)
    attributes, (domain, _, op_type) = dict(keywords), name.rpartition(".")
    opset = attributes.pop("opset", None) or registry.newest_opset(domain)
    operator, outputs = registry.resolve(op_type, domain, opset), attributes.pop("outputs", None)
    types = [None if x is None else transfer.type_of(x) for x in positional]
    answers = []

    def watched(*args, **kwargs):
        answers.append(form(*args, **kwargs))
        return answers[-1]

    alone = {operator.kernel.function: [watched]} if form else {}
    with patch.dict(TUNED, alone), patch.dict(RESCUES, dict.fromkeys(alone, ())):
        bound = bind(Call(operator, types, attributes, outputs), backend, aa.Limits())
    results = list(bound.run(*bound.place(backend, positional)))
    return NotImplemented if form and all(y is NotImplemented for y in answers) else results


def _place(library, d, array):
    """The same values on the device: a constant, or laid out in some other order, or with gaps."""
    backend = library.backend
    if isinstance(array, Weight):
        return backend.upload_constant(np.array(array, order=d.pick("C", "C", "F")))
    if library.name == "jax" or not array.ndim or d.chance(0.3):
        return backend.upload(np.array(array))
    channels_last = [0, *range(2, array.ndim), 1][: array.ndim]
    order = d.pick(channels_last, d.rng.permutation(array.ndim).tolist())
    stored, axis = np.ascontiguousarray(array.transpose(order)), d.integer(0, array.ndim - 1)
    if d.chance(0.4):
        x = backend.upload(stored.repeat(2, axis))[(*[slice(None)] * axis, slice(1, None, 2))]
    else:
        x = backend.upload(stored.copy())
    return backend.xp.permute_dims(x, tuple(np.argsort(order).tolist()))


def _compiled(native, arguments, originals, placed):
    """As in a session that compiles: weights are captured, and all else is traced."""
    import jax

    fed = [x for x, array in zip(placed, originals, strict=True) if not isinstance(array, Weight)]

    def run(*tracers):
        by_id = dict(zip(map(id, fed), tracers, strict=True))
        y = native(*_map(lambda x: by_id.get(id(x), x), arguments))
        return None if y is NotImplemented else _leaves(y)  # `jit` makes arrays of numbers.

    with running(recording=SimpleNamespace(unrolls=False), flags=[]):
        y = jax.jit(run)(*fed)
    return NotImplemented if y is None else y


def _map(function, value):
    if type(value) in (list, tuple):
        return type(value)(_map(function, item) for item in value)
    if type(value) is dict:
        return {key: _map(function, item) for key, item in value.items()}
    return function(value) if hasattr(value, "shape") else value


def _leaves(value):
    leaves = []
    _map(leaves.append, tuple(value) if isinstance(value, tuple) else value)
    return leaves
