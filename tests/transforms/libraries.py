"""The transforms of torch and JAX under one set of names. Each takes a `Runner` first."""


def record(runner, function, arrays):
    """The function as `jax.jit` or `make_fx` has it after one trace, on these arrays."""
    if runner.name == "jax":
        import jax

        return jax.jit(function)
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda *given: function(*given))(*arrays)


def vmap(runner, function):
    if runner.name == "jax":
        import jax

        return jax.vmap(function)
    import torch

    return torch.vmap(function)
