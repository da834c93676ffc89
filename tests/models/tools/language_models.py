"""Tiny random language models, as the genai builder takes them."""

VOCABULARY = 96
WINDOW = 4

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "initializer_range": 0.15,
}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": WINDOW, "query_pre_attn_scalar": 16},
    "phi": {"num_key_value_heads": 4, "hidden_size": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": WINDOW,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
}


def _mxfp4_experts(config):
    """The builder quantises gpt-oss from the 4-bit tensors that its real checkpoints have."""
    import torch

    tensors, hidden, inner = {}, config.hidden_size, config.intermediate_size
    for layer in range(config.num_hidden_layers * (config.model_type == "gpt_oss")):
        for name, shape in {"gate_up": (2 * inner, hidden), "down": (hidden, inner)}.items():
            name = f"model.layers.{layer}.mlp.experts.{name}_proj"
            blocks = (config.num_local_experts, shape[0], shape[1] // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(121, 124, blocks, dtype=torch.uint8)
    return tensors


def save_random_model(architecture, folder):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = _SIZES | ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # Biases and norms start as constants, which hide faults.
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, state_dict=model.state_dict() | _mxfp4_experts(config))
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
