"""String operators and TfIdfVectorizer."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

import onnx_aa as aa
from tests.kernels import classical
from tests.kernels.classical import f32, texts
from tests.oracles import runtime
from tests.support import assert_matches

check = partial(classical.check, domain="", opset=20)

SUBJECTS = texts(
    [
        *["", "a", "A", "ab", "aB", "aab", "a\n", "a\nb", "a b", "b", "k", "_", "-", "]", "["],
        *["7", "٣", "é", "É", "\v", "\n", " ", "a{,2}", "a.b", "a{01}", "&", "😀", "\\", "\0"],
    ]
)


@pytest.mark.parametrize(
    "pattern",
    r"""
    \d \D \w+ \W \s \S a$\n a$ (?m)a$\n^b a.b (?s)a.b ^a\z \Aa|b \b.\b \B a\B. a\b.*
    a(?i)b (?i)é (?i:a)b (a(?i))b a(?i)b|a (?i)a(?-i)b (?i)\W (?i)[^k] (?U)a+?b a{,2} a{01} a{2}b
    a{1,}b? [[:alpha:]]+ [[:^digit:]] [[:punct:][:space:]] []] [^]a] [a-] [[] [a&&b] [\d-z] [^\W\d]
    \pL \PL \p{Lu} \p{^Nd} \P{^N} [\p{Ll}7] \p{Any} \Qa.b\E \Qa.b \Qaa\E?b \x61 \x{1F600} \141 \0
    \_ \\ \v (?P<n>a)b (?<n>a)b (|a)+ ^*a () (?:a|ab)(?:b|) [\]-a] \p{Arabic} \C \C\C
    """.split(),  # noqa: SIM905
)
def test_regex_means_what_it_means_in_re2(pattern):
    expected = runtime("RegexFullMatch", SUBJECTS, pattern=pattern, opset=20)
    assert_matches(aa.ops.RegexFullMatch(SUBJECTS, pattern=pattern), expected)


@pytest.mark.parametrize(
    "pattern",
    r"""
    (a)\1 (?=a)a (?<!b)a (?>a) a*+ a** a{1001} a{2,1} \Z \u0061 (?x)a (?#c) (a a) [a [b-a] *a a|+
    [[:word2:]] \p{Xx} \x{110000} [\b] \é \
    """.split(),  # noqa: SIM905
)
def test_regex_refuses_what_re2_refuses(pattern, capfd):
    with pytest.raises((Fail, RuntimeException), match="regex"):
        runtime("RegexFullMatch", SUBJECTS, pattern=pattern, opset=20)
    capfd.readouterr()
    with pytest.raises(aa.InvalidArgumentError, match="cannot use the pattern"):
        aa.ops.RegexFullMatch(SUBJECTS, pattern=pattern)
    assert capfd.readouterr().err == ""


def test_regex_does_not_backtrack():
    """A matcher that does would need more than 2**50 steps for the first of these."""
    sentence = "Please send the quarterly report to the accounting department today"
    y = aa.ops.RegexFullMatch(texts([f"{sentence}!", sentence]), pattern="([a-zA-Z0-9]+ ?)*")
    assert_matches(y, np.array([False, True]))


def test_scalar_strings(library):
    check(library, "StringConcat", texts("a"), texts("é"))
    check(library, "StringConcat", texts([["a"], [""]]), texts(["x", "y\0"]))
    check(library, "RegexFullMatch", texts("a"), pattern="a")
    check(library, "StringSplit", texts("a b"), outputs=2)


@pytest.mark.parametrize("delimiter", ["", ",", ", "])
@pytest.mark.parametrize("limit", [{}, {"maxsplit": 0}, {"maxsplit": 1}])
def test_string_split(library, delimiter, limit):
    x = texts([[" a  b c ", ""], [" ", "a,, b,"]])
    check(library, "StringSplit", x, outputs=2, delimiter=delimiter, **limit)


def test_string_split_takes_all_whitespace():
    assert_matches(aa.ops.StringSplit(texts(["a\tb\n"])), (texts([["a", "b"]]), np.array([2])))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"case_change_action": "UPPER"}, ["STRAßE", "ΟΔΟΣ", "IRI", ""]),
        ({"case_change_action": "LOWER"}, ["straße", "οδοσ", "iri", ""]),
        ({"case_change_action": "UPPER", "locale": "tr_TR.UTF-8"}, ["STRAßE", "ΟΔΟΣ", "IRİ", ""]),
        ({"stopwords": ["STRASSE", "iri", ""]}, ["Straße", "ΟΔΟΣ"]),
        ({"stopwords": ["iri", "ΟΔΟΣ"], "is_case_sensitive": 1}, ["Straße", "Iri", ""]),
    ],
)
def test_string_normalizer_maps_letter_for_letter(attributes, expected):
    y = aa.ops.StringNormalizer(texts([["Straße", "ΟΔΟΣ", "Iri", ""]]), **attributes)
    assert_matches(y, texts([expected]))


def pool(words):
    return {
        "pool_strings" if isinstance(words[0], str) else "pool_int64s": words,
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": [6, 0, 2, 1, 8, 4, 5],
    }


WORDS = [2, 0, 0, 1, 1, 1, 2, 0, 1, 1, 0, 0, 2, 2]


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@given(
    seed=st.integers(0, 999),
    lengths=st.sampled_from([(1, 3), (2, 2), (1, 1), (2, 3)]),
    skips=st.sampled_from([1, 0]),
    dtype=st.sampled_from([np.int64, np.int32, str]),
)
def test_tf_idf_matches_onnxruntime(backend, mode, seed, lengths, skips, dtype):
    x = np.random.default_rng(seed).choice([0, 0, 1, 1, 2, 2, 3], (2, 12)).astype(dtype)
    x, words = (x.astype(object), list(map(str, WORDS))) if dtype is str else (x, WORDS)
    options = {"min_gram_length": lengths[0], "max_gram_length": lengths[1], "mode": mode}
    options["weights"] = [0.5, 2.0, 3.0, -1.0, 0.25, 7.0, 1.5]
    check(backend, "TfIdfVectorizer", x, max_skip_count=skips, **pool(words), **options)


COUNTING = {"mode": "TF", "min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 10**12}


@pytest.mark.x32
def test_tf_idf_on_short_and_empty_rows(library):
    y = library.run("TfIdfVectorizer", np.array([2, 0]), **pool(WORDS), **COUNTING)
    assert_matches(y, f32([1, 0, 0, 0, 0, 0, 1, 0, 1]))
    for shape in [(2, 0), (0, 2)]:
        y = library.run("TfIdfVectorizer", np.zeros(shape, np.int64), **pool(WORDS), **COUNTING)
        assert_matches(y, np.zeros((shape[0], 9), np.float32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ngram_counts": [0, 3, 8]}, "whole n-grams"),
        ({"ngram_indexes": [0]}, "7 n-grams"),
        ({"pool_int64s": [0, *WORDS[1:]]}, "same 1-gram twice"),
        ({"pool_strings": ["a"]}, "no other pool"),
        ({"min_gram_length": 4}, "rising lengths"),
    ],
)
def test_tf_idf_refusals(changes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        aa.ops.TfIdfVectorizer(np.array([1]), **pool(WORDS) | COUNTING | changes)


def test_shapes_are_checked():
    with pytest.raises(aa.InvalidArgumentError, match="do not broadcast"):
        aa.ops.StringConcat(texts(["a", "b"]), texts(["a", "b", "c"]))
    with pytest.raises(aa.InvalidArgumentError, match=r"\[2, 1\]"):
        aa.ops.StringNormalizer(texts([["a"], ["b"]]))
