"""Script functions. onnxscript reads their source, so they need a module."""

from onnxscript import FLOAT, graph, script
from onnxscript import opset21 as op


@script()
def scaled(x, gain: float = 2.0):
    return op.Relu(x) * gain


@script()
def layer(x):
    weights = op.Constant(value_floats=[1.0, 2.0, 3.0, 4.0])
    y, _mean, _spread = op.LayerNormalization(scaled(x) + 1, weights)
    return op.Reshape(y @ op.Transpose(x), [-1])


@script()
def indexing(x):
    rows = op.Shape(x)[0]
    return x[1, 1:3] + x[rows - 1][:2] + x[0, 0]


@script()
def branches(x):
    for _ in range(3):
        if op.ReduceSum(x, keepdims=0) > 0.0:  # noqa: SIM108 - A script has no ternary.
            x = x - 1.0
        else:
            x = x * -2.0
    return x


@script()
def sequences(x):
    a, b = op.Split(x, num_outputs=2, axis=1)
    return op.ConcatFromSequence(op.SequenceInsert(op.SequenceConstruct(b), a), axis=0)


@script()
def running_sum(x):
    @graph()
    def step(total: FLOAT[4], row: FLOAT[4]):
        total_after = total + row
        return total_after, op.Identity(total_after)

    zeros = op.Constant(value_floats=[0.0, 0.0, 0.0, 0.0])
    _last, sums = op.Scan(zeros, x, body=step, num_scan_inputs=1)
    return sums
