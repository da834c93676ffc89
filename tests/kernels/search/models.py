"""Searches around tiny decoders, with the inputs and outputs that convert_generation gives them."""

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

from tests.kernels.floats import normal

VOCABULARY, EOS, PAD = 12, 3, 0
WEIGHTS = {
    "words": normal(VOCABULARY, 8),
    "places": normal(40, 8),
    "projection": normal(8, 24) / 2,
    "bias": normal(24),
    "head": normal(8, VOCABULARY) / 2,
    "mixer": normal(8, 8) / 2,
}
_ATTEND = "com.microsoft.MultiHeadAttention <num_heads = 2>"


def _heads(*names):
    return ", ".join(f"float[B,2,{name}_length,4] {name}" for name in names)


def gpt(is_buffer=False):
    more = (", int32[1] past_sequence_length", ", past_present_share_buffer = 1")
    length, attribute = more if is_buffer else ("", "")
    return f"""decoder (int32[B,S] input_ids, int32[B,S] position_ids, int32[B,T] attention_mask,
        float[2,B,2,P,4] past_0{length})
        => (float[B,S,{VOCABULARY}] logits, float[2,B,2,T,4] present_0) {{
      word = Gather(words, input_ids)
      place = Gather(places, position_ids)
      x = Add(word, place)
      y, present_0 = com.microsoft.Attention <num_heads = 2, unidirectional = 1{attribute}>
        (x, projection, bias, attention_mask, past_0{', "", past_sequence_length' * is_buffer})
      z = Add(x, y)
      logits = MatMul(z, head)
    }}"""


def _step(ids, past, cross, mask):
    return f"""
      x = Gather(words, {ids})
      own, present_key_self_0, present_value_self_0 =
        com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1> (x, x, x{past})
      other = {_ATTEND}(own, {cross}_key_cross_0, {cross}_value_cross_0{mask})
      mixed = MatMul(other, mixer)
      z = Sum(x, own, mixed)
      logits = MatMul(z, head)"""


_MASK = ', "", encoder_attention_mask'
_SELF, _CROSS = (_heads(f"present_key_{x}_0", f"present_value_{x}_0") for x in ("self", "cross"))
_LOGITS = f"float[B,S,{VOCABULARY}] logits"


def decoder(has_mask=True, is_buffer=False):
    pasts = [f"past_{side}_{x}_0" for x in ("self", "cross") for side in ("key", "value")]
    buffer = ", int32[1] past_sequence_length, int32[1] beam_width, int32[A,W,M] cache_indirection"
    past = ', "", "", "", past_key_self_0, past_value_self_0'
    past += ", past_sequence_length, cache_indirection" * is_buffer
    return f"""decoder (int32[B,1] input_ids, {"int32[B,E] encoder_attention_mask," * has_mask}
        {_heads(*pasts)}{buffer * is_buffer}) => ({_LOGITS}, {_SELF}) {{
      {_step("input_ids", past, "past", _MASK * has_mask)}
    }}"""


def encoder(takes_a_step=True, is_audio=False):
    text = "int32[B,E] encoder_input_ids, int32[B,E] encoder_attention_mask"
    inputs = "float[B,8,E] encoder_input_ids" if is_audio else text
    read = "Transpose <perm = [0, 2, 1]> (" if is_audio else "Gather(words, "
    outputs = f"{_LOGITS}, float[B,E,8] encoder_hidden_states, {_SELF}," * takes_a_step
    return f"""encoder ({inputs}{", int32[B,S] decoder_input_ids" * takes_a_step})
        => ({outputs} {_CROSS}) <int64[4] split = {{0, 0, 2, 4}}> {{
      read = {read}encoder_input_ids)
      encoder_hidden_states = MatMul(read, mixer)
      heads = Reshape(encoder_hidden_states, split)
      present_key_cross_0 = Transpose <perm = [0, 2, 1, 3]> (heads)
      present_value_cross_0 = Tanh(present_key_cross_0)
      {_step("decoder_input_ids", "", "present", _MASK * (not is_audio)) * takes_a_step}
    }}"""


_MASKS = "vocab_mask prefix_vocab_mask attention_mask"
_GREEDY = f"input_ids max_length min_length repetition_penalty {_MASKS}"
_BEAM = f"""input_ids max_length min_length num_beams num_return_sequences length_penalty
    repetition_penalty {_MASKS} decoder_input_ids logits_processor cross_qk_layer_head
    extra_decoding_ids temperature"""


def search(op_type, outputs=("sequences",), **arguments):
    """A model and its feeds. An argument is an input, an attribute, or a subgraph's text."""
    names = (_GREEDY if op_type == "GreedySearch" else _BEAM).split()
    arguments = {"min_length": 0, "repetition_penalty": 1.0, "length_penalty": 1.0, **arguments}
    feeds = {name: np.atleast_1d(arguments.pop(name)) for name in names if name in arguments}
    feeds = {n: x.astype("f" if x.dtype.kind == "f" else np.int32) for n, x in feeds.items()}
    arguments.pop("length_penalty", None)
    attributes = {"eos_token_id": EOS, "pad_token_id": PAD} | {
        name: onnx.parser.parse_graph(value) if isinstance(value, str) else value
        for name, value in arguments.items()
    }
    inputs = [f"the {name}" if name in feeds else "" for name in names]
    while not inputs[-1]:
        inputs.pop()
    feeds = {f"the {name}": x for name, x in feeds.items()}
    graph = helper.make_graph(
        [helper.make_node(op_type, inputs, outputs, domain="com.microsoft", **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [
            helper.make_tensor_value_info(name, 6 if name == "sequences" else 1, None)
            for name in filter(None, outputs)
        ],
        [numpy_helper.from_array(x, name) for name, x in WEIGHTS.items()],
    )
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=8), feeds
