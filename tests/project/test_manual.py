"""The manual's code samples run, its links lead somewhere, and CI calls its test command."""

import re
import shutil
import subprocess
import sys
from importlib.resources import files

import pytest

from tests.support import ROOT

PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in [*ROOT.glob("docs/*.md"), *ROOT.glob("C*.md")]
}
PAGES[ROOT / "README.md"] = README = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


@pytest.mark.libraries
@pytest.mark.parametrize(
    "page",
    sorted(page for page, text in PAGES.items() if blocks(text, "python")),
    ids=lambda page: page.name,
)
def test_samples_run(page, tmp_path):
    for name in ("digits.onnx", "digits.npz"):
        shutil.copy(files("onnx_aa") / "data" / name, tmp_path)
    (tmp_path / "page.py").write_text("\n".join(blocks(PAGES[page], "python")), encoding="utf-8")
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_lists_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in README
    ] == []


def test_ci_calls_the_readmes_test_command():
    (command,) = (b.strip() for b in blocks(README, "sh") if b.strip().endswith("bin/nox"))
    assert command in (ROOT / ".ci" / "run").read_text(encoding="utf-8").splitlines()
