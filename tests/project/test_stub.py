"""The stub from which editors complete `ops.*`."""

import ast

from onnx_aa import ops
from onnx_aa.dispatch.registry import operator_names
from scripts import ops_stub


def test_stub_is_current():
    stub = ops_stub.STUB.read_text(encoding="utf-8")
    assert stub == ops_stub.render(), "run `python -m scripts.ops_stub`"


def test_stub_and_dir_offer_every_operator_with_its_names():
    tree = ast.parse(ops_stub.STUB.read_text(encoding="utf-8"))
    functions = {node.name: node.args for node in tree.body if isinstance(node, ast.FunctionDef)}
    assert set(operator_names("")) <= functions.keys() & set(dir(ops))
    assert [argument.arg for argument in functions["Conv"].args] == ["X", "W", "B"]
    assert "strides" in [argument.arg for argument in functions["Conv"].kwonlyargs]
    assert "Scaler" in dir(ops.ml)
