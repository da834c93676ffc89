"""Tiny `transformers` architectures with random weights, exported with dynamic axes.

They are cached like the other models. `python -m benchmarks.models.zoo` exports them all.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchmarks.models.cache import cached
from benchmarks.models.inputs import Feeds

Kind = Literal["text", "picture", "waveform", "spectrogram"]

_VOCABULARY, _MELS = 200, 20
_USUAL_SIZES: dict[Kind, tuple[int, ...]] = {
    "text": (120,),
    "picture": (128, 160),
    "waveform": (4000,),
    "spectrogram": (120,),
}
_AXES: dict[Kind, dict[int, str]] = {
    "text": {1: "length"},
    "picture": {2: "height", 3: "width"},
    "waveform": {1: "length"},
    "spectrogram": {2: "length"},
}


@dataclass(frozen=True)
class Tiny:
    """One architecture. Like `Model`, it has a `name`, a `path()`, `feeds()` and a `bound`."""

    name: str
    """Its `model_type` in transformers."""
    kind: Kind
    config: Mapping[str, Any]
    head: str = "AutoModel"
    dynamo: bool = False
    """Whether the dynamo exporter writes it, in place of the TorchScript one."""
    is_resizable: bool = True
    """Whether the architecture takes other sizes than the usual ones. The batch is always free."""
    outputs: tuple[str, ...] = ("last_hidden_state",)
    bound: float = 1e-4

    @property
    def usual_sizes(self) -> tuple[int, ...]:
        """A length, or a height and a width."""
        return _USUAL_SIZES[self.kind]

    @property
    def axes(self) -> dict[int, str]:
        """The dynamic axes of each input, and their names."""
        return {0: "batch"} | (_AXES[self.kind] if self.is_resizable else {})

    def path(self) -> Path:
        """Return the ONNX file, exporting it if the cache lacks it."""
        return cached(f"zoo_{self.name}", self.export)

    def feeds(self, batch: int = 3, *sizes: int) -> Feeds:
        """Seeded inputs. A picture's sides should be multiples of 32."""
        sizes, random = sizes or self.usual_sizes, np.random.default_rng(0)
        if self.kind == "text":
            ids = random.integers(3, _VOCABULARY, (batch, *sizes))
            mask = np.ones_like(ids)
            mask[1:, sizes[0] - sizes[0] // 4 :] = 0  # All but the first are padded.
            return {"input_ids": ids, "attention_mask": mask}
        name, channels = {
            "picture": ("pixel_values", (3,)),
            "waveform": ("input_values", ()),
            "spectrogram": ("input_features", (_MELS,)),
        }[self.kind]
        return {name: random.standard_normal((batch, *channels, *sizes), np.float32)}

    def export(self, file: Path) -> None:
        import torch

        from benchmarks.models.wrappers import ByName

        feeds = self.feeds()
        options: dict[str, Any] = {"dynamic_axes": dict.fromkeys(feeds, self.axes)}
        if self.dynamo:
            options = {"dynamic_shapes": (tuple(self.axes for _ in feeds),)}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                ByName(self.build(), list(feeds), self.outputs),
                tuple(map(torch.from_numpy, feeds.values())),
                file,
                input_names=list(feeds),
                output_names=list(self.outputs),
                dynamo=self.dynamo,
                opset_version=18 if self.dynamo else 17,
                external_data=False,
                verbose=False,
                **options,
            )

    def build(self) -> Any:
        """The torch module, with seeded weights."""
        import torch
        import transformers

        config = transformers.AutoConfig.for_model(self.name, **self.config)
        torch.manual_seed(0)
        model = getattr(transformers, self.head).from_config(config, attn_implementation="eager")
        if self.kind != "picture" and hasattr(model, "decoder"):
            model = model.encoder
        # As initialised, biases are equal, which exporters merge, and deep stacks fade to nothing.
        with torch.no_grad():
            for weight in model.parameters():
                if weight.ndim > 1:
                    weight.normal_(0, weight[0].numel() ** -0.5)
                else:
                    weight.add_(torch.randn_like(weight), alpha=0.1)
        return model


_LAYERS = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
}
_WORDS = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = _LAYERS | _WORDS
_DECODER = _ENCODER | {"use_cache": False}
_GROUPED = _DECODER | {"num_key_value_heads": 2, "head_dim": 16}
_TWO_STACKS = {"d_model": 64} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
}
_STAGES = {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 1, 1]}
_RESNET = _STAGES | {"embedding_size": 16}
_PATCHES = _LAYERS | {"image_size": (128, 160), "patch_size": 16}
_SPEECH = _LAYERS | {
    "conv_dim": (32, 32, 32),
    "conv_stride": (5, 3, 2),
    "conv_kernel": (10, 3, 3),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}
_DETR = _TWO_STACKS | {
    "num_queries": 10,
    "backbone_config": _RESNET | {"model_type": "resnet", "out_features": ["stage4"]},
}
_DETECTS: dict[str, Any] = {
    "head": "AutoModelForObjectDetection",
    "outputs": ("logits", "pred_boxes"),
}
_SEGMENTS: dict[str, Any] = {"head": "AutoModelForSemanticSegmentation", "outputs": ("logits",)}
_CLASSIFIES: dict[str, Any] = {"head": "AutoModelForImageClassification", "outputs": ("logits",)}

ZOO: dict[str, Tiny] = {
    model.name: model
    for model in [
        Tiny("bert", "text", _ENCODER),
        Tiny("roberta", "text", _ENCODER),
        Tiny("distilbert", "text", _ENCODER | {"hidden_dim": 128}),
        Tiny("albert", "text", _ENCODER | {"embedding_size": 32}),
        Tiny("mpnet", "text", _ENCODER),
        Tiny("deberta-v2", "text", _ENCODER | {"relative_attention": True, "pos_att_type": "c2p"}),
        Tiny("convbert", "text", _ENCODER | {"embedding_size": 64}),
        Tiny("roformer", "text", _DECODER),
        Tiny("t5", "text", _WORDS | {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2}),
        Tiny("bart", "text", _WORDS | _TWO_STACKS),
        Tiny(
            "gpt2", "text", _WORDS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "use_cache": False}
        ),
        Tiny("gpt_neox", "text", _DECODER),
        Tiny("bloom", "text", _WORDS | {"hidden_size": 64, "n_head": 4, "use_cache": False}),
        Tiny("qwen2", "text", _GROUPED),
        Tiny("llama", "text", _GROUPED, dynamo=True),
        Tiny("electra", "text", _ENCODER | {"embedding_size": 32}, dynamo=True),
        Tiny("resnet", "picture", _RESNET, **_CLASSIFIES),
        Tiny("regnet", "picture", _RESNET | {"groups_width": 8}),
        Tiny("convnext", "picture", _STAGES, dynamo=True),
        Tiny("mobilenet_v2", "picture", {"depth_multiplier": 0.25}, **_CLASSIFIES),
        Tiny("poolformer", "picture", _STAGES),
        Tiny("vit", "picture", _PATCHES, is_resizable=False),
        Tiny("dinov2", "picture", _LAYERS | {"image_size": 128, "patch_size": 16}),
        Tiny(
            "swin",
            "picture",
            {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4},
        ),
        Tiny(
            "segformer",
            "picture",
            _STAGES | {"num_attention_heads": [1, 2, 2, 4], "decoder_hidden_size": 32},
            **_SEGMENTS,
        ),
        Tiny("detr", "picture", _DETR, **_DETECTS),
        Tiny("yolos", "picture", _PATCHES | {"num_detection_tokens": 10}, **_DETECTS),
        Tiny("wav2vec2", "waveform", _SPEECH),
        Tiny("wavlm", "waveform", _SPEECH),
        Tiny("hubert", "waveform", _SPEECH, dynamo=True),
        Tiny(
            "whisper",
            "spectrogram",
            _WORDS | _TWO_STACKS | {"num_mel_bins": _MELS, "max_source_positions": 60},
            is_resizable=False,
        ),
    ]
}

if __name__ == "__main__":
    for tiny in ZOO.values():
        print(f"{tiny.name:18}{tiny.path()}", flush=True)
