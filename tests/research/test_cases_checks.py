"""Each check of `check_operator`, and the differential search, finds a planted fault."""

import numpy as np
import onnx
import pytest
from onnx.defs import OpSchema

import onnx_aa as aa
from onnx_aa.testing import check_operator
from scripts.differential.__main__ import main as search
from scripts.differential.outside import CrashError, Outside


def same_as_input(context):
    context.set_output_type(0, context.get_input_type(0))


@pytest.fixture
def draft():
    """Registers `draft.Twice`, with a kernel and perhaps a shape inference."""
    registrations = []

    def register(kernel, *, inference=None):
        schema = OpSchema(
            "Twice",
            "draft",
            1,
            inputs=[OpSchema.FormalParameter("X", "T")],
            outputs=[OpSchema.FormalParameter("Y", "T")],
            type_constraints=[("T", ["tensor(float)", "tensor(double)"], "")],
        )
        if inference:
            schema.set_type_and_shape_inference_function(inference)
        onnx.defs.register_schema(schema)
        registrations.append(aa.register_kernel("Twice", kernel, domain="draft"))

    yield register
    registrations.pop().undo()
    onnx.defs.deregister_schema("Twice", 1, "draft")


@pytest.mark.parametrize("op", ["Softmax", "Pow", "Where"])
def test_sound_operator_passes(library, op):
    check_operator(op, count=3, backends=[library.backend])


@pytest.mark.parametrize("dtype", ["uint64", "string"])
def test_batched_scan_takes_types_that_a_library_lacks(library, dtype):
    check_operator("Scan", 8, [dtype], count=1, backends=[library.backend])


@pytest.mark.x32
@pytest.mark.only("jax")
def test_narrowed_types_are_no_fault(library):
    check_operator("ArgMax", dtypes=["float64"], count=3, backends=[library.backend])


def test_sound_draft_passes(draft):
    draft(lambda ctx, x: x * 2, inference=same_as_input)
    check_operator("draft.Twice", backends=["numpy"])


def test_kernel_that_differs_from_the_function_body_fails():
    with aa.register_kernel("Softsign", lambda ctx, x: 1.01 * x / (1 + abs(x))):
        pattern = r"test_Softsign_opset22_seed0_\d+, .*\n  the function body: output 0 differs"
        with pytest.raises(AssertionError, match=pattern):
            check_operator("Softsign", dtypes=["float32"], backends=["numpy"])


def test_kernel_that_differs_from_shape_inference_fails(draft):
    draft(lambda ctx, x: x[None], inference=same_as_input)
    with pytest.raises(AssertionError, match=r"inference: .* as float\[3\], but is float\[1, 3\]"):
        check_operator("draft.Twice", backends=["numpy"], examples=[{"X": np.ones(3, "f")}])


@pytest.mark.only("torch", "jax", "strict")
def test_kernel_that_differs_between_libraries_fails(library, draft):
    draft(lambda ctx, x: x * (2 if isinstance(x, np.ndarray) else 3))
    with pytest.raises(AssertionError, match=f"{library.name}.*: output 0 differs"):
        check_operator("draft.Twice", count=3, backends=[library.backend])


def test_native_primitive_that_differs_fails():
    def kernel(ctx, x, *, axis):
        is_portable = next(calls) % 3 != 1  # The case, then the native run, then the portable one.
        return ctx.primitives.softmax(x, axis=axis) * (1 if is_portable else 2)

    calls = iter(range(9))
    with aa.register_kernel("Softmax", kernel), pytest.raises(AssertionError) as failure:
        check_operator("Softmax", backends=["numpy"], examples=[{"input": np.ones(2, "f")}])
    assert "1.0, not 0.5" in str(failure.value)
    assert "portable" not in str(failure.value)


def test_search_fails_on_a_fault_that_only_outside_engines_can_see(capsys):
    arguments = ["Tanh", "--backends", "numpy"]
    assert search(arguments) == 0
    with aa.register_kernel("Tanh", lambda ctx, x: 1.01 * ctx.xp.tanh(x)):
        assert search(arguments) == 1
    assert "onnxruntime: output 0 differs" in capsys.readouterr().out


def test_search_outlives_an_engine_that_does_not_answer(monkeypatch):
    case, outside = next(aa.testing.cases("Relu", dtypes=["float32"])), Outside()
    with monkeypatch.context() as patch, pytest.raises(CrashError):
        patch.setattr("scripts.differential.outside.PATIENCE", 0)
        outside.run("onnxruntime", case.model, case.feeds)
    assert outside.run("onnxruntime", case.model, case.feeds)
    outside.close()
