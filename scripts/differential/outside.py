"""Runs outside engines and tools in a process of their own: they may crash or hang."""

import multiprocessing
import warnings
from functools import cache

import numpy as np
import onnx
import onnx.parser
import onnx.reference
import onnxruntime
from onnx import helper, numpy_helper

PATIENCE = 30
"""Seconds for one tiny model, on a machine that may be busy."""


class RefusalError(Exception):
    """The engine raised an exception of its own."""


class CrashError(Exception):
    """The engine took its process down, or never answered."""


def on_reference(model, feeds):
    outputs = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    return [np.asarray(x) if isinstance(x, np.generic) else x for x in outputs]


def on_onnxruntime(model, feeds):
    # Its Python interface takes no ml_dtypes arrays, so those become constants.
    for declared in list(model.graph.input):
        feed = feeds[declared.name]
        if isinstance(feed, np.ndarray) and feed.dtype.isbuiltin == 2:
            model.graph.initializer.append(
                numpy_helper.from_array(feeds.pop(declared.name), declared.name)
            )
            model.graph.input.remove(declared)
    for output in model.graph.output:
        element = output.type.tensor_type.elem_type
        if element and helper.tensor_dtype_to_np_dtype(element).isbuiltin == 2:
            raise NotImplementedError("its Python interface cannot return this type")
    model.ir_version = max(model.ir_version, 4)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=0)
    return session.run(None, feeds)


def saturates(inputs):
    """Whether these hold large int8 weights, and onnxruntime adds such products in int16 here."""
    weights = [x for name, x in inputs.items() if name in ("B", "b", "w") and x.dtype == np.int8]
    return any(np.any(abs(x.astype(int)) > 64) for x in weights) and _adds_pairs_in_int16()


@cache
def _adds_pairs_in_int16():
    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["": 10]>
        g (uint8[4, 4] a, int8[4, 4] b) => (int32[4, 4] y) { y = MatMulInteger(a, b) }
    """)
    feeds = {"a": np.full((4, 4), 255, np.uint8), "b": np.full((4, 4), 127, np.int8)}
    return on_onnxruntime(model, feeds)[0][0, 0] != 4 * 255 * 127


ENGINES = {"onnxruntime": on_onnxruntime, "onnx.reference": on_reference}


def _serve(connection):
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    while True:
        try:
            engine, model, feeds = connection.recv()
        except EOFError:
            return
        try:
            connection.send(ENGINES.get(engine, engine)(model, feeds))
        except Exception as error:
            connection.send(RefusalError(f"{type(error).__name__}: {error}"))


class Outside:
    def __init__(self):
        self._process = None

    def run(self, engine, model, feeds):
        """`engine` is a name in ENGINES, or a function."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        self._connection.send((engine, model, feeds))
        try:
            if not self._connection.poll(PATIENCE):
                raise EOFError
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise CrashError from None
        if isinstance(answer, RefusalError):
            raise answer
        return answer

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None
