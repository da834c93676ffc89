"""Runs the subgraphs of a search. As in onnxruntime, their inputs' names say what they take."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError, InvalidModelError
from onnx_aa.core.value_types import Array, element_type
from onnx_aa.kernels._checks import check_shape
from onnx_aa.kernels._kernel import Body
from onnx_aa.kernels.search._options import BeamOptions
from onnx_aa.primitives.matmul import upcast

_NOT_CACHES = {
    *("input_ids", "position_ids", "attention_mask", "encoder_input_ids", "encoder_attention_mask"),
    *("encoder_hidden_states", "past_sequence_length", "beam_width", "cache_indirection"),
}


def prompt_of(ctx: Context, options: BeamOptions) -> Array:
    """The tokens with which the decoder starts."""
    input_ids = options["input_ids"]
    if "encoder" not in options:
        check_shape("input_ids", input_ids, ("batch", "length"))
        return input_ids
    check_shape("input_ids", input_ids, ("batch", "length"), ("batch", "features", "frames"))
    given, start = options.get("decoder_input_ids"), options.get("decoder_start_token_id", -1)
    check_shape("decoder_input_ids", given, (input_ids.shape[0], "length"))
    if given is None and start < 0:
        raise InvalidArgumentError('there is no decoder_start_token_id. Give "decoder_input_ids".')
    return ctx.asarray([[start]] * input_ids.shape[0], ctx.xp.int32) if given is None else given


def decode(
    ctx: Context, prompt: Array, width: int, options: BeamOptions
) -> Generator[Array, tuple[list[list[int]], list[int]], None]:
    """Yield the next token's logits for each row. Then take the longer rows, and their parents."""
    xp, take, batch = ctx.xp, ctx.primitives.take, prompt.shape[0]
    input_ids, decoder, max_length = options["input_ids"], options["decoder"], options["max_length"]
    item_of_row = xp.arange(batch * width, dtype=ctx.index_dtype, device=ctx.device) // width
    mask = options.get("attention_mask")
    check_shape("attention_mask", mask, input_ids.shape)
    is_real = xp.astype(input_ids != options["pad_token_id"], xp.int32)
    counts = xp.cumulative_sum(is_real, axis=-1, dtype=xp.int32)

    # The first logits and caches come from the encoder, or else from the decoder's first step.
    feeds, results, cross = {"input_ids": prompt}, [], []
    if encoder := options.get("encoder"):
        mask = xp.astype(counts > 0, xp.int32) if mask is None else mask  # Padding on the left.
        feeds |= {"encoder_input_ids": input_ids, "encoder_attention_mask": mask}
        cross = _run(ctx, encoder, feeds | {"decoder_input_ids": prompt}, [])
        if "decoder_input_ids" in encoder.declared_inputs and len(cross) > 2:
            logits, feeds["encoder_hidden_states"], *caches = cross
            results, cross = [logits, *caches[: len(caches) // 2]], caches[len(caches) // 2 :]
    else:
        feeds["attention_mask"] = is_real if mask is None else mask
        feeds["position_ids"] = (counts - 1) * is_real
    feeds = {name: take(x, item_of_row, axis=0) for name, x in feeds.items()}
    results, cross = ([take(x, item_of_row, axis=0) for x in xs] for xs in (results, cross))
    next_position = None if encoder else take(counts[:, -1:], item_of_row, axis=0)

    # The caches themselves follow their beams, so each beam reads only its own.
    is_buffer = "past_sequence_length" in decoder.declared_inputs
    own = xp.arange(width, dtype=xp.int32, device=ctx.device)[:, None]
    feeds["cache_indirection"] = xp.broadcast_to(own, (batch, width, max_length))
    feeds["beam_width"] = ctx.asarray([width], xp.int32)
    feeds["past_sequence_length"] = ctx.asarray([0], xp.int32)
    count = len(decoder.declared_inputs.keys() - _NOT_CACHES) - len(cross)
    if not results:
        empty = _empty_caches(ctx, decoder, batch * width, max_length * is_buffer)[:count]
        results = _run(ctx, options.get("init_decoder", decoder), feeds, [*empty, *cross])

    while True:
        check_shape("logits", results[0], (batch * width, "length", "vocabulary"))
        size = options.get("vocab_size", -1)
        rows, parents = yield upcast(ctx, results[0][:, -1, : size if size > 0 else None])
        caches = results[1 : 1 + count]
        if parents != list(range(len(rows))):
            caches = [take(x, ctx.asarray(parents), axis=-4) for x in caches]
        caches = [_with_rows(ctx, x, max_length) for x in caches] if is_buffer else caches
        tokens = feeds["input_ids"] = ctx.asarray([row[-1:] for row in rows], xp.int32)
        feeds["past_sequence_length"] = ctx.asarray([len(rows[0]) - 1], xp.int32)
        if next_position is not None:
            feeds["position_ids"], next_position = next_position, next_position + 1
            feeds["attention_mask"] = xp.concat(
                [feeds["attention_mask"], xp.ones_like(tokens)], axis=1
            )
        elif (decoder.input_shapes[0] or ())[1:] != (1,):  # It asks for all the tokens.
            feeds["input_ids"] = ctx.asarray(rows, xp.int32)
        results = _run(ctx, decoder, feeds, [*caches, *cross])


def _run(
    ctx: Context, body: Body, feeds: Mapping[str, Array], caches: Sequence[Array]
) -> list[Array]:
    """A subgraph's outputs. The inputs that `feeds` does not name are its caches, in order."""
    names = [name for name in body.declared_inputs if name not in feeds]
    if len(names) != len(caches):
        raise InvalidModelError(
            f"a subgraph takes {names}, for which there are {len(caches)} caches. Name its other "
            "inputs as onnxruntime's convert_generation does."
        )
    given = {**feeds, **dict(zip(names, caches, strict=True))}
    return list(map(ctx.to_device, body(*(given[name] for name in body.declared_inputs))))


def _with_rows(ctx: Context, cache: Array, rows: int) -> Array:
    room = [*[(0, 0)] * (cache.ndim - 2), (0, rows - cache.shape[-2]), (0, 0)]
    return ctx.primitives.pad(cache, room, value=0.0)


def _empty_caches(ctx: Context, decoder: Body, rows: int, length: int) -> list[Array]:
    """Each is [rows, heads, length, size], or two of those stacked."""
    caches = []
    for (name, type_), declared in zip(
        decoder.declared_inputs.items(), decoder.input_shapes, strict=False
    ):
        if name not in _NOT_CACHES:
            heads, _, size = (None, None, None, *(declared or ()))[-3:]
            if not (declared and heads and size):
                raise InvalidModelError(f'"{name}" does not declare its heads and their size.')
            shape = (*(2,) * (len(declared) - 4), rows, heads, length, size)
            caches.append(
                ctx.xp.zeros(shape, dtype=ctx.dtype(element_type(type_)), device=ctx.device)
            )
    return caches
