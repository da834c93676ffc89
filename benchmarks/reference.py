"""What it costs to make an evaluator of one small node and run it, beside onnx.reference.

python -m benchmarks.reference            # Python calls, and times
python -m benchmarks.reference --calls    # Only the calls, which do not depend on the load
"""

import argparse
import itertools
import sys
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx.reference
from onnx import TensorProto, helper, numpy_helper

import onnx_aa as aa

X = np.ones((2, 3), np.float32)
Job = tuple[Any, dict[str, Any]]


def node(op_type: str, *inputs: Any, **attributes: Any) -> Job:
    feeds = {f"x{index}": x for index, x in enumerate(inputs)}
    return helper.make_node(op_type, list(feeds), ["y"], **attributes), feeds


def as_model(job: Job) -> Job:
    """As a constant folder makes it: the inputs are weights."""
    weights = [numpy_helper.from_array(x, name) for name, x in job[1].items()]
    graph = helper.make_graph(
        [job[0]], "g", [], [helper.make_empty_tensor_value_info("y")], weights
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), {}


def jobs(count: int) -> dict[str, list[Job]]:
    """For each kind, so many evaluations."""
    same = {
        "Add": node("Add", X, X),
        "Cast": node("Cast", X, to=TensorProto.INT64),
        "Concat": node("Concat", X, X, axis=0),
        "Gather": node("Gather", np.int64([2, 3, 4]), np.int64([1])),
        "Reshape": node("Reshape", X, np.int64([3, 2])),
        "Shape": node("Shape", X),
        "Slice": node("Slice", X, np.int64([0]), np.int64([1])),
        "Transpose": node("Transpose", X, perm=[1, 0]),
        "Unsqueeze": node("Unsqueeze", X, np.int64([0])),
        "Add, in a model": as_model(node("Add", X, X)),
    }
    numbers = range(1, count + 1)
    return {
        **{name: [job] * count for name, job in same.items()},
        "Add, a new shape each time": [node("Add", *np.ones((2, n), "f")) for n in numbers],
        "Constant, a new value each time": [node("Constant", value_int=n) for n in numbers],
        "LeakyRelu, a new alpha each time": [node("LeakyRelu", X, alpha=1 / n) for n in numbers],
    }


def evaluating(evaluator: type, queue: Iterator[Job]) -> Callable[[], None]:
    def evaluate() -> None:
        proto, feeds = next(queue)
        evaluator(proto).run(None, feeds)

    evaluate()  # The first call of an operator imports and resolves it.
    return evaluate


def count_calls(function: Callable[[], None]) -> int:
    """Of functions in Python and in C."""
    counter = itertools.count()
    sys.setprofile(lambda frame, event, _: event.endswith("call") and next(counter))
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(counter)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", action="store_true")
    is_timed = not parser.parse_args().calls
    print("| node | onnx_aa | onnx.reference |\n|---|---|---|")
    for name, queue in jobs(1002).items():
        cells = []
        for evaluator in (aa.ReferenceEvaluator, onnx.reference.ReferenceEvaluator):
            evaluate = evaluating(evaluator, iter(queue))
            cells.append(f"{count_calls(evaluate)} calls")
            if is_timed:
                cells[-1] += f", {min(timeit.repeat(evaluate, number=200, repeat=5)) * 5e3:.1f} µs"
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
