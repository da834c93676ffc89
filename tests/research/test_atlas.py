"""The probes of docs/semantics.md, and the page itself."""

import time

import pytest

import onnx_aa as aa
from onnx_aa.research.atlas import BASES, ERROR, probes, spell
from onnx_aa.research.explain import known_operators
from scripts import semantics_page as page


@pytest.mark.parametrize("probe", probes(), ids=lambda probe: probe.title)
def test_every_backend_gives_the_recorded_answer(backend, probe):
    model, feeds = probe.model_and_feeds()
    if probe.answer == ERROR:
        with pytest.raises((aa.InvalidArgumentError, aa.InvalidModelError)):
            backend.run_model(model, feeds)
    else:
        assert spell(backend.run_model(model, feeds)) == probe.answer


def test_probes_are_complete():
    assert len({probe.title for probe in probes()}) == len(probes())
    for probe in probes():
        assert probe.basis in BASES
        assert probe.why or probe.basis != "exception"
        assert probe.operators[0] in probe.graph
        assert {(probe.domain, name) for name in probe.operators} <= set(known_operators())


@pytest.fixture(scope="module")
def entries():
    return page.measure()


def test_page_is_current(entries):
    def portable_lines(text):
        return [line for line in text.splitlines() if page.VARIES not in line]

    written = page.PAGE.read_text(encoding="utf-8")
    assert portable_lines(written) == portable_lines(page.render(entries)), (
        "run `python -m scripts.semantics_page`"
    )


def test_at_least_25_disagreements_are_between_values(entries):
    assert sum(entry.disagrees_silently for entry in entries) >= 25


def test_each_basis_fits_what_onnxruntime_returns(entries):
    for entry in (entry for entry in entries if not entry.probe.varies):
        expected = {"onnxruntime": entry.probe.answer, "lenient": ERROR}
        answer = entry.answers["onnxruntime"]
        assert answer == expected.get(entry.probe.basis, answer), entry.probe.title


def test_an_engine_that_hangs_costs_one_answer():
    assert page.isolated(time.sleep, [60, 0], limit=0.5) == [page.DIES, None]
