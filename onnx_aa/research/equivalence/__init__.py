"""`aa.equivalent`: whether two models compute the same, by testing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnx_aa import load
from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.limits import Limits
from onnx_aa.core.output import plain
from onnx_aa.core.value_types import Value
from onnx_aa.load import nodes
from onnx_aa.research.comparison import distance
from onnx_aa.research.equivalence.inputs import Inputs, constants_of
from onnx_aa.research.equivalence.pair import Pair, Side
from onnx_aa.research.watch import Feeds, host_feeds, searching

_FEWEST_TRIALS, _MOST_TRIALS, _WORK = 30, 400, 10**7
_SHOWN = 12


@dataclass(frozen=True, eq=False, repr=False)
class Equivalence:
    """What `aa.equivalent` found. It is true if no input told the models apart."""

    trials: int
    """On how many inputs the models were compared."""
    counterexample: dict[str, Value] | None = None
    """Feeds of the first model on which they differ."""
    difference: str | None = None
    """How an output differs there."""
    first_difference: str | None = None
    """The same for the earliest pair of corresponding values that differ."""

    def __bool__(self) -> bool:
        return self.counterexample is None

    def __repr__(self) -> str:
        if self.counterexample is None:
            return (
                f"No difference beyond rounding on {self.trials:,} inputs. This is a test, and no "
                "proof: other inputs may tell the models apart."
            )
        lines = [f"The models differ: {self.difference}."]
        lines += [f"They first part where {self.first_difference}."] * bool(self.first_difference)
        for name, x in self.counterexample.items():
            is_small = isinstance(x, np.ndarray) and x.size <= _SHOWN
            lines.append(f"  {name} = {distance.form(x)} {x.tolist() if is_small else ''}".rstrip())
        return "\n".join(map(plain, lines))


def equivalent(
    model_a: load.ModelSource,
    model_b: load.ModelSource,
    feeds: Feeds | None = None,
    seed: int = 0,
    *,
    limits: Limits | None = None,
    progress: bool = True,
) -> Equivalence:
    """Test whether two models compute the same, on inputs that are made to tell them apart.

    Inputs that `model_a` refuses do not count. A true result is no proof.

    Args:
        feeds: A sample for `model_a`, which shows what ids, masks and sizes are valid.
        seed: Another seed tries other inputs.
        limits: By default, an input is passed over if it needs a tensor past 256 MiB that is larger
            than every weight, or more than 10,000 trips of a loop.
        progress: Whether a long run shows on stderr how far it has come.
    """
    if not isinstance(seed, int) or seed < 0:
        raise InvalidArgumentError(f"seed is {seed!r}. Give an integer of at least 0.")
    a, b = (Side(model, limits) for model in (model_a, model_b))
    pair, graph = Pair(a, b), a.model.graph
    sample = {} if feeds is None else host_feeds(graph, feeds)
    fed = [value for value in graph.inputs if value.name in sample or not value.is_initializer()]
    inputs = Inputs(fed, sample, constants_of([graph, b.model.graph]), seed)
    fixed = sum(
        np.prod([n for n in shape if isinstance(n, int)]) for shape in inputs.shapes.values()
    )
    work = 1000 * sum(1 for _ in nodes.all_nodes(graph)) + 10 * fixed + 1
    wanted = int(np.clip(_WORK // work, _FEWEST_TRIALS, _MOST_TRIALS)) if fed else 1
    trials, refusal = 0, None
    with searching("Testing", progress) as show:
        for trial in range(wanted + bool(sample)):
            show(f"input {trial + 1:,} of {wanted + bool(sample):,}")
            for tried in inputs.candidates(trial) if trial < wanted else [sample]:
                try:
                    found = pair.difference(tried)
                except Error as error:
                    refusal = error
                    continue
                trials += 1
                if found:
                    show("making a counterexample smaller")
                    small = _shrunk(tried, partial(_simpler, inputs.shapes), pair.difference)
                    return Equivalence(
                        trials, small, pair.difference(small), pair.first_difference(small)
                    )
                break
    if not trials:
        raise InvalidArgumentError(
            f"the first model refused every input that was tried. Give `feeds` that it takes. The "
            f"last refusal was: {refusal}"
        ) from refusal
    return Equivalence(trials)


def _shrunk(
    feeds: dict[str, Value],
    simpler: Callable[[dict[str, Value]], Iterator[dict[str, Value]]],
    differs: Callable[[Feeds], object],
) -> dict[str, Value]:
    for other in simpler(feeds):
        with suppress(Error):
            if differs(other):
                return _shrunk(other, simpler, differs)
    return feeds


def _simpler(
    shapes: Mapping[str, Sequence[int | str]], feeds: dict[str, Value]
) -> Iterator[dict[str, Value]]:
    """The feeds with a free dimension halved, and then with fewer digits."""
    axes: dict[str, list[tuple[str, int]]] = {}
    for name, shape in shapes.items():
        for axis, dimension in enumerate(shape):
            if isinstance(dimension, str) and feeds[name].shape[axis] > 1:
                axes.setdefault(dimension, []).append((name, axis))
    for places in axes.values():
        # The second half of a mask may hide everything.
        for half in range(2 if all(map(distance.is_float, feeds.values())) else 1):
            cut = dict(feeds)
            for name, axis in places:
                cut[name] = np.array_split(cut[name], 2, axis)[half].copy()
            yield cut
    for digits in (0, 2):
        floats = {name: x for name, x in feeds.items() if distance.is_float(x)}
        rounded = {
            name: np.asarray(x.astype(float).round(digits), x.dtype) for name, x in floats.items()
        }
        if not distance.is_identical(list(rounded.values()), list(floats.values())):
            yield feeds | rounded
