"""Every native, tuned or careful form gives what its definition does, where it takes over."""

import platform
from functools import partial
from itertools import islice

import pytest
from onnx_aa_backends import _overrides

from onnx_aa.core.context import Context
from onnx_aa.core.overrides import PRIMITIVES, RESCUES, TUNED
from onnx_aa.dispatch.operator import qualified_name
from onnx_aa.kernels._kernel import KERNELS
from onnx_aa.tuned import tables
from tests.backends import calls, calls_of_tuned_forms  # noqa: F401
from tests.backends.sweeps import SWEEPS

pytestmark = pytest.mark.only("numpy", "torch", "jax")

ONLY_ON_X86 = {("torch", name) for name in ("erf", "erfc", "quantized_linear", "quantized_conv")}
ONLY_IN_GRAPHS = {
    ("torch", name) for name in ("cond", "loop", "scan", "take_along_axis", "nonzero", "suppress")
}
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


def _forms():
    """Each portable form, with the name of what it stands for. A kept table is its definition."""
    names = {function: name for name, function in PRIMITIVES.items()}
    for (domain, op_type), versions in KERNELS.items():
        names.update({k.function: qualified_name(domain, op_type) for k in versions.values()})
    found = {}
    for table in (TUNED, RESCUES):
        for definition, forms in table.items():
            for form in (form for form in forms if form.__module__ != tables.__name__):
                name = names[definition]
                found[name, form] = pytest.param(
                    name,
                    form,
                    definition if table is RESCUES else None,
                    id=f"{name}-{form.__name__}",
                )
    return list(found.values())


@pytest.mark.full_on_jax
@pytest.mark.parametrize(("name", "form", "rescued"), _forms())
def test_portable_form_agrees_with_its_definition(
    library, name, form, rescued, monkeypatch, pytestconfig
):
    assert name in SWEEPS, "draw arguments for it in tests/backends/calls_of_tuned_forms.py"

    def with_care(ctx, *args, **kwargs):
        return form(ctx, partial(rescued, ctx), *args, **kwargs)

    if rescued:
        monkeypatch.setattr(Context, "is_in_range", lambda *args: False)
        monkeypatch.setattr(Context, "assume", lambda *args: False)
    wanted = 2 if library.name == "jax" else 40 if pytestconfig.getoption("full") else 6
    sweep, seeds = SWEEPS[name], range(MOST_TRIES * wanted)
    accepted = (
        seed for seed in seeds if sweep.agrees(library, seed, with_care if rescued else form)
    )
    assert len(list(islice(accepted, wanted))) == wanted, "it declined nearly every call"
