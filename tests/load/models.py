"""Small models and files that these tests start from."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support import parse

X = np.array([[1, 2], [3, 4]], np.float32)
W = np.array([10, 20], np.float32)
Y = (X + W) * W
HEADER = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>\n'
AFFINE = """
affine (float[N, 2] x) => (float[N, 2] y) <float[2] w = {10, 20}> {
    sum = Add(x, w)
    y = Mul(sum, w)
}
"""


def affine():
    """Gives `Y` for `X`."""
    return parse(AFFINE)


def function(signature, body, opset=21):
    return (
        f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]> {signature} {{ {body} }}\n'
    )


def with_functions(body, *functions):
    return parse(f"{HEADER} g (float[N, 2] x) => (float[N, 2] y) {{ {body} }}" + "".join(functions))


def refer_to_file(tensor, location, **entries):
    """Make a tensor external, without writing anything."""
    for field in ("raw_data", "float_data", "external_data"):
        tensor.ClearField(field)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))


def write(model, path):
    """Unlike `onnx.save`, this leaves external tensors as they are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def write_external(folder, location="w.bin", **entries):
    """The affine model, with its weight at a location that the caller fills."""
    model = affine()
    refer_to_file(model.graph.initializer[0], location, **entries)
    return write(model, folder / "model.onnx")


def returning(weight):
    """A model whose output is its one weight, an array or a proto."""
    model = parse("g () => (w) {}")
    is_array = isinstance(weight, np.ndarray)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w") if is_array else weight)
    return model


def nested(op_type, depth):
    """If or Loop nodes within each other. The innermost doubles x."""
    model = parse("""
        g (float[N, 2] x) => (float[N, 2] y0) <bool go = {1}, int64 once = {1}> {}
    """)
    graph = model.graph
    for level in range(depth):
        inner = f"y{level + 1}"
        if op_type == "If":
            node = graph.node.add(op_type="If", input=["go"], output=[f"y{level}"])
            other = node.attribute.add(name="else_branch", type=onnx.AttributeProto.GRAPH).g
            other.output.add(name="x")
            graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        else:
            node = graph.node.add(op_type="Loop", input=["once", "go", "x"], output=[f"y{level}"])
            graph = node.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
            for name in ("trip", "again", "state"):
                graph.input.add(name=f"{name}{level}")
            graph.output.add(name=f"again{level}")
        graph.output.add(name=inner)
    graph.node.add(op_type="Add", input=["x", "x"], output=[f"y{depth}"])
    return model
