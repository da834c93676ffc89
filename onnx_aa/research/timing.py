"""Times several functions in turn, so that a noisy machine slows them all alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from statistics import median

ROUNDS = 7
_BURST_SECONDS = 0.25
_PAUSE_SECONDS = 0.15
"""Idle worker threads spin for a while, and would take cores from the next library."""


def interleave(functions: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Seconds for each call: the median over the rounds of the best in a short burst of calls."""
    for function in functions.values():
        function()
        function()
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            time.sleep(_PAUSE_SECONDS)
            times[name].append(_burst(function))
    return {name: median(samples) for name, samples in times.items()}


def _burst(function: Callable[[], object]) -> float:
    samples: list[float] = []
    end = time.perf_counter() + _BURST_SECONDS
    while (start := time.perf_counter()) < end or not samples:
        function()
        samples.append(time.perf_counter() - start)
    return min(samples)
