"""Shows on stderr how far a long run has come."""

from __future__ import annotations

import sys
from time import monotonic

QUIET_SECONDS = 2.0
"""A run that is over sooner shows nothing."""


class Progress:
    """A terminal gets one line that is rewritten, and a log a new line every few seconds."""

    def __init__(self, is_wanted: bool, task: str = "Comparing") -> None:
        self._due = monotonic() + QUIET_SECONDS if is_wanted else float("inf")
        self._task, self._width = task, 0

    def __call__(self, state: str) -> None:
        if monotonic() < self._due:
            return
        line = f"{self._task}: {state}"
        if sys.stderr.isatty():
            self._rewrite(line)
            self._due = monotonic() + 0.1
        else:
            print(line, file=sys.stderr, flush=True)
            self._due = monotonic() + 5

    def close(self) -> None:
        if self._width:
            self._rewrite("")

    def _rewrite(self, line: str) -> None:
        print(f"{line:{self._width}}", end="\r", file=sys.stderr, flush=True)
        self._width = len(line)
