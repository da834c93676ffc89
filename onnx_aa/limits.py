"""Bounds that turn a runaway model into a quick error."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one model may ask for. The defaults lie well above real models."""

    max_tensor_bytes: int = 2**35
    """The size of one tensor."""
    max_nodes: int = 1_000_000
    """The number of nodes once functions are expanded."""
    max_depth: int = 64
    """How deeply subgraphs and function calls may nest."""
    max_loop_trips: int = 1_000_000
    """The trips of one Loop."""
    check_indices: bool | None = None
    """Whether to check indices against their axis. None checks on CPUs, where nothing stalls."""
