"""Hooks for MkDocs, which add the pages that do not lie in docs/."""

import re
from collections import defaultdict
from pathlib import Path

from mkdocs.structure.files import File

import onnx_aa as aa
from onnx_aa.dispatch.operator import qualified_name
from onnx_aa.dispatch.registry import KNOWN_OPSETS
from onnx_aa.research.explain import describe, known_operators

ROOT = Path(__file__).parents[1]
FROM_ROOT = {"index.md": "README.md", "CONTRIBUTING.md": None, "CHANGELOG.md": None}


def on_files(files, config):
    for path, text in [*root_pages(), ("reference.md", reference()), *operator_pages()]:
        files.append(File.generated(config, path, content=text))
    return files


def on_page_markdown(markdown, **_):
    """The site has one folder of pages, and no other file of the repository."""
    markdown = re.sub(r"\]\((?:\.\./(?=C\w+\.md)|docs/)", "](", markdown)
    return re.sub(r"\[([^\]]+)\]\((?:LICENSE|NOTICE|\.\./examples[^)]*)\)", r"\1", markdown)


def root_pages():
    for path, source in FROM_ROOT.items():
        yield path, (ROOT / (source or path)).read_text(encoding="utf-8")


def reference():
    names = [name for name in aa.__all__ if name not in ("ops", "testing")]
    names += [f"testing.{name}" for name in aa.testing.__all__]
    introduction = "# API reference\n\n[The API](api.md) lists these names by purpose."
    return "\n\n".join([introduction, *(f"::: onnx_aa.{name}" for name in names)])


def operator_pages():
    backends = [aa.get_backend(name) for name in aa.available_backends()]
    links = defaultdict(list)
    for domain, op_type in known_operators():
        if domain in KNOWN_OPSETS:
            folder, name = domain or "ai.onnx", qualified_name(domain, op_type)
            _, sections = describe(f"{folder}.{op_type}", None, backends)
            links[folder].append(f"[{op_type}]({folder}/{op_type}.md)")
            yield f"ops/{folder}/{op_type}.md", operator_page(name, sections)
    lists = (f"## {folder}\n\n{' · '.join(found)}" for folder, found in links.items())
    introduction = (
        "# Each operator\n\nAt its newest opset. `onnx-aa explain OP --opset N` shows an older one."
    )
    yield "ops/index.md", "\n\n".join([introduction, *lists])


def operator_page(name, sections):
    def block(section, language="text"):
        text = "\n".join(sections.get(section, ())).strip("\n")
        return text and f"```{language}\n{text}\n```"

    parts = {
        "Formula": block("Formula"),
        "Signature": block("Signature"),
        "Definition": block("Source", "python"),
        "Versions": block("Versions"),
        "Choices": block("Choices") + "\n\n[The atlas](../../semantics.md) has them all.",
        "Accuracy": accuracy(name),
        "Support": block("Support"),
    }
    return "\n\n".join([f"# {name}", *(f"## {k}\n\n{text}" for k, text in parts.items() if text)])


def accuracy(name):
    lines = (ROOT / "docs" / "accuracy.md").read_text(encoding="utf-8").splitlines()
    first = next(index for index, line in enumerate(lines) if line.startswith("| operator"))
    rows = [line for line in lines if re.match(rf"\| {re.escape(name)} [†|]", line)]
    if not rows:
        return "Its error in ULPs is not among [those that are measured](../../accuracy.md)."
    table = "\n".join([*lines[first : first + 2], *rows])
    return f"Its [worst error](../../accuracy.md) in float32, in ULPs:\n\n{table}"
