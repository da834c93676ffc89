"""Mutate the definitions, and report the share of mutants that the default cases catch.

A mutant has one change, in an expression of kernels/ or primitives/ that some case evaluates: a
comparison swapped, a term dropped, a number shifted, or a function replaced by its opposite. Checks
of arguments are left alone. It runs on the default cases of the operators that reach it, and is

- caught, if a case gets a wrong answer;
- crashing, if none does but one raises or hangs. Any test finds these, so they are not counted;
- missed, if it passes them all, but fails a longer series with another seed;
- unexposed otherwise: it is equivalent, or differs only where no recipe goes.
"""

import argparse
import ast
import copy
import inspect
import random
import signal
import sys
import textwrap
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import cache

import numpy as np

import onnx_aa as aa
from onnx_aa.research.explain import reachable
from onnx_aa.research.generation.cases import find_operator
from onnx_aa.research.operator_check import difference
from onnx_aa.research.oracle import oracle
from scripts.differential.__main__ import operator_versions

COMPARISONS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
COMPARISONS |= {ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}
OPPOSITES = {"maximum": "minimum", "max": "min", "floor": "ceil", "any": "all", "sin": "cos"}
OPPOSITES |= {b: a for a, b in OPPOSITES.items()} | {"round": "floor", "trunc": "floor"}
OPERATORS_PER_MUTANT, PATIENCE = 4, 10


def changed(node):
    """The expressions that may stand in the place of this one."""
    match node:
        case ast.Compare(ops=[op]) if type(op) in COMPARISONS:
            yield ast.Compare(node.left, [COMPARISONS[type(op)]()], node.comparators)
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.BitAnd()):
            yield node.left
        case ast.UnaryOp(op=ast.USub() | ast.Invert() | ast.Not()):
            yield node.operand
        case ast.IfExp():
            yield node.orelse
        case ast.Constant(value=int() | float()) if not isinstance(node.value, bool):
            yield ast.Constant(node.value + 1)
        case ast.Attribute(value=ast.Name(id="xp") | ast.Attribute(attr="xp")):
            if node.attr in OPPOSITES:
                yield ast.Attribute(node.value, OPPOSITES[node.attr], ast.Load())


def expressions(node):
    """The nodes of a statement, without its checks of arguments."""
    is_check = isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)
    if not (is_check or isinstance(node, ast.Raise | ast.Expr | ast.Assert)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from expressions(child)


def mutants(function):
    """Each mutant of a function, as its line, its description and its code."""
    lines, first = inspect.getsourcelines(function)
    (tree,) = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1).body
    for node in (node for statement in tree.body for node in expressions(statement)):
        for new in changed(node):
            text = f"{function.__name__}:{node.lineno}: {ast.unparse(node)} -> {ast.unparse(new)}"
            yield node.lineno, text, lambda node=node, new=new: compiled(tree, node, new)


def compiled(tree, old, new):
    mutant = copy.deepcopy(tree, {id(old): ast.copy_location(new, old)})
    module = compile(ast.fix_missing_locations(ast.Module([mutant], [])), "<mutant>", "exec")
    return next(c for c in module.co_consts if getattr(c, "co_name", None) == tree.name)


@contextmanager
def replaced(function, code):
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original


@cache
def cases_of(op, seed, count):
    return list(aa.testing.cases(op, seed=seed, count=count))


@cache
def lines_run(op, count):
    """What the longer series reaches, as pairs of a file and a line."""
    found, series = set(), cases_of(op, 1, count)

    def trace(frame, *_):
        if frame.f_globals.get("__name__", "").startswith(("onnx_aa.kernels", "onnx_aa.prim")):
            found.add((frame.f_code.co_filename, frame.f_lineno))
            return trace
        return None

    sys.settrace(trace)
    try:
        for case in series:
            oracle(case.model, case.feeds)
    finally:
        sys.settrace(None)
    return found


def give_up(*_):
    raise TimeoutError


def outcome(function, code, cases):
    """The worst that the cases show of a mutant: "wrong", "crashing" or None."""
    worst = None
    signal.signal(signal.SIGPROF, give_up)
    for case in cases:
        signal.setitimer(signal.ITIMER_PROF, PATIENCE)
        try:
            with replaced(function, code), np.errstate(all="ignore"):
                if difference(case, oracle(case.model, case.feeds)):
                    return "wrong"
        except Exception:
            worst = "crashing"
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return worst


def verdict(function, code, operators, longer):
    if found := outcome(function, code, (c for op in operators for c in cases_of(op, 0, 20))):
        return "caught" if found == "wrong" else found
    more = (case for op in operators for case in cases_of(op, 1, longer))
    return "missed" if outcome(function, code, more) else "unexposed"


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m scripts.mutation", description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OP", help="by default, a sample")
    parser.add_argument("--seed", type=int, default=0, help="for the samples")
    parser.add_argument("--count", type=int, default=300, help="mutants")
    parser.add_argument("--longer", type=int, default=60, help="cases in the longer series")
    parser.add_argument("--among", type=int, default=70, help="operators in the sample")
    arguments = parser.parse_args(argv)
    rng, users = random.Random(arguments.seed), defaultdict(list)
    for op in arguments.operators or rng.sample(list(dict(operator_versions())), arguments.among):
        for function in reachable(find_operator(op, None).kernel.function):
            is_plain = function.__name__ == function.__qualname__ != "<lambda>"
            if is_plain and "checks" not in function.__module__:
                users[function].append(op)
    pool = [(function, *mutant) for function in users for mutant in mutants(function)]
    counts = Counter()
    for function, line, text, build in rng.sample(pool, len(pool)):
        place = function.__code__.co_filename, line
        some = rng.sample(users[function], min(len(users[function]), OPERATORS_PER_MUTANT))
        if operators := [op for op in some if place in lines_run(op, arguments.longer)]:
            found = verdict(function, build(), operators, arguments.longer)
            counts[found] += 1
            if found != "caught":
                print(f"{found}: {' '.join(operators)}: {text}", flush=True)
            if counts.total() == arguments.count:
                break
    print(", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    wrong = counts["caught"] + counts["missed"]
    for label, total in [("known to be wrong", wrong), ("that run", wrong + counts["unexposed"])]:
        print(f"caught {counts['caught'] / max(total, 1):.0%} of the {total} {label}")
    return counts


if __name__ == "__main__":
    main()
