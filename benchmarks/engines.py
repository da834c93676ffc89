"""The ways to run a model that the benchmarks compare, all with the same number of threads."""

import os
from argparse import ArgumentParser
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from warnings import warn

from threadpoolctl import threadpool_limits

BASELINE = "onnxruntime"
INTERPRETED = ("numpy", "torch", "jax")
COMPILED = ("torch-compiled", "jax-compiled")
IN_BFLOAT16 = ("torch-bfloat16", "torch-compiled-bfloat16", "jax-compiled-bfloat16")
BFLOAT16_BOUND = 0.1
"""The relative error past which such a result counts as wrong."""
# JAX takes every core that the process may use, so the others do too. `taskset` gives it fewer.
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


@dataclass(frozen=True)
class Engine:
    run: Callable[[Mapping[str, Any]], Sequence[Any]]
    """Returns once the results are computed."""
    upload: Callable[[Any], Any] = lambda array: array


def add_engine_options(parser: ArgumentParser, default: Sequence[str]) -> None:
    choices = [*INTERPRETED, *COMPILED, *IN_BFLOAT16, "reference"]
    parser.add_argument("--on", nargs="+", choices=choices, default=default, metavar="ENGINE")
    parser.add_argument("--device", help='where torch and JAX run, such as "cuda"')


def import_libraries(name: str) -> None:
    """Load and start all that an engine needs apart from its model."""
    if name in (BASELINE, "reference"):
        import_module("onnx.reference" if name == "reference" else name)
    else:
        for library in ("numpy", name.partition("-")[0]):  # NumPy computes every backend's shapes.
            import_module("onnx_aa").get_backend(library)
    threadpool_limits(THREADS)


def start(name: str, model: Path, device: str | None = None) -> Engine:
    import_libraries(name)
    if name == BASELINE:
        return _onnxruntime(model, device)
    if name == "reference":
        evaluator = import_module("onnx.reference").ReferenceEvaluator(str(model))
        return Engine(lambda feeds: evaluator.run(None, feeds))

    library, *forms = name.split("-")
    options = {"compile": "compiled" in forms}
    options |= {"float_dtype": "bfloat16"} if "bfloat16" in forms else {}
    device = None if library == "numpy" else device
    session = import_module("onnx_aa").Session(model, library, device, **options)

    def run(feeds: Mapping[str, Any]) -> Sequence[Any]:
        results = session.run(None, feeds)
        session.backend.wait(results)
        return results

    return Engine(run, session.backend.upload)


def _onnxruntime(model: Path, device: str | None) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    provider = "CPUExecutionProvider" if device in (None, "cpu") else "CUDAExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        warn(f"onnxruntime lacks the {provider}, so its times are the CPU's.", stacklevel=1)
        provider = "CPUExecutionProvider"
    session = onnxruntime.InferenceSession(model, options, providers=[provider])
    return Engine(lambda feeds: session.run(None, feeds))
