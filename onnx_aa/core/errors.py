"""The errors and warnings of onnx_aa. Each message says what is wrong, why, and how to fix it."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every error that onnx_aa raises."""

    def locate(self, where: str) -> None:
        """Put the node or file that the error belongs to in front of its message."""
        self.args = (f"{where}: {self}",)


class NoKernelError(Error):
    """No kernel implements this operator, or none at this opset."""

    def __init__(self, message: str, op_type: str = "", domain: str = "") -> None:
        super().__init__(message)
        self.op_type = op_type
        self.domain = domain


class InvalidOutputCountError(Error):
    """An operator was asked for more or fewer outputs than it has."""


class InvalidArgumentError(Error):
    """An input, attribute, feed or option is not acceptable."""


class InvalidValueError(InvalidArgumentError, ValueError):
    """One for which onnxruntime's clients expect a ValueError, such as a missing feed."""


class TracedValueError(InvalidArgumentError):
    """A value is needed on the host, but has none while the library is tracing."""


class SymbolicSizeError(TracedValueError):
    """A number is needed, where the library's trace has a symbolic size."""


class NarrowingError(InvalidArgumentError):
    """A value needs the 64 bits that its library leaves out. The work is then done with them."""


class InvalidModelError(Error):
    """A model cannot be read, or breaks the rules of ONNX."""


class LimitError(Error):
    """The work would go past one of the `Limits`."""


class TerminatedError(Error):
    """The caller stopped the run."""


class DeviceInitError(Error):
    """An array library or its device cannot be started."""


class DispatchError(Error):
    """The array library or device could not run a valid operation."""


class FallbackWarning(UserWarning):
    """Work runs somewhere other than where it was asked to."""


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put `where` in front of the message of any error of ours that the block raises."""
    try:
        yield
    except Error as error:
        error.locate(where)
        raise
