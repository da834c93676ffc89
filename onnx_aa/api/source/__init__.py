"""`aa.to_source`: a model as a Python package that needs neither onnx_aa nor onnx.

`writer` makes a line of each node, `sizes` an expression of each size, and `functions` prints them.
`copying` collects the definitions that they call, with `standalone` in place of the interpreter.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass
from safetensors import SafetensorError
from safetensors.numpy import save_file

from onnx_aa.api.source import standalone
from onnx_aa.api.source.copying import Copier
from onnx_aa.api.source.functions import Line, needed, variables
from onnx_aa.api.source.text import WIDTH, docstring, identifier, tuple_of
from onnx_aa.api.source.writer import Writer
from onnx_aa.api.training.split import Names, Split, is_used, split_weights
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import get_backend, host
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import HostArray, declared_type
from onnx_aa.load import ModelSource, naming_file, nodes
from onnx_aa.load.copying import copy_model
from onnx_aa.passes.rewrites import Folder, rewrite
from onnx_aa.passes.survey import Survey
from onnx_aa.runtime.feeds import ValueInfo

_LOAD = '''def load(xp, device=None):
    """Return the weights by name, as arrays of `xp`: numpy, torch or jax.numpy."""
    weights = load_file(FOLDER / "weights.safetensors")
    return {key: xp.asarray(weight, device=device) for key, weight in weights.items()}'''


def to_source(
    model: ModelSource,
    folder: str | os.PathLike[str],
    library: str | None = None,
    *,
    inputs: Names = None,
    outputs: Names = None,
) -> None:
    """Write a model as a Python package with `load(xp)` and `forward(params, *inputs)`.

    Args:
        model: Anything that `Session` takes.
        folder: The package's folder, which is new or empty.
        library: "torch" or "jax" for that library's own layers. With None, the package is written
            against the array API, and runs on NumPy, torch and JAX.
        inputs: The names of the values at which `forward` begins, if not the model's inputs.
        outputs: The names of those that it returns, if not the model's outputs.
    """
    folder = Path(folder)
    if library not in (None, "torch", "jax"):
        raise InvalidArgumentError(f'library is {library!r}. Choose None, "torch" or "jax".')
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidArgumentError(f'"{folder}" is no empty folder. Choose a new or empty one.')
    copier = Copier(get_backend(library).source_forms() if library else {})
    split = split_weights(model, inputs, outputs, {}, with_statistics=False)
    with naming_file(model):
        if "__metadata__" in split.parameters:
            raise InvalidArgumentError(
                'safetensors cannot hold a weight "__metadata__". Rename it.'
            )
        text, constants = _model_file(split, copier)
    files: dict[str, str | Mapping[str, HostArray]] = {
        "__init__.py": text,
        "ops.py": copier.text(),
        "ruff.toml": f'line-length = {WIDTH}\ntarget-version = "py311"\n',
        "weights.safetensors": split.parameters,
    }
    _write(folder, files | ({"constants.safetensors": constants} if constants else {}))


def _model_file(split: Split, copier: Copier) -> tuple[str, dict[str, HostArray]]:
    """The text of `__init__.py`, and the constants that it reads."""
    model, limits, fixed = split.model, Limits(), split.statistics | split.constants
    ranks = _ranks(model)
    for value in model.graph.inputs:
        if value.name in fixed:
            value.const_value = ir.Tensor(fixed[value.name])
    fed = {v: declared_type(v) for v in model.graph.inputs if v.const_value is None and is_used(v)}
    survey = Survey(host(), model.opset_imports, limits)
    survey.bind(model.graph, fed, model.graph.outputs)
    folder = Folder(host(), survey.constants, limits)
    graph = rewrite(survey, model.graph, list(fed), model.graph.outputs, folder)
    survey = Survey(host(), model.opset_imports, limits, constants=survey.constants)
    part = survey.bind(graph, dict(zip(graph.inputs, fed.values(), strict=True)), graph.outputs)

    context = copier.name(standalone.Context)
    writer, inputs, moves = Writer(survey, part, ranks, copier), [], []
    module, copies = writer.module, dict(zip(fed, graph.inputs, strict=True))
    for value in (value for value in model.graph.inputs if value.const_value is None):
        name, own = value.name or "", copies.get(value, value)
        if name in split.parameters:
            writer.arrays[own] = module.weight(name)
        else:
            writer.arrays[own] = module.variable(identifier(name) or "x")
            inputs.append(value)
            if own in writer.analysis.values and not own.dtype.is_floating_point():  # type: ignore[union-attr]
                continue  # As a NumPy array, it may decide sizes and branches under a trace.
            moves.append(Line([writer.arrays[own]], f"ctx.to_device({writer.arrays[own]})"))
        writer.on_device.add(writer.arrays[own])
    writer.write(part)
    result = tuple_of(map(writer.placed, part.outputs))
    lines = [*needed(moves, " ".join([*(x.value for x in writer.lines), result]))]
    lines += module.rolled(_shallow_first(needed(writer.lines, result)), result)

    names = [writer.arrays[copies.get(value, value)] for value in inputs]
    arrays = ", ".join([*names, "*params.values()"])
    about = [*_listed("Inputs:", inputs), *_listed("Outputs:", model.graph.outputs)]
    needs_context = re.search(r"\b(ctx|xp)\b", " ".join([*(x.value for x in lines), result]))
    opening = [Line(["ctx"], f"ops.{context}({arrays})")] if needs_context else []
    opening += [Line(["params"], "CONSTANTS | params")] if writer.constants else []
    doc = docstring(["Run the model, and return a tuple.", *about], "    ")
    forward = module.printed("forward", ["params", *names], [*opening, *lines], result, [doc])
    if module.tables:
        copier.name(standalone.select)
    body = "\n\n\n".join([_LOAD, forward, *module.functions.values(), *module.tables.values()])
    used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    title = f"The model {model.graph.name or ''}".strip() + ", from an ONNX file."
    head = [
        docstring([title, "", *(model.doc_string or "").splitlines()]) + "\n",
        *["from functools import partial"] * ("partial" in used),
        "from pathlib import Path\n",
        *["import numpy as np"] * ("np" in used),
        "from safetensors.numpy import load_file\n\nfrom . import ops\n",
        "FOLDER = Path(__file__).parent",
        *['CONSTANTS = load_file(FOLDER / "constants.safetensors")'] * ("CONSTANTS" in used),
    ]
    return "\n".join([*head, "\n", body, ""]), writer.constants


def _listed(title: str, values: Iterable[ir.Value]) -> list[str]:
    infos = map(ValueInfo.of, values)
    shapes = ((x, "" if x.shape is None else f" [{', '.join(map(str, x.shape))}]") for x in infos)
    return [
        "",
        title,
        *(f"    {x.name}: {x.type}{shape.replace('None', '?')}" for x, shape in shapes),
    ]


def _shallow_first(lines: list[Line]) -> list[Line]:
    """Exporters leave masks and positions in the first layer, which then is unlike the rest."""
    depths: dict[str, int] = {}

    def is_deep(line: Line) -> bool:
        """Whether it lies behind two lines with weights. The shapes of others do not count."""
        data = variables(re.sub(r"λ\d+\.shape", "", line.value))
        read = [x for x in variables(line.value) if x in data or depths.get(x, 0) > 1]
        depth = max((depths.get(x, 0) for x in read), default=0)
        depth += "π" in line.value or ", params" in line.value
        depths.update(dict.fromkeys(line.targets, depth))
        return depth > 1

    return sorted(lines, key=is_deep)


def _ranks(model: ir.Model) -> dict[str | None, int]:
    """By name, the ranks that follow from those of the inputs."""
    model = copy_model(model)
    values = [
        v for graph, _ in nodes.graphs(model.graph) for v in nodes.named_values(graph).values()
    ]
    for value in values:
        if value.const_value is None and value not in model.graph.inputs:
            value.shape = None
    with suppress(ir.serde.SerdeError):  # It has no maps, and their nodes are refused later.
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    found: dict[str | None, set[int | None]] = {}
    for value in values:
        found.setdefault(value.name, set()).add(None if value.shape is None else len(value.shape))
    return {name: rank for name, (rank, *more) in found.items() if rank is not None and not more}


def _write(folder: Path, files: Mapping[str, str | Mapping[str, HostArray]]) -> None:
    try:
        with ExitStack() as undo:
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                undo.callback((folder / name).unlink, missing_ok=True)
                if isinstance(content, str):
                    (folder / name).write_text(content, encoding="utf-8")
                else:
                    arrays = {key: np.require(x, requirements="C") for key, x in content.items()}
                    save_file(arrays, folder / name)
            undo.pop_all()
    except (OSError, SafetensorError) as error:
        raise InvalidArgumentError(
            f'cannot write "{folder}": {error}. Choose a folder that is writable and has room.'
        ) from error
