"""Random numbers as a pure function of a seed, the same in every library and under every trace.

The generator is Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as
1, 2, 3"). It needs only int32 arithmetic that wraps, which every library has.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable
from functools import cached_property
from math import prod, tau
from typing import Any, Literal, NamedTuple

import numpy as np
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import backend_of, host, library_of
from onnx_aa.core.run import running
from onnx_aa.core.value_types import INTEGERS, NUMPY_DTYPES, Array

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_BITS = 24
"""As many as float32 holds."""


class Numbers(NamedTuple):
    """What is to be drawn."""

    distribution: Literal["uniform", "normal"]
    parameters: tuple[float, float]
    """The lower and upper bound, or the mean and standard deviation."""
    shape: tuple[int, ...]
    type: DataType


class Stream:
    """The draws of one call. `seed` is asked for at the first; None stands for fresh entropy."""

    def __init__(self, seed: Callable[[], Any] | None) -> None:
        self._seed = seed
        self.count = 0

    @classmethod
    def of(cls, seed: Any) -> Stream:
        stream = cls(None if seed is None else lambda: seed)
        if seed is not None:
            stream._key  # noqa: B018 - a bad seed is refused even if nothing is drawn.
        return stream

    @property
    def has_seed(self) -> bool:
        return self._seed is not None

    @property
    def is_traced(self) -> bool:
        return self.has_seed and not self._key[0].is_host

    def in_use(self) -> running:
        return running(stream=self)

    @np.errstate(all="ignore")
    def sample(self, request: Numbers) -> Array:
        """On the host, unless the seed is traced."""
        backend, key = self._key
        xp, device = backend.xp, backend.device
        positions = xp.arange(prod(request.shape), dtype=xp.int32, device=device)
        words = threefry(key, (positions, xp.full_like(positions, self.count)))
        self.count += 1
        dtype = backend.dtype(request.type)
        wide = dtype if request.type == DataType.DOUBLE else xp.float32
        u, v = (xp.astype(word & (2**_BITS - 1), wide) / 2**_BITS for word in words)
        first, second = request.parameters
        if request.distribution == "normal":
            y = first + second * xp.sqrt(-2 * xp.log1p(-u)) * xp.cos(tau * v)
        else:
            # Rounding must not reach the upper bound, which is excluded.
            start, end = np.array([first, second], NUMPY_DTYPES[request.type])
            last = float(np.nextafter(end, start))
            y = xp.clip(first + (second - first) * u, min(first, last), max(first, last))
        return xp.reshape(xp.astype(y, dtype), request.shape)

    @cached_property
    def _key(self) -> tuple[Backend, tuple[Array, Array]]:
        """The seed's high and low 32 bits, with the backend that holds them."""
        seed: Any = secrets.randbits(64) if self._seed is None else self._seed()
        if isinstance(seed, int) and -(2**63) <= seed < 2**64:
            seed = np.uint64(seed % 2**64)
        backend = backend_of(seed) if library_of(seed) else None
        words: Array = seed if backend is None else backend.key_data(seed)
        type_ = None if backend is None else transfer.type_of(words)
        if backend is None or type_ not in INTEGERS or words.shape not in ((), (2,)):
            raise InvalidArgumentError(
                f"seed={seed!r:.80} is no seed. Give one integer of at most 64 bits, or a JAX key."
            )
        if not backend.is_traced(words):
            backend, words = host(), transfer.to_numpy(words)
        xp = backend.xp
        high, low = (words[0], words[1]) if words.shape else (words >> 16 >> 16, words)
        return backend, (xp.astype(high, xp.int32), xp.astype(low, xp.int32))


def threefry(key: tuple[Array, Array], counter: tuple[Array, Array]) -> tuple[Array, Array]:
    """Two random int32 words for each pair of counters."""
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << bits) | ((y >> (32 - bits)) & (2**bits - 1))) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return x, y
