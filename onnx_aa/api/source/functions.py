"""Straight-line functions: naming their variables, and rolling their repeated layers into loops.

Until a function is printed, its variables are λ0, λ1, ... and the weights π0, π1, ... No literal
can look like these, because literals are ASCII.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from onnx_aa.api.source.text import literal, tuple_of, unique, wrapped

_RESERVED = {
    *("ctx", "params", "keys", "layer_params", "ops", "xp", "np", "partial", "l", "_"),
    *("abs", "bool", "float", "int", "len", "max", "min", "str", "tuple"),
}
_SHORTEST_LAYER, _LONGEST_LAYER, _MOST_TRIED = 3, 1024, 64


class Line(NamedTuple):
    targets: Sequence[str]
    value: str
    loop: str = ""
    """The statement that repeats it."""

    @property
    def text(self) -> str:
        return f"{', '.join(self.targets)} = {self.value}"


def variables(text: str, kind: str = "λ") -> list[str]:
    return list(dict.fromkeys(re.findall(rf"{kind}\d+", text)))


def needed(lines: Sequence[Line], result: str) -> list[Line]:
    """The lines that an expression depends on, with `_` for the targets that nothing reads."""
    live, kept = set(variables(result)), []
    for line in reversed(lines):
        if live.intersection(line.targets):
            kept.append(line._replace(targets=[x if x in live else "_" for x in line.targets]))
            live.update(variables(line.value))
    return kept[::-1]


def free_variables(lines: Sequence[Line], result: str = "") -> list[str]:
    made = {target for line in lines for target in line.targets}
    return [x for x in variables(" ".join([*(x.value for x in lines), result])) if x not in made]


@dataclass
class Module:
    """The functions and tables of a model's file."""

    hints: dict[str, str] = field(default_factory=dict)
    """What each variable is to be called."""
    keys: dict[str, str] = field(default_factory=dict)
    """The key of each weight."""
    functions: dict[str, str] = field(default_factory=dict)
    tables: dict[str, str] = field(default_factory=dict)
    _by_form: dict[str, str] = field(default_factory=dict)

    def variable(self, hint: str) -> str:
        self.hints[name := f"λ{len(self.hints)}"] = hint
        return name

    def weight(self, key: str) -> str:
        self.keys[name := f"π{len(self.keys)}"] = key
        return name

    def define(
        self, hint: str, parameters: Sequence[str], lines: Sequence[Line], result: str
    ) -> str:
        """Add a function, unless there is an equal one, and return its name."""
        text = "\n".join([*parameters, *(line.text for line in lines), result])
        form = re.sub(r"π\d+", lambda m: literal(self.keys[m[0]]), _numbered(text, "λ"))
        if form not in self._by_form:
            # A variable's name never begins like this.
            name = self._by_form[form] = unique(f"_{hint}", self.functions)
            self.functions[name] = self.printed(name, parameters, lines, result)
        return self._by_form[form]

    def printed(
        self,
        name: str,
        parameters: Sequence[str],
        lines: Sequence[Line],
        result: str,
        doc: Sequence[str] = (),
    ) -> str:
        """A function's text. A name is used again once its value is dead, which frees that."""
        is_last = lines and list(lines[-1].targets) == [result] and not lines[-1].loop
        lines = [*lines[:-1], Line([], lines[-1].value)] if is_last else [*lines, Line([], result)]
        last = {x: i for i, line in enumerate(lines) for x in variables(line.text)}
        names: dict[str, str] = {}
        live: dict[str, int] = dict.fromkeys(_RESERVED, len(lines) + 1)

        def declare(new: Iterable[str], position: int) -> None:
            taken = {name for name, end in live.items() if end > position}
            for x in new:
                if x in self.hints and x not in names:
                    hint = self.hints[x]
                    names[x] = unique(f"{hint}_" if hint in _RESERVED else hint, taken)
                    live[names[x]] = last.get(x, 0)
                    taken.add(names[x])

        def named(text: str) -> str:
            text = re.sub(r"λ\d+", lambda m: names[m[0]], text)
            return re.sub(r"π\d+", lambda m: f"params[{literal(self.keys[m[0]])}]", text)

        declare(parameters, -1)
        text = [wrapped(named(f"{name}({', '.join(parameters)})"), "def ", ":")]
        text += doc
        needs_xp = any(re.search(r"(?<![\w.])xp\.", line.value) for line in lines)
        for position, line in enumerate(lines):
            if needs_xp and line.targets != ["ctx"]:
                text.append("    xp = ctx.xp")
                needs_xp = False
            declare(line.targets, position - bool(line.loop))  # A loop reads its inputs again.
            targets, value = named(", ".join(line.targets)), named(line.value)
            if line.loop:
                text += [line.loop, wrapped(value, f"        {targets} = ")]
            elif targets != value:
                text.append(wrapped(value, f"    {targets} = " if targets else "    return "))
        return "\n".join(text)

    def rolled(self, lines: Sequence[Line], later: str) -> list[Line]:
        """The lines, with each run of like layers as calls of one function.

        `later` has all that is read after them.
        """
        for blocks, start, stop in _repeats(lines, self.keys):
            after = " ".join([*(line.value for line in lines[stop:]), later])
            before = self.rolled(
                lines[:start], " ".join([*(x.value for x in lines[start:]), later])
            )
            return [*before, *self._calls(blocks, after), *self.rolled(lines[stop:], later)]
        return list(lines)

    def _calls(self, blocks: Sequence[Sequence[Line]], after: str) -> list[Line]:
        made = [[x for line in block for x in line.targets] for block in blocks]
        inputs = [free_variables(block) for block in blocks]
        read = {*variables(after), *(x for own in inputs for x in own)}
        places = sorted({i for own in made for i, x in enumerate(own) if x in read})
        outputs = [[own[i] for i in places] for own in made]
        weights = [variables(" ".join(line.value for line in block), "π") for block in blocks]
        labels = self._labels(blocks[-1], weights)
        own = dict(zip(weights[-1], map(self.weight, labels), strict=True))
        body = [x._replace(value=re.sub(r"π\d+", lambda m: own[m[0]], x.value)) for x in blocks[-1]]
        result = outputs[-1][0] if len(places) == 1 else tuple_of(outputs[-1])
        self.hints |= {
            x: re.sub(r"(?<=[a-z])\d+$", "", self.hints[x]) for x in made[-1] if x != "_"
        }
        if len(places) == 1:
            for x in [outputs[-1][0], *(x for x in inputs[-1] if x in outputs[-2])]:
                self.hints[x] = "hidden"
        name = self.define("layer", ["ctx", "params", *inputs[-1]], body, result)
        table = unique(f"{name[1:].upper()}_KEYS", self.tables)
        rows = (zip(labels, map(self.keys.get, row), strict=True) for row in weights)
        entries = (", ".join(f"{literal(a)}: {literal(b)}" for a, b in row) for row in rows)
        self.tables[table] = wrapped(f"[{', '.join(f'{{{x}}}' for x in entries)}]", f"{table} = ")

        def call(keys: str, arguments: Iterable[str]) -> str:
            return f"{name}({', '.join(['ctx', f'ops.select(params, {keys})', *arguments])})"

        # Each layer reads the one before, or else what the first one reads.
        carried = {i: outputs[0].index(x) for i, x in enumerate(inputs[1]) if x in outputs[0]}
        is_chain = all(
            own == [before[carried[i]] if i in carried else x for i, x in enumerate(inputs[0])]
            for before, own in zip(outputs, inputs[1:], strict=False)
        ) and not set(variables(after)).intersection(x for own in outputs[:-1] for x in own)
        if not is_chain or len(set(carried.values())) < len(carried):
            pairs = enumerate(zip(outputs, inputs, strict=True))
            return [
                Line([y if y in read else "_" for y in ys], call(f"{table}[{i}]", xs))
                for i, (ys, xs) in pairs
            ]
        state = {i: outputs[-1][place] for i, place in carried.items()}
        arguments = (state.get(i, x) for i, x in enumerate(inputs[0]))
        loop = Line(outputs[-1], call("keys", arguments), f"    for keys in {table}:")
        return [*(Line([x], inputs[0][i]) for i, x in state.items()), loop]

    def _labels(self, block: Sequence[Line], weights: Sequence[Sequence[str]]) -> list[str]:
        """A layer calls a weight by the end that all its keys share, or else after its use."""
        labels, shared = list[str](), {}
        for column in zip(*weights, strict=True):
            ends = zip(
                *(re.sub(r"(?<=[a-z])\d+\.", ".", self.keys[x]).split(".")[::-1] for x in column),
                strict=False,
            )
            same = [*takewhile(lambda parts: len(set(parts)) == 1, ends)][::-1]
            shared[column[-1]] = ".".join(parts[0] for parts in same)
        for weight, label in shared.items():
            line = next(line for line in block if weight in variables(line.value, "π"))
            beside = variables(line.value, "π")
            owners = [
                *(shared[x].rpartition(".")[0] for x in beside),
                *map(self.hints.get, line.targets),
            ]
            role = "weight" if beside[0] == weight else "bias"
            labels.append(unique(label or f"{next(filter(None, owners))}.{role}", labels))
        return labels


def _numbered(text: str, kind: str) -> str:
    """The text with its variables or weights numbered in the order of their appearance."""
    numbers = {x: f"{kind}{i}" for i, x in enumerate(variables(text, kind))}
    return re.sub(rf"{kind}\d+", lambda m: numbers[m[0]], text)


def _repeats(
    lines: Sequence[Line], keys: Mapping[str, str]
) -> Iterator[tuple[list[Sequence[Line]], int, int]]:
    """Runs of equal blocks that each read the one before, with where they start and stop.

    Those of the most blocks come first. Blocks are cut where the fewest values cross, and
    their weights lie in the fewest of the exported modules.
    """
    _, kinds = np.unique([re.sub(r"([λπ])\d+", r"\1", x.text) for x in lines], return_inverse=True)
    runs = []
    for period in range(_SHORTEST_LAYER, min(len(lines) // 2, _LONGEST_LAYER) + 1):
        edges = np.flatnonzero(np.diff(kinds[period:] == kinds[:-period], prepend=0, append=0))
        spans = edges.reshape(-1, 2)
        runs += [(a, b + period, period) for a, b in spans[np.diff(spans)[:, 0] >= period].tolist()]
    runs.sort(key=lambda run: ((run[1] - run[0]) // run[2], run[2]), reverse=True)
    for first, last, period in runs[:_MOST_TRIED]:
        found = []
        for shift in range(period):
            starts = range(first + shift, last - period + 1, period)
            blocks = [lines[start : start + period] for start in starts]
            forms = [_numbered(_numbered("\n".join(x.text for x in b), "λ"), "π") for b in blocks]
            if len(blocks) > 2 and forms[0] != forms[1]:  # The first layer may have less to read.
                starts, blocks, forms = starts[1:], blocks[1:], forms[1:]
            blocks = blocks[: len(list(takewhile(forms[:1].__contains__, forms)))]
            crossing = [
                set(free_variables(b)).intersection(x for line in a for x in line.targets)
                for a, b in pairwise(blocks)
            ]
            if crossing and all(crossing) and sum("π" in x.value for x in blocks[0]) > 1:
                own = variables(" ".join(line.value for line in blocks[0]), "π")
                scopes = {re.sub(r"(\.\d+)\.\D*$", r"\1", keys[x]) for x in own if "." in keys[x]}
                found.append((-len(blocks), len(crossing[0]), len(scopes), -starts[0], blocks))
        if found:
            *_, back, blocks = min(found)
            yield blocks, -back, period * len(blocks) - back
