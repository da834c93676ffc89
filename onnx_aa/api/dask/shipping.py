"""A model in a form that can be pickled, and that loads once in each process it is sent to."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from threading import Lock
from typing import Any
from uuid import uuid4

import numpy as np
import onnx_ir as ir

from onnx_aa.api.session import Session, with_declared_types
from onnx_aa.core.transfer import to_numpy
from onnx_aa.core.value_types import NUMPY_DTYPES, Value, tensor_to_numpy

_MAX_RECENT = 2
_recent: OrderedDict[str, Session] = OrderedDict()
"""The latest sessions of this process, so that a model that is sent again is not loaded again."""
_loading = Lock()


class Shipment:
    """A model with its weights, wherever they were stored, and what goes with every run."""

    def __init__(
        self, model: ir.Model, options: Mapping[str, Any], feeds: Mapping[str, Value]
    ) -> None:
        """This takes the weights out of `model`: a protobuf cannot hold more than 2 GB."""
        self.token = uuid4().hex
        self.feeds = to_numpy(feeds)
        weights = {}
        for name, value in model.graph.initializers.items():
            if (tensor := value.const_value) is not None and tensor.dtype != ir.DataType.STRING:
                weights[name] = tensor_to_numpy(tensor)
                value.const_value = ir.Tensor(np.empty(0, NUMPY_DTYPES[tensor.dtype]), name=name)
        weights.update(to_numpy(options.get("weights") or {}))
        self._model = ir.to_proto(model).SerializeToString()
        self._options = {**options, "weights": weights}
        self._session: Session | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}

    def session(self) -> Session:
        with _loading:
            if self._session is None:
                session = _recent.get(self.token) or Session(self._model, **self._options)
                self._session = with_declared_types(session)
                _recent[self.token] = self._session
                if len(_recent) > _MAX_RECENT:
                    _recent.popitem(last=False)
            return self._session
