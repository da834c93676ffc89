"""The transforms of torch and JAX under one set of names. Each takes a `Runner` first."""

import pytest


def record(runner, function, arrays):
    """The function as `jax.jit` or `make_fx` has it after one trace, on these arrays."""
    if runner.name == "jax":
        import jax

        return jax.jit(function)
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda *given: function(*given))(*arrays)


def vmap(runner, function, axes=0):
    if runner.name == "jax":
        import jax

        return jax.vmap(function, axes)
    import torch

    return torch.vmap(function, axes)


def grad(runner, function):
    """The gradient of a scalar by the first argument, which may be nested lists and dicts."""
    if runner.name == "jax":
        import jax

        return jax.grad(function)
    import torch

    return torch.func.grad(function)


def at_once(runner, function):
    """For JAX, one compilation is quicker than one for each operation. torch just runs."""
    if runner.name != "jax":
        return function
    import jax

    return jax.jit(function)


def export(runner, function, shapes, examples):
    """The function as `jax.export` or `torch.export` has it. A text in a shape is symbolic."""
    if runner.name == "jax":
        import jax

        scope = jax.export.SymbolicScope()
        sizes = [jax.export.symbolic_shape(",".join(map(str, s)), scope=scope) for s in shapes]
        abstract = map(jax.ShapeDtypeStruct, sizes, [x.dtype for x in examples])
        return at_once(runner, jax.export.export(jax.jit(function))(*abstract).call)
    import torch

    class Function(torch.nn.Module):
        def forward(self, *arrays):
            return function(*arrays)

    require_symbols(runner)
    free = torch.export.Dim.DYNAMIC
    axes = tuple({i: free for i, size in enumerate(s) if isinstance(size, str)} for s in shapes)
    module = function if isinstance(function, torch.nn.Module) else Function()
    return torch.export.export(module, tuple(examples), dynamic_shapes=(axes,)).module()


def require_symbols(runner):
    if runner.name == "torch":
        import torch

        if torch.__version__ < "2.9":
            pytest.skip("this torch lacks `Dim.DYNAMIC`, or gradients of its control flow")
