"""The check for an attribute that names one of a few choices."""

from collections.abc import Collection

from onnx_aa.core.errors import InvalidArgumentError


def check_choice(name: str, value: str | int, choices: Collection[str | int]) -> None:
    if value not in choices:
        raise InvalidArgumentError(
            f'"{name}" is {value!r}, which this operator does not know. Choose from: '
            f"{', '.join(map(str, choices))}."
        )
