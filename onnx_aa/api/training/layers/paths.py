"""Recovers where a layer was in the module that was exported."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import TypeAlias

import onnx_ir as ir

from onnx_aa.api.training.layers.sites import OWNED, Site

Path: TypeAlias = tuple[str, ...]

_SCOPES = "pkg.torch.onnx.name_scopes"
_OF_TENSORFLOW = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|Tensordot|batchnorm")
_ANONYMOUS = re.compile(r"(val|const_fold_opt)_+\d+|\d+")


def scope_of(node: ir.Node) -> Path:
    """The module that a node ran in, as far as the file tells."""
    if _SCOPES in node.metadata_props:
        *_, scope, operator = "", "", *re.findall(r"'([^']*)'", node.metadata_props[_SCOPES])
        # A layer into which a normalisation was folded has the scope of that.
        is_folded = "batch_norm" in operator and node.op_type != "BatchNormalization"
        return () if is_folded else _parts(scope)
    return _scope_in(node.name or "")


def _scope_in(name: str) -> Path:
    """As in "/encoder/layer/layer.0/dense/MatMul", or "net/dense/Cast/ReadVariableOp:0"."""
    *scopes, last = name.split("/")
    kept: list[str] = []
    for scope in scopes[:-1] if last.startswith("ReadVariableOp") else scopes:
        if kept and scope.startswith(f"{kept[-1]}."):  # An item repeats the name of its list.
            kept.pop()
        if not _OF_TENSORFLOW.fullmatch(scope):
            kept.append(scope)
    return _parts(".".join(kept))


def _parts(path: str) -> Path:
    return tuple(re.sub(r"\W", "_", part) for part in path.split(".") if part)


def paths_of(sites: Sequence[Site]) -> list[Path]:
    """Each site's module. It is empty where nothing names one, and sites may have the same."""
    scopes = [scope_of(site.node) for site in sites]
    named = [_agreeing_owner(site, scope) for site, scope in zip(sites, scopes, strict=True)]
    # A node's name lacks the modules that were never called, such as a ModuleDict.
    prefixes = {
        scope[0]: owner[: owner.index(scope[0])]
        for scope, owner in zip(scopes, named, strict=True)
        if scope and scope[0] in owner
    }
    return [
        owner or (scope and prefixes.get(scope[0], ()) + scope) or _unscoped(site)
        for site, scope, owner in zip(sites, scopes, named, strict=True)
    ]


def owners(site: Site) -> Iterator[Path]:
    """The surest first: a tied weight, or a merged bias of zeros, has another layer's name."""
    bias_first = reversed(site.tensors.values())
    for tensor in sorted(bias_first, key=lambda tensor: tensor.is_uniform):
        if match := OWNED.fullmatch(tensor.name):
            yield _parts(match[1])


def _agreeing_owner(site: Site, scope: Path) -> Path:
    """The module that the tensors are named after, if the node may have run in that."""
    is_exact = _SCOPES in site.node.metadata_props
    for owner in owners(site):
        rest = iter(owner)
        is_within = all(
            any(other in (part, *first_call((part,))) for other in rest) for part in scope
        )
        if owner[: len(scope)] == scope or (is_within and not is_exact):
            return owner
    return ()


def _unscoped(site: Site) -> Path:
    return next(filter(None, (_scope_in(tensor.name) for tensor in site.tensors.values())), ())


def first_call(path: Path) -> Path:
    """torch's first exporter names a module's later calls "dense_1", "dense_2" and so on."""
    return (*path[:-1], re.sub(r"_\d+$", "", path[-1])) if path else path


def weight_path(key: str, reader: ir.Node | None) -> Path:
    """For a weight that is in no layer. One that has lost its name goes to its node's module."""
    is_named = re.fullmatch(r"\w+(\.\w+)*", key) and not _ANONYMOUS.fullmatch(key)
    if is_named or reader is None:
        return _parts(key) or ("weight",)
    while reader.op_type == "Identity" and reader.outputs[0].consumers():
        reader = reader.outputs[0].consumers()[0]
    return (*scope_of(reader), f"{reader.op_type.lower()}_weight")


def distinct(
    layers: Sequence[tuple[Path, str]], weights: Sequence[Path], twins: Sequence[tuple[Path, str]]
) -> list[str]:
    """Return dotted paths for layers, which come with their kinds, then for weights and twins.

    A layer whose module holds anything else becomes a child of that, named after its kind. Twins
    are layers that equal an earlier one. They are named last, since stored keys hang on the others.
    """
    wanted = [*(path for path, _ in layers), *weights]
    counts = Counter(wanted)
    containers = {path[:end] for path in wanted for end in range(len(path))} | {()}
    taken = containers | {path for path in wanted if counts[path] == 1}
    numbers: dict[Path, Iterator[int]] = defaultdict(count)

    def free(path: Path) -> Path:
        numbered = ((*path[:-1], path[-1] + f"_{n}" * bool(n)) for n in numbers[path])
        taken.add(chosen := next(other for other in numbered if other not in taken))
        return chosen

    def keeps(path: Path) -> bool:
        return counts[path] == 1 and path not in containers

    containers |= {path for path, _ in layers if not keeps(path)}
    taken |= containers
    paths = [path if keeps(path) else free((*path, _snake_case(kind))) for path, kind in layers]
    paths += [path if keeps(path) else free(path) for path in weights]
    paths += [free((*p, _snake_case(kind)) if p in containers else p) for p, kind in twins]
    return [".".join(path) for path in paths]


def _snake_case(kind: str) -> str:
    return re.sub(r"(?<=.)([A-Z][a-z])", r"_\1", re.sub(r"\dd$", "", kind)).lower()
