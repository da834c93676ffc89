"""The transforms of torch and JAX under one set of names. Each takes a `Runner` first."""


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

    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
