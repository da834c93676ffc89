"""Stream a language model's reply, a token at a time.

    pip install onnxruntime-genai torch transformers
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
        -e cpu -p int4 -o smollm2
    python examples/chat.py smollm2 "Why is the sky blue?" --backend torch
"""

import json
import re
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import onnx_aa as aa

DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def empty_cache(session: aa.Session, decoder: dict) -> dict:
    """A sliding cache has a fixed number of rows. The others start with none."""
    sizes = {
        "batch_size": 1,
        "past_sequence_length": 0,
        "past_sliding_length": decoder.get("sliding_window", {}).get("window_size"),
        "kv_cache_dim": decoder["head_size"],
    }
    return {
        value.name: np.zeros([sizes.get(size, size) for size in value.shape], DTYPES[value.type])
        for value in session.get_inputs()
        if value.name.startswith("past")
    }


def generate(session: aa.Session, config: dict, tokens: list[int], most: int) -> Iterator[int]:
    """The likeliest next token, until the model ends its turn or has no room left."""
    cache, total = empty_cache(session, config["decoder"]), len(tokens)
    for length in range(total, min(total + most, config["context_length"])):
        feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, length), np.int64)}
        results = session(feeds | cache)
        # The cache goes back in as the backend's own arrays, so that it can grow in place.
        cache = {name: results[re.sub(r"^past\w*", "present", name)] for name in cache}
        tokens = [int(aa.to_numpy(results["logits"][0, -1, :]).argmax())]
        if tokens[0] in np.atleast_1d(config["eos_token_id"]):
            return
        yield tokens[0]


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="what onnxruntime-genai's builder wrote")
    parser.add_argument("message")
    parser.add_argument("--backend", default="numpy", help="numpy, torch or jax")
    parser.add_argument("--device", help='such as "cuda"')
    parser.add_argument("--tokens", type=int, default=256, help="the longest reply")
    arguments = parser.parse_args()

    if not (settings := arguments.folder / "genai_config.json").is_file():
        parser.error(f"there is no {settings}. Give a folder that the builder wrote.")
    config = json.loads(settings.read_text(encoding="utf-8"))["model"]
    tokenizer, text = AutoTokenizer.from_pretrained(arguments.folder), arguments.message
    if is_chat := bool(tokenizer.chat_template):
        turns = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text, add_special_tokens=not is_chat)
    if not 0 < len(prompt) < config["context_length"]:
        parser.error(
            f"the message has {len(prompt)} tokens. Give 1 to {config['context_length'] - 1}."
        )

    model = arguments.folder / config["decoder"]["filename"]
    session = aa.Session(model, arguments.backend, arguments.device)
    streamer = TextStreamer(tokenizer, skip_special_tokens=True)
    for token in generate(session, config, prompt, arguments.tokens):
        streamer.put(np.array([token]))
    streamer.end()


if __name__ == "__main__":
    main()
