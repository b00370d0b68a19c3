"""Builds the benchmark's models: a folder ROOT/GROUP/NAME for each, with model.onnx and inputs.npz.

    python -m benchmarks.models [--root build/models] [GROUP or NAME ...]

Needs the `bench-models` extra. Weights come from Hugging Face, but for mobilenet-v2 and convnext-tiny, whose
weights are seeded random numbers. Inputs are seeded. A folder that is already complete is left as it is.
"""

import argparse
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from huggingface_hub import hf_hub_download

from benchmarks.catalogue import BUILDERS, CASES, DEFAULT_ROOT, Case, Recipe, select

Feeds = dict[str, np.ndarray]

BATCH = {0: "batch"}
TEXT = {0: "batch", 1: "sequence"}


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def images(batch: int = 1) -> Feeds:
    return {"pixel_values": normal(batch, 3, 224, 224)}


def tokens(length: int, batch: int = 1) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def typed_tokens(length: int, batch: int = 1) -> Feeds:
    return tokens(length, batch) | {"token_type_ids": np.zeros((batch, length), np.int64)}


def phonemes() -> Feeds:
    """Zero noise makes the speech, whose length depends on values, repeatable."""
    ids = np.random.default_rng(0).integers(14, 60, (1, 100))
    ids[:, 1::2] = 0
    return {"input": ids, "input_lengths": np.array([100]), "scales": np.array([0, 1, 0], np.float32)}


class MainOutput(torch.nn.Module):
    """Calls a transformers model with named inputs, and returns its first output."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, args, strict=True)))[0]


def exported(load: Callable[[], torch.nn.Module], feeds: Feeds, symbolic: dict[int, str] | None) -> Recipe:
    def write(path: Path) -> Feeds:
        torch.manual_seed(0)
        # Traced at batch 2, because the exporter takes a length of 1 for a constant.
        args = tuple(torch.from_numpy(np.concatenate([feed, feed]) if symbolic else feed) for feed in feeds.values())
        torch.onnx.export(
            MainOutput(load(), list(feeds)).eval(),
            args,
            path,
            input_names=list(feeds),
            output_names=["output"],
            dynamic_shapes={"args": (symbolic,) * len(args)} if symbolic else None,
            external_data=False,
            verbose=False,
        )
        return feeds

    return write


def published(repository: str, file: str, feeds: Feeds) -> Recipe:
    def write(path: Path) -> Feeds:
        shutil.copyfile(hf_hub_download(repository, file), path)
        return feeds

    return write


def mobilenet() -> torch.nn.Module:
    """With running statistics that keep the activations of its random weights near 1."""
    model = hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000, tf_padding=False))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return model


def convnext() -> torch.nn.Module:
    """The usual first layer scale, 1e-6, would hide every block's errors from the comparison of outputs."""
    return hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5))


def t5_encoder() -> torch.nn.Module:
    """The exporter fails on this model's default form of attention."""
    return hf.T5EncoderModel.from_pretrained("google-t5/t5-small", attn_implementation="eager")


class Decoder(torch.nn.Module):
    """A causal language model whose past keys and values are plain inputs and outputs."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, past: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        cache = hf.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        result = self.model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True)
        return result.logits, *(part for layer in result.past_key_values.layers for part in (layer.keys, layer.values))


def smollm2_decode(path: Path) -> Feeds:
    model = hf.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    slots = [f"{layer}.{kind}" for layer in range(model.config.num_hidden_layers) for kind in ("key", "value")]
    context = torch.from_numpy(tokens(128)["input_ids"])
    with torch.no_grad():
        layers = model(context, use_cache=True).past_key_values.layers
    past = [part.contiguous() for layer in layers for part in (layer.keys, layer.values)]
    names = ["input_ids", "attention_mask", *(f"past.{slot}" for slot in slots)]
    torch.onnx.export(
        Decoder(model).eval(),
        (context[:, :3], torch.ones(1, 131, dtype=torch.int64), past),
        path,
        input_names=names,
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
        dynamic_shapes=({1: "new"}, {1: "total"}, [{2: "past"}] * len(past)),
        external_data=False,
        verbose=False,
    )
    feeds = [np.array([[504]]), np.ones((1, 129), np.int64), *(part.numpy() for part in past)]
    return dict(zip(names, feeds, strict=True))


def classifier(name: str) -> Callable[[], torch.nn.Module]:
    return lambda: hf.AutoModelForImageClassification.from_pretrained(name)


RECIPES: dict[str, Recipe] = {
    "bert-base": exported(lambda: hf.AutoModel.from_pretrained("google-bert/bert-base-uncased"), tokens(128), TEXT),
    "minilm": published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", typed_tokens(32)),
    "minilm-int8": published("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", typed_tokens(32)),
    "mobilenet-v2": exported(mobilenet, images(), BATCH),
    "piper": published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", phonemes()),
    "resnet50": exported(classifier("microsoft/resnet-50"), images(), BATCH),
    "smollm2-decode": smollm2_decode,
    "vit-base": exported(classifier("google/vit-base-patch16-224"), images(), BATCH),
    "whisper-tiny-encoder": exported(
        lambda: hf.WhisperModel.from_pretrained("openai/whisper-tiny").encoder,
        {"input_features": normal(1, 80, 3000) * 0.5},
        None,
    ),
    "convnext-tiny": exported(convnext, images(), BATCH),
    "dinov2-small": exported(lambda: hf.AutoModel.from_pretrained("facebook/dinov2-small"), images(), BATCH),
    "distilgpt2": exported(
        lambda: hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False), tokens(64), TEXT
    ),
    "t5-small-encoder": exported(t5_encoder, tokens(128), TEXT),
    "wav2vec2-base": exported(
        lambda: hf.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"),
        {"input_values": normal(1, 48000)},
        BATCH,
    ),
}

OTHER_SIZES = {
    "minilm-batch-8": typed_tokens(32, batch=8),
    "minilm-sequence-7": typed_tokens(7),
    "minilm-sequence-384": typed_tokens(384),
    "resnet50-batch-8": images(batch=8),
}


def build(case: Case, root: Path) -> None:
    if case.base:
        build(CASES[case.base], root)
    folder = case.folder(root)
    model, inputs = folder / "model.onnx", folder / "inputs.npz"
    if inputs.exists():  # written last
        return
    folder.mkdir(parents=True, exist_ok=True)
    model.unlink(missing_ok=True)
    if case.base:
        model.symlink_to(os.path.relpath(CASES[case.base].folder(root) / "model.onnx", folder))
    np.savez(inputs, **(OTHER_SIZES[case.name] if case.base else RECIPES[case.name](model)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="groups or models; all by default")
    parser.add_argument("--root", type=Path, default=DEFAULT_ROOT)
    args = parser.parse_args()
    for case in select(args.names, [group for group, builder in BUILDERS.items() if builder == "models"]):
        build(case, args.root)
        print(case.folder(args.root), flush=True)


if __name__ == "__main__":
    main()
