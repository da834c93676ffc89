"""Time `ops.Add` on 2 x 2 NumPy arrays, beside a prepared one-node model on onnxruntime."""

from timeit import Timer

import numpy as np
import onnx.parser
import onnxruntime

from benchmarks.tables import print_header, print_row
from onnx_aa import ops
from onnx_aa.research.profile import ROUNDS, interleave

CALLS = 1000
MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
add (float[2, 2] a, float[2, 2] b) => (float[2, 2] y) { y = Add(a, b) }
"""


def main() -> None:
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
    a, b = np.ones((2, 2, 2), dtype=np.float32)
    feeds = {"a": a, "b": b}
    theirs, ours = Timer(lambda: session.run(None, feeds)), Timer(lambda: ops.Add(a, b))
    runs = {"onnxruntime": lambda: theirs.timeit(CALLS), "ops.Add": lambda: ours.timeit(CALLS)}
    seconds = interleave(runs, ROUNDS)
    print_header(["call", "time (µs)", "over onnxruntime"])
    for name, time in seconds.items():
        print_row([name, f"{time / CALLS * 1e6:.2f}", f"{time / seconds['onnxruntime']:.2f}"])


if __name__ == "__main__":
    main()
