"""The HTML report in headless Chromium."""

import os
import shutil

import onnx
import pytest

import onnx_aa as aa
from tests.research.planted import LAYERS, X, faulty

pytestmark = pytest.mark.libraries
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1280,1400",
]
MARKUP = '</script><!--<script><b id="made">&amp; {{report}} ${1} \' \\ é'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        stop = pytest.fail if "CI" in os.environ else pytest.skip
        stop("chromium and chromedriver are not both on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    profile = f"--user-data-dir={tmp_path_factory.mktemp('profile')}"
    for flag in [*FLAGS, profile, *["--no-sandbox"] * is_root]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and gives a function that finds elements."""

    def open_page(report):
        (page := tmp_path / "report.html").write_text(report.to_html(), encoding="utf-8")
        browser.get(page.as_uri())
        return lambda selector: browser.find_elements("css selector", selector)

    yield open_page
    # A script's error shows here, and so does any request, which the page's policy refuses.
    assert browser.get_log("browser") == []


def names(find):
    return [cell.text.splitlines()[0] for cell in find("#nodes .name")]


def test_page_names_the_divergence_and_plots_it_above_the_rounding(show):
    engines = {"a": "numpy", "b": faulty(LAYERS, "Tanh"), "c": "onnxruntime"}
    find = show(aa.compare(LAYERS, {"x": X}, engines))
    assert find("#headline")[0].text == 'First divergence: Tanh node "squash".'
    assert len(find("#plot polyline")) == 2
    (ring,), dots = find("#plot circle[stroke]"), find("#plot circle:not([stroke])")
    assert dots
    assert all(ring.rect["y"] < dot.rect["y"] - 100 for dot in dots)
    ring.click()
    assert names(find) == ["squash", "squash"]


def test_table_filters_and_sorts(show):
    find = show(aa.compare(LAYERS, {"x": X}, ["numpy", faulty(LAYERS, "Tanh")]))
    assert names(find) == ["scale", "squash", "shift", "normalise"]
    find("#order option[value=error]")[0].click()
    assert names(find)[0] == "squash"
    find("#verdict")[0].send_keys("inherited")
    assert names(find) == ["shift", "normalise"]
    find("#filter")[0].send_keys("softMAX")
    assert names(find) == ["normalise"]


def test_names_stay_text(show):
    model = onnx.ModelProto.FromString(LAYERS.SerializeToString())
    graph = model.graph
    graph.name = graph.node[1].name = graph.node[3].output[0] = graph.output[0].name = MARKUP
    find = show(aa.compare(model, {"x": X}, {"a": "numpy", MARKUP: faulty(model, "Tanh")}))
    assert not find("#made")
    assert find("h1")[0].text == find("#engine option")[1].text == names(find)[1] == MARKUP
    assert MARKUP in find("#outputs .name")[0].text


def test_page_shows_agreement_and_failure(show):
    find = show(aa.compare(LAYERS, {"x": X}, ["numpy", "numpy"]))
    assert find("#headline")[0].text.startswith("No divergence")
    find = show(aa.compare(LAYERS, {"x": X}, ["numpy", lambda model, feeds: 1 / 0]))
    assert find("#headline")[0].text.startswith("Incomplete")
    assert len(find("#nodes .failed")) == 4


def test_diff_and_precision_plan_have_the_same_page(show):
    other = onnx.ModelProto.FromString(LAYERS.SerializeToString())
    other.graph.node[1].op_type = "Sigmoid"
    find = show(aa.diff(LAYERS, other, {"x": X}))
    assert '"b" loses the most' in find("#headline")[0].text
    assert len(find("#plot circle")) == len(find("#nodes .differs")) == 1
    find = show(aa.find_precision(LAYERS, {"x": X}, rtol=1e-6))
    assert len(find("#plot circle")) == len(find("#nodes .kept")) == 4
