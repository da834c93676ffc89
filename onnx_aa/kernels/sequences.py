"""Sequences, which are lists that never change, and optionals, which are a value or None."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.sequences import LISTS, SharedList
from onnx_aa.core.value_types import (
    UNKNOWN,
    Array,
    HostArray,
    SequenceOf,
    Type,
    Value,
    element_type,
    type_name,
)
from onnx_aa.kernels._checks import check_shape, normalize_axis
from onnx_aa.kernels._kernel import Anywhere, Body, Shaped, kernel
from onnx_aa.kernels.tensor.slicing import concat, cut

Attributes = Mapping[str, Any]


def _sequence_of_first(attributes: Attributes, input_types: Sequence[Type]) -> Type:
    return SequenceOf(input_types[0])


def _element_of_first(attributes: Attributes, input_types: Sequence[Type]) -> Type:
    return element_type(input_types[0])


def _empty_type(attributes: Attributes, input_types: Sequence[Type]) -> Type:
    return SequenceOf(attributes.get("dtype", DataType.FLOAT))


def _inserted_type(attributes: Attributes, input_types: Sequence[Type]) -> Type:
    sequence, tensor = input_types[:2]
    if element_type(sequence) not in (tensor, UNKNOWN):
        raise InvalidArgumentError(
            f"a {type_name(sequence)} cannot hold a {type_name(tensor)}. Cast the tensor."
        )
    return SequenceOf(tensor)


def _mapped_types(attributes: Attributes, input_types: Sequence[Type]) -> Type | Sequence[Type]:
    results = attributes["body"].infer(list(map(element_type, input_types)))
    return SequenceOf(UNKNOWN) if results is None else list(map(SequenceOf, results))


def _content_type(attributes: Attributes, input_types: Sequence[Type]) -> Type:
    if not input_types and "type" not in attributes:
        raise InvalidArgumentError("an empty optional has no type of its own. Give it in `type`.")
    type_: Type = input_types[0] if input_types else attributes["type"]
    return type_


@kernel("SequenceEmpty", since=11, output_types=_empty_type)
def sequence_empty(ctx: Context, dtype: DataType | None = None) -> list[Array]:
    """A sequence without tensors, of the element type `dtype`, or else float."""
    return []


@kernel("SequenceConstruct", since=11, halves=True, output_types=_sequence_of_first)
def sequence_construct(ctx: Context, inputs: Sequence[Array]) -> list[Array]:
    """The sequence of the inputs."""
    return list(inputs)


@kernel("SequenceLength", since=11)
def sequence_length(ctx: Context, input_sequence: Sequence[Shaped]) -> Array:
    """The number of tensors in a sequence."""
    return ctx.asarray(len(input_sequence), ctx.index_dtype)


@kernel("SequenceAt", since=11, output_types=_element_of_first)
def sequence_at(ctx: Context, input_sequence: Sequence[Array], position: int) -> Array:
    """input_sequence[position]. A negative position counts from the end."""
    return input_sequence[_place(position, len(input_sequence))]


@kernel("SequenceInsert", since=11, halves=True, output_types=_inserted_type)
def sequence_insert(
    ctx: Context, input_sequence: Sequence[Array], tensor: Array, position: int | None = None
) -> SharedList:
    """A new sequence with `tensor` before `position`, or else at the end."""
    length = len(input_sequence)
    place = length if position is None else _place(position, length, may_append=True)
    return SharedList.of(input_sequence).inserted(place, tensor)


@kernel("SequenceErase", since=11)
def sequence_erase(ctx: Context, input_sequence: Sequence[Array], position: int = -1) -> SharedList:
    """A new sequence without the tensor at `position`, or else without the last."""
    return SharedList.of(input_sequence).erased(_place(position, len(input_sequence)))


def _place(position: int, length: int, may_append: bool = False) -> int:
    last = length if may_append else length - 1
    if not -length <= position <= last:
        advice = f"Choose one from {-length} to {last}." if last >= 0 else "Insert one first."
        raise InvalidArgumentError(
            f"position {position} is out of range for a sequence of {length} tensors. {advice}"
        )
    return position + length if position < 0 else position


@kernel("SequenceMap", since=17, halves=True, output_types=_mapped_types)
def sequence_map(
    ctx: Context, input_sequence: Anywhere, additional_inputs: Sequence[Anywhere], body: Body
) -> tuple[list[Anywhere], ...]:
    """y[i] = body(input_sequence[i], *others), as one sequence for each output of the body.

    An additional input that is a sequence gives its element i, and a tensor is passed whole.
    """
    length = len(input_sequence)
    columns = [x if isinstance(x, (*LISTS, tuple)) else [x] * length for x in additional_inputs]
    if len(lengths := {length, *map(len, columns)}) > 1:
        raise InvalidArgumentError(
            f"the sequences have the lengths {sorted(lengths)}. Give them all the same one."
        )
    if not length:
        return tuple([] for _ in ctx.output_types)
    rows = [body(*sample) for sample in zip(input_sequence, *columns, strict=True)]
    return tuple(map(list, zip(*rows, strict=True)))


@kernel("SplitToSequence", since=11, halves=True, output_types=_sequence_of_first)
def split_to_sequence(
    ctx: Context, input: Array, axis: int, keepdims: bool, split: HostArray | None = None
) -> list[Array]:
    """The parts of `input` along `axis`, as a sequence.

    `split` is their sizes, or one size for all but a shorter last part. By default that is 1, and
    parts of that one size lose the axis unless `keepdims`.
    """
    axis = normalize_axis(axis, input.ndim)
    size = input.shape[axis]
    check_shape("split", split, (), ("parts",))
    if split is None or (split.ndim == 0 and split.item() == 1):
        parts = cut(input, axis, [1] * size)
        return parts if keepdims else [ctx.xp.squeeze(part, axis=axis) for part in parts]
    if split.ndim:
        return cut(input, axis, split.tolist())
    chunk = split.item()
    if chunk < 1:
        raise InvalidArgumentError(f"split is {chunk}. Give a size of 1 or more.")
    return cut(input, axis, [min(chunk, size - start) for start in range(0, size, chunk)])


@kernel("ConcatFromSequence", since=11, output_types=_element_of_first)
def concat_from_sequence(
    ctx: Context, input_sequence: Sequence[Array], axis: int, new_axis: bool
) -> Array:
    """Join a sequence's tensors along `axis`, or with `new_axis` stack them along a new one."""
    if not input_sequence:
        raise InvalidArgumentError("an empty sequence has no shape to join. Insert a tensor first.")
    tensors = list(input_sequence)
    if not new_axis:
        return concat(ctx, tensors, axis)
    if len(shapes := {tuple(x.shape) for x in tensors}) > 1:
        raise InvalidArgumentError(
            f"cannot stack tensors of the shapes {sorted(shapes)}. Give them all the same one."
        )
    return ctx.xp.stack(tensors, axis=normalize_axis(axis, tensors[0].ndim + 1))


@kernel("Optional", since=15, halves=True, output_types=_content_type)
def optional(ctx: Context, input: Value = None, type: Type | None = None) -> Value:
    """An optional that holds `input`, or else an empty one of the given `type`."""
    return input


@kernel("OptionalHasElement", since=15)
def optional_has_element(ctx: Context, input: Shaped = None) -> Array:
    """Whether the input is given, and is no empty optional."""
    return ctx.asarray(input is not None)


@kernel("OptionalGetElement", since=15, halves=True, output_types=_content_type)
def optional_get_element(ctx: Context, input: Value) -> Value:
    """The value that an optional holds. An empty one is an error."""
    if input is None:
        raise InvalidArgumentError("the optional is empty. Test it with OptionalHasElement first.")
    return input
