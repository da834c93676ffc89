"""Recipes for onnxruntime's operators of decoding, searching, diffusion and cropping."""

from __future__ import annotations

import onnx.parser
from onnx_ir import DataType

from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.research.generation.draw import Draw, recipe
from onnx_aa.research.generation.layers import matmul
from onnx_aa.research.generation.shapes import range_
from onnx_aa.research.generation.windows import convolution_shapes

recipe("Range", domain=MICROSOFT)(range_)
recipe("TransposeMatMul", domain=MICROSOFT)(matmul)


@recipe("ConvTransposeWithDynamicPads", domain=MICROSOFT)
def conv_transpose_with_dynamic_pads(d: Draw) -> None:
    rank, channels, maps = d.integers(3, 1, 2)
    d.tensors(-1, 1, X=[1, channels, *d.integers(rank, 3, 4)], B=[maps])
    d.tensor("W", [channels, maps, *d.integers(rank, 1, 3)], -1, 1)
    d.set(Pads=d.integers(2 * rank, 0, 1))
    d.maybe(strides=d.integers(rank, 1, 2), dilations=d.integers(rank, 1, 2))


@recipe("NhwcConv", domain=MICROSOFT)
def nhwc_conv(d: Draw) -> None:
    image, weights = ([n, *sizes, channels] for n, channels, *sizes in convolution_shapes(d))
    d.tensors(-1, 1, X=image, W=weights, B=weights[:1])


@recipe("GroupNorm SkipGroupNorm", domain=MICROSOFT)
def group_norm(d: Draw) -> None:
    batch, groups, size, *image = d.integers(5, 2, 3)
    channels, is_last = groups * size, d.integer(0, 1)
    shape = [batch, *image, channels] if is_last else [batch, channels, *image]
    d.tensors(X=shape, skip=d.pick(shape, [batch, channels]))
    d.tensors(-1, 1, gamma=[channels], beta=[channels], bias=[channels])
    d.maybe(groups=groups, activation=d.integer(0, 1), epsilon=0.25)
    d.set(channels_last=is_last)
    d.some_outputs()


@recipe("BiasAdd BiasSplitGelu", domain=MICROSOFT)
def biased(d: Draw) -> None:
    shape = [*d.integers(2, 1, 3), 2 * d.integer(1, 4)]
    d.tensors(X=shape, bias=shape[-1:], skip=shape)


@recipe("CropAndResize", domain=MICROSOFT)
def crop_and_resize(d: Draw) -> None:
    shape, boxes = d.integers(4, 1, 4), d.integer(1, 3)
    d.tensor("X", shape)
    d.tensor("batch_indices", [boxes], 0, shape[0] - 1)
    # These are exact, so that no rounding decides which pixels are read.
    d.set(rois=d.rng.randint(-1, 10, (boxes, 4)) / 8, crop_size=d.sample([1, 2, 3, 5], 2))
    d.maybe(mode=d.pick("bilinear", "nearest"), extrapolation_value=-3.0)


@recipe("GatedDeltaNet", domain=MICROSOFT)
def gated_delta_net(d: Draw) -> None:
    *tokens, heads, size, value_size = d.integers(5, 1, 3)
    keys, gates = [*tokens, d.pick(1, heads), size], [*tokens, heads]
    for name, shape in {"query": keys, "key": keys, "value": [*gates, value_size]}.items():
        d.tensor(name, shape, -1, 1)
    d.type("decay", [d.type("query")])
    d.tensor("decay", d.pick(gates, [*gates, size]), -1, 0)
    d.tensor("beta", gates, 0, 1)
    d.tensors(initial_state=[tokens[0], heads, value_size, size])
    d.maybe(scale=0.5, beta_activation="sigmoid", qk_l2_norm=1)
    if d.chance():
        d.set(gate_activation=d.pick("softplus", "sigmoid"), a_log=d.floats(heads))
        d.set(dt_bias=d.floats(heads))
    d.outputs, d.precision = 2, DataType.FLOAT


@recipe("DecoderMaskedMultiHeadAttention", domain=MICROSOFT)
def decoder_masked_attention(d: Draw) -> None:
    batch, beams, heads, rows = d.integers(4, 1, 3)
    for name in ("query", "key", "value"):
        d.tensor(name, [batch * beams, 1, heads * 4], -1, 1)
    for name in ("past_key", "past_value"):
        d.tensor(name, [batch * beams, heads, rows, 4], -1, 1)
    d.tensor("cache_indirection", [batch, beams, rows], 0, beams - 1)
    d.tensors(-1, 1, bias=[heads * 12])
    d.set(past_sequence_length=[d.integer(0, rows - 1)], beam_width=[beams])
    d.set(num_heads=heads, past_present_share_buffer=1, scale=d.pick(None, 0.25))
    d.outputs, d.precision = 3, DataType.FLOAT


@recipe("SparseAttention", domain=MICROSOFT)
def sparse_attention(d: Draw) -> None:
    steps = d.pick(1, 48)
    for name, width in {"query": 32, "key": 16, "value": 16}.items():
        d.tensor(name, [1, steps, width], -1, 1)
    d.tensors(-1, 1, past_key=[1, 1, 48, 16], past_value=[1, 1, 48, 16])
    d.set(block_row_indices=[[0, 1, 2, 4]] * 2, block_col_indices=[[0, 1, 0, 2], [0, 1, 1, 2]])
    d.set(total_sequence_length=48, key_total_sequence_lengths=[48])
    d.maybe(num_heads=2, kv_num_heads=1, sparse_block_size=16, scale=0.5)
    d.outputs, d.precision = 3, DataType.FLOAT


@recipe("GreedySearch BeamSearch WhisperBeamSearch", domain=MICROSOFT)
def search(d: Draw) -> None:
    """The decoder looks its logits up by the last token and its position. None ends early."""
    table = ", ".join(map(str, d.floats(125, -3, 3)))
    decoder = f"""decoder (int32[B,S] input_ids, int32[B,S] position_ids,
        int32[B,T] attention_mask, float[2,B,1,P,1] past_0)
        => (float[B,S,5] logits, float[2,B,1,P,1] present_0)
        <float[25,5] table = {{{table}}}, int32 five = {{5}}> {{
      first = Mul(position_ids, five)
      row = Add(first, input_ids)
      logits = Gather(table, row)
      present_0 = Identity(past_0)
    }}"""
    d.type("input_ids", [DataType.INT32])
    d.type("repetition_penalty", [DataType.FLOAT])
    d.tensor("input_ids", d.integers(2, 1, 2), 0, 3)
    d.set(decoder=onnx.parser.parse_graph(decoder), eos_token_id=4, pad_token_id=4)
    d.set(max_length=[5], min_length=[5], num_beams=[2], num_return_sequences=[1])
    d.set(length_penalty=[1.0])  # onnxruntime needs it, though it is optional.
    d.maybe(repetition_penalty=[1.5])
