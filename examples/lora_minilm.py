"""Tune MiniLM with LoRA, so that it groups sentences by mood, not topic, and save it as ONNX.

It needs peft, and downloads the model (90 MB) and its tokeniser from Hugging Face.
"""

import argparse
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer

import onnx_aa as aa

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TRAINING = ["film", "soup", "hotel"], ["lovely", "great", "awful", "dull"]
HELD_OUT = ["train ride", "concert", "coffee"], ["superb", "delightful", "dreadful", "poor"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path, help="the ONNX file to write")
parser.add_argument("--model", type=Path, help="another file of MiniLM, such as a 4-bit one")
arguments = parser.parse_args()
model = arguments.model or hf_hub_download(REPOSITORY, "onnx/model.onnx")
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()


def batch(topics, moods):
    """Feeds for a sentence on each topic in each mood, and which pairs are alike in mood."""
    encoded = tokenizer.encode_batch([f"The {t} was {mood}." for t in topics for mood in moods])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {name: torch.tensor([getattr(e, f) for e in encoded]) for name, f in fields.items()}
    is_glad = torch.tensor([True, True, False, False] * len(topics))
    return feeds, is_glad[:, None] == is_glad


def similarities(tokens, feeds):
    sums = (tokens * feeds["attention_mask"][..., None]).sum(1)
    sentences = torch.nn.functional.normalize(sums)
    return sentences @ sentences.T


def contrast(file):
    """How much nearer new sentences are to those of their own mood than to the others."""
    feeds, alike = batch(*HELD_OUT)
    found = similarities(aa.Session(file)(**feeds)["last_hidden_state"], feeds)
    return float(found[alike].mean() - found[~alike].mean())


torch.manual_seed(0)
module = aa.to_torch(model, layers=True)
module = get_peft_model(module, LoraConfig(target_modules=["query", "value"]))
module.print_trainable_parameters()

feeds, alike = batch(*TRAINING)
optimiser = torch.optim.Adam(module.parameters(), lr=3e-3)
for _ in range(15):
    (tokens,) = module(**feeds)
    loss = torch.nn.functional.mse_loss(similarities(tokens, feeds), alike.float())
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

before = contrast(model)
aa.save(model, module.merge_and_unload(), arguments.output)
after = contrast(arguments.output)
print(f"Contrast between moods: {before:.2f} before, {after:.2f} after")
