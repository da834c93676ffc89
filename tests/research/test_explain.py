"""`onnx-aa explain`."""

import re
from itertools import pairwise

import pytest

import onnx_aa as aa
from onnx_aa.cli import main
from onnx_aa.dispatch.operator import qualified_name
from onnx_aa.dispatch.registry import resolve
from onnx_aa.kernels._kernel import KERNELS
from onnx_aa.research.explain import (
    _version_notes,
    all_schemas,
    changes,
    explain,
    in_words,
    known_operators,
    primitives_of,
)


def section(text, name):
    body = re.search(rf"^{name}\n(.*?)(?=^\w|\Z)", text, re.MULTILINE | re.DOTALL)[1]
    return " ".join(body.split())


def test_softmax_at_an_old_opset(capsys):
    assert main(["explain", "Softmax", "--opset", "12", "--on", "numpy"]) == 0
    text = capsys.readouterr().out
    assert "Softmax(input) -> output" in section(text, "Signature")
    assert "attribute axis: int, default 1" in section(text, "Signature")
    assert "> 11 axis may be negative" in section(text, "Versions")
    assert "13 it works along axis alone; before, all axes" in section(text, "Versions")
    assert "axis (int, default 1) becomes (int, default -1)" in section(text, "Versions")
    assert "input, output may now be bfloat16" in section(text, "Versions")
    assert "We return: [[[0.25, 0.25], [0.25, 0.25]]]" in section(text, "Choices")
    assert "def softmax_1(" in section(text, "Source")
    assert "def _on_flattened(" in section(text, "Source")
    assert "exp(x) / sum(exp(x))" in section(text, "Formula")
    assert "weights / xp.sum(weights" in section(text, "Source")


@pytest.mark.parametrize(
    ("name", "part", "words"),
    [
        ("Unsqueeze", "Versions", "(data) become (data, axes) the attribute axes goes"),
        ("Pad", "Versions", '19 the mode "wrap"'),
        ("Resize", "Versions", '19 the transformation "half_pixel_symmetric"'),
        ("ScatterND", "Versions", '18 reduction may be "max"'),
        ("Mod", "Versions", "28 floats may have fmod=0"),
        ("LabelEncoder", "Versions", "4 a NaN key"),
        ("Upsample", "Versions", "deprecated"),
        ("Identity", "Versions", "may now be seq(bool, complex128,"),
        ("Identity", "Versions", "16 input, output may now be optional(bool, complex128,"),
        ("ZipMap", "Signature", "Z: seq(map(int64,tensor(float))); seq(map(string,tensor(float)))"),
        ("Sin", "Source", "with name = 'sin'"),
        ("Reshape", "Support", "yes, if these are not traced: shape"),
        ("NonZero", "Support", "it may read its inputs' values"),
        ("ReduceMin", "Choices", "ReduceMax: NaN"),
        ("ReduceMin", "Source", "def reduce_min("),
        ("scaler", "Signature", "Scaler(X) -> Y"),
        ("microsoft.QuickGelu", "Signature", "attribute alpha: default 1.702"),
        ("com.microsoft.Gelu", "Versions", "no schema"),
    ],
)
def test_section_says(name, part, words):
    assert words in section(explain(name, None, []), part)


def test_words_tell_of_each_version_with_a_new_kernel_or_the_same_signature():
    told = 0
    for key, schemas in all_schemas().items():
        for old, new in pairwise(schemas):
            versions = range(old.since_version + 1, new.since_version + 1)
            if KERNELS.get(key, {}).keys() & versions or not changes(old, new):
                assert in_words(new), (key, new.since_version)
            told += len(in_words(new))
    # No note is for a version that does not exist.
    assert told == sum(len(names.split()) for notes in _version_notes().values() for names in notes)


def test_support_says_which_types_fall_back_and_what_is_native(library):
    falling = {"torch": "string, uint64", "jax": "string", "strict": "bfloat16, float16, string"}
    support = section(explain("Equal", None, [library.backend]), "Support")
    assert support.partition("falls back to NumPy: ")[2] == falling.get(library.name, "")
    native = section(explain("Conv", None, [library.backend]), "Support").partition("native: ")[2]
    assert ("conv" in native.split(", ")) == (library.name != "strict")


def test_primitives_are_found_through_helpers_and_no_others():
    assert primitives_of(resolve("Softmax", "", 11).kernel.function) == ["softmax"]
    assert primitives_of(resolve("Sin", "", 22).kernel.function) == []


def test_every_operator_is_explained_at_its_first_and_newest_opset():
    backends = [aa.get_backend("numpy")]
    for domain, op_type in known_operators():
        name = qualified_name(domain, op_type)
        firsts = [schema.since_version for schema in all_schemas().get((domain, op_type), ())[:1]]
        for opset in [None, *firsts]:
            text = explain(name, opset, backends)
            assert text.startswith(f"{name} at opset")
            assert section(text, "Signature").startswith(f"{op_type}(")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Sofmax"], "Did you mean: Softmax"),
        (["pool"], "MaxPool"),
        (["ml.Relu"], "Did you mean: Relu"),
        ([""], "Give a name"),
        (["Gelu", "--opset", "11"], "it begins at opset 20"),
        (["Gelu", "--opset", "0"], "Choose from 1 to 29"),
    ],
)
def test_what_does_not_exist_is_refused_with_advice(capsys, arguments, message):
    assert main(["explain", *arguments, "--on", "numpy"]) == 2
    assert message in capsys.readouterr().err
