"""Every override gives what its portable version does, at the sizes where it takes over."""

import platform

import pytest
from onnx_aa_backends import _overrides

from tests.backends import calls  # noqa: F401
from tests.backends.sweeps import SWEEPS

pytestmark = pytest.mark.only("numpy", "torch", "jax")

ONLY_ON_X86 = {("torch", name) for name in ("erf", "erfc", "quantized_linear", "quantized_conv")}
ONLY_IN_GRAPHS = {("torch", name) for name in ("cond", "loop", "scan", "take_along_axis")}
"""They take only fake tensors. tests/backends/transforms runs the graphs that they make."""
MOST_TRIES = 40
"""For each call that the override is to accept."""


def test_every_override_has_a_sweep(library):
    missing = library.backend.overrides.keys() - SWEEPS.keys()
    missing -= {name for owner, name in ONLY_IN_GRAPHS if owner == library.name}
    assert not missing, "draw arguments for these in tests/backends/calls.py"


def test_every_override_belongs_to_a_backend(library):
    # One that is defined elsewhere would be filed under that package, and never be called.
    assert library.backend.overrides
    assert all(package.startswith("onnx_aa_backends.") for package in _overrides._by_package)


@pytest.fixture
def byte_products(library, name, monkeypatch):
    """Without VNNI the override declines, but its arithmetic can be tested on torch's own loop."""
    if (library.name, name) == ("torch", "quantized_matmul"):
        import torch
        from onnx_aa_backends.torch import byte_products

        if not byte_products._has_byte_products():
            monkeypatch.setattr(byte_products, "_has_byte_products", lambda: True)
            monkeypatch.setattr(byte_products, "_has_operators", lambda: False)
            monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.mark.parametrize("name", SWEEPS)
@pytest.mark.usefixtures("byte_products")
def test_override_agrees_with_its_portable_version(library, name, pytestconfig):
    if name not in library.backend.overrides:
        pytest.skip(f"{library.name} does not override it")
    if (library.name, name) in ONLY_ON_X86 and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("it declines every call on this processor")
    if (library.name, name) in ONLY_IN_GRAPHS:
        pytest.skip("it declines tensors that have values")
    wanted = 2 if library.name == "jax" else 16  # JAX compiles each call.
    wanted *= (3 if "conv" in name else 1) * (10 if pytestconfig.getoption("full") else 1)
    accepted = 0
    for seed in range(MOST_TRIES * wanted):
        accepted += SWEEPS[name].agrees(library, seed)
        if accepted == wanted:
            break
    # Some overrides are for CPUs alone.
    assert accepted == wanted or not library.backend.on_cpu, "it declined nearly every call"
