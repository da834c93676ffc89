"""A run that keeps the values of a main graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_aa.api.session import Session
from onnx_aa.core.libraries import host
from onnx_aa.core.value_types import Value
from onnx_aa.research.comparison.engines import Feeds
from onnx_aa.research.watch import Watcher
from onnx_aa.runtime.plan import Step


class Recording(Watcher):
    """One run on NumPy, as written."""

    def __init__(self, session: Session, feeds: Feeds, progress: Callable[[str], None]) -> None:
        super().__init__(session, host())
        self._progress = progress
        self.values: dict[ir.Value, Value] = {}
        """What each node of the main graph gave, in the order of the run."""
        self.outputs = self.run(feeds)

    def computed(self, step: Step, node: ir.Node, outputs: Sequence[ir.Value]) -> None:
        if not self.path:
            self._progress(f"value {len(self.values) + 1:,} of a run of {self.total:,} nodes")
            self.values.update({value: self.shared(value) for value in outputs})
