"""The small models in `cases/`, each for a rule that some runtime got wrong."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support import assert_matches

CASES = sorted(Path(__file__).with_name("cases").glob("*.json"))


def tensor(description):
    data = [float(item) if isinstance(item, str) else item for item in description["data"]]
    return np.array(data, dtype=description["dtype"]).reshape(description["shape"])


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_rule(backend, path, optimize):
    case = json.loads(path.read_text(encoding="utf-8"))
    if case.get("needs_rewrites") and not optimize:
        pytest.skip("node for node, as written, the model gives another result")
    feeds = {name: tensor(description) for name, description in case["inputs"].items()}
    results = backend.run_model(case["model"], feeds, optimize=optimize)
    for actual, expected in zip(results, map(tensor, case["outputs"]), strict=True):
        assert_matches(actual, expected, rtol=1e-3 if expected.dtype == np.float16 else 1e-5)
