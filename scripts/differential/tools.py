"""Graph-to-graph tools, and the search for generated graphs whose meaning they change."""

import pkgutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import onnx
import onnx.version_converter

import onnx_aa as aa
from onnx_aa.research.comparison.distance import largest_error
from onnx_aa.research.test_data import write_case
from scripts.differential.outside import CrashError, Outside, RefusalError

TOOLS = ["onnxscript", "onnxslim", "onnxruntime", "to_opset_11", "to_opset_23"]
APART = 1e-4
"""Past this relative error, onnxruntime confirms a difference."""


def onnxscript(model):
    import onnxscript.optimizer

    return onnxscript.optimizer.optimize(model)


def onnxslim(model):
    import onnxslim

    return onnxslim.slim(model)


def onnxruntime(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)


def to_opset_11(model):
    return onnx.version_converter.convert_version(model, 11)


def to_opset_23(model):
    return onnx.version_converter.convert_version(model, 23)


def apply(model, tool):
    """What the outside process runs."""
    return pkgutil.resolve_name(f"{__name__}:{tool}" if tool in TOOLS else tool)(model)


class ToolSearch:
    def __init__(self, tool):
        self.tool, self.outside = tool, Outside()

    def rewrite(self, model):
        return self.outside.run(apply, model, self.tool)

    def fault(self, model, feeds):
        """How the tool's result differs on these feeds, by onnxruntime without its optimiser."""
        before, after = (
            self.outside.run("onnxruntime", each, feeds) for each in (model, self.rewrite(model))
        )
        return largest_error(before, after) > APART

    def breaks(self, model, feeds):
        """Whether onnxruntime runs the model, but not the tool's result."""
        self.outside.run("onnxruntime", model, feeds)
        rewritten = self.rewrite(model)
        with suppress(RefusalError):
            return not self.outside.run("onnxruntime", rewritten, feeds)
        return True

    def examine(self, case, save):
        """Return what became of one graph. A confirmed fault is shrunk and printed."""
        try:
            rewritten = self.rewrite(case.model)
        except (RefusalError, CrashError):
            return "refused by the tool"
        try:
            verdict = aa.equivalent(case.model, rewritten, case.feeds, progress=False)
        except aa.Error as error:
            verdict, feeds = f"Its result does not load: {error}", case.feeds
        else:
            if verdict:
                return "equivalent"
            feeds = verdict.counterexample
        for outcome, fails in {"changed": self.fault, "broken": self.breaks}.items():
            with suppress(RefusalError, CrashError):
                if fails(case.model, feeds):
                    model, feeds = aa.shrink(case.model, feeds, fails, progress=False)
                    operators = ", ".join(node.op_type for node in model.graph.node)
                    print(f"{outcome.upper()} by {self.tool}: {case.name}, shrunk to {operators}")
                    print(f"  {str(verdict).splitlines()[0]}", flush=True)
                    if save:
                        write_case(save / case.name, model, feeds)
                    return outcome
        print(f"UNCONFIRMED for {self.tool}: {case.name}\n  {str(verdict).splitlines()[0]}")
        return "unconfirmed"


def search_tool(tool, cases, save):
    """Return whether the tool kept the meaning of every graph that it took, and took any."""
    search = ToolSearch(tool)
    try:
        counts = Counter(search.examine(case, save) for case in cases)
    finally:
        search.outside.close()
    print(f"{tool}: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return counts.keys() - {"refused by the tool"} == {"equivalent"}
