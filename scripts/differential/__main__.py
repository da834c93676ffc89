"""Run generated cases of every version of every operator on every backend and outside engine.

The exit status is 1 if there is a disagreement that findings.py does not explain. With
--tool, it instead looks for generated graphs whose meaning a graph-to-graph tool changes.
"""

import argparse
import sys
from collections import Counter, defaultdict
from pathlib import Path
from zlib import crc32

import onnx

import onnx_aa as aa
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.operator import qualified_name
from onnx_aa.kernels._kernel import KERNELS
from onnx_aa.research.generation.cases import function_body
from onnx_aa.research.operator_check import BODY, Disagreement, difference, disagreements
from scripts.differential.findings import REFERENCE, UNANSWERED, explanation
from scripts.differential.outside import ENGINES, CrashError, Outside, RefusalError
from scripts.differential.tools import TOOLS, search_tool

LIBRARIES = ["numpy", "torch", "strict:device1", "jax"]
LARGE = 4096
EARLY_OPSET = 8
"""One at which onnxruntime knows all that it adds to the default domain."""
STRIDES = {"torch": 2, "strict": 3, "jax": 19}
"""One case in so many runs there. JAX compiles each new shape."""


def operator_versions():
    versions = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        versions[schema.domain, schema.name].append(schema.since_version)
    for domain in registry.KNOWN_OPSETS:
        for op_type in registry.operator_names(domain):
            if op_type != "Gradient":  # It differentiates other nodes, so no one-node model has it.
                known = sorted(versions[domain, op_type])
                if _has_unofficial_form(domain, op_type):
                    known.insert(0, 1 if domain else EARLY_OPSET)
                yield qualified_name(domain, op_type), known


def _has_unofficial_form(domain, op_type):
    """Whether it has a form for which ONNX has no schema."""
    is_own = any(kernel.signature for kernel in KERNELS[domain, op_type].values())
    return is_own or (not domain and op_type in registry.EARLY_OPERATORS)


def engines_for(case):
    """onnx.reference loops over the elements of many operators, and is spared the large cases."""
    is_large = any(getattr(y, "size", 0) > LARGE for y in case.outputs)
    return [engine for engine in ENGINES if engine != REFERENCE or not is_large]


class Search:
    def __init__(self, libraries):
        self.backends = [aa.get_backend(name) for name in libraries]
        self.outside = Outside()
        self.counts = Counter()
        self.explained = Counter()
        self.unexplained = []

    def run(self, op, versions, seed, count):
        confirmed = 0
        for version in versions:
            # The newest version has as many cases again, since it is the one in use.
            share = count * (2 if version == versions[-1] else 1)
            # Outside engines fail many hard cases. The tests run our backends on those.
            options = {"seed": seed, "count": share, "choices": True, "hard": False}
            for case in aa.testing.cases(op, version, **options):
                confirmed += self._try(case)
        return confirmed

    def _try(self, case):
        """Whether anything outside our kernel gave the same answer."""
        self.counts["cases"] += 1
        # By name, so that a case meets the same backends in a search of any size.
        turn = crc32(case.name.encode())
        backends = [b for b in self.backends if turn % STRIDES.get(b.name, 1) == 0]
        self.counts.update(f"on {backend.name}" for backend in backends)
        found = list(disagreements(case, backends))
        is_confirmed = False
        if case.choice is None:
            answers = {engine: self._ask(engine, case) for engine in engines_for(case)}
            is_body_fine = all(problem.witness != BODY for problem in found)
            is_confirmed = None in answers.values() or (
                is_body_fine and bool(function_body(case.model))
            )
            self.counts["confirmed from outside" if is_confirmed else "unconfirmed"] += 1
            found += [
                Disagreement(case, engine, answer)
                for engine, answer in answers.items()
                if isinstance(answer, str)
            ]
        for problem in found:
            if finding := explanation(problem):
                self.explained[finding] += 1
            else:
                self.unexplained.append(problem)
        return is_confirmed

    def _ask(self, engine, case):
        """None if the engine agrees, the difference if it does not, or else its refusal."""
        try:
            answer = difference(case, self.outside.run(engine, case.model, case.feeds))
        except CrashError:
            return "crashes or hangs"
        except RefusalError as refusal:
            self.counts[f"refused by {engine}"] += 1
            return refusal
        self.counts[f"answered by {engine}"] += 1
        return answer


def tool_cases(operators, seed, count):
    """Generated graphs, or else one-node models of these operators."""
    if not operators:
        yield from aa.testing.graphs(seed, count or 200)
    for op in operators:
        for version in dict(operator_versions())[op]:
            yield from aa.testing.cases(op, version, seed=seed, count=count or 4, choices=True)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m scripts.differential", description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OP", help="by default, all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="cases for each version (4), or graphs (200)")
    parser.add_argument(
        "--tool", help=f"{', '.join(TOOLS)}, or MODULE:FUNCTION from a ModelProto to another"
    )
    parser.add_argument("--backends", nargs="+", default=LIBRARIES)
    parser.add_argument("--save", type=Path, help="a folder for the unexplained cases")
    arguments = parser.parse_args(argv)
    if arguments.tool:
        cases = tool_cases(arguments.operators, arguments.seed, arguments.count)
        return int(not search_tool(arguments.tool, cases, arguments.save))
    known = dict(operator_versions())
    if unknown := set(arguments.operators) - known.keys():
        parser.error(f"unknown operators: {', '.join(sorted(unknown))}")
    if "jax" in arguments.backends:
        import jax

        jax.config.update("jax_enable_x64", True)

    search = Search(arguments.backends)
    try:
        unconfirmed = [
            op
            for op in arguments.operators or known
            if not search.run(op, known[op], arguments.seed, arguments.count or 4)
            and op not in UNANSWERED
        ]
    finally:
        search.outside.close()

    for finding, count in search.explained.items():
        print(f"explained, {count}x: {finding}")
    for problem in search.unexplained:
        print(f"UNEXPLAINED {problem}")
        if arguments.save:
            problem.case.save(arguments.save / problem.case.name)
    print(", ".join(f"{name}: {count}" for name, count in sorted(search.counts.items())))
    if unconfirmed:
        print(f"Nothing outside confirmed a case of: {', '.join(unconfirmed)}")
    print(f"{len(search.unexplained)} unexplained disagreements")
    return int(bool(search.unexplained or unconfirmed))


if __name__ == "__main__":
    sys.exit(main())
