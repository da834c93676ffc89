"""Models: loading, rewriting, lowering to bound steps, and the run loop."""

from onnx_aa.dispatcher.eager_call import EagerCall
from onnx_aa.graph.lower import lower_eager_body

EagerCall.lower_graph = staticmethod(lower_eager_body)
