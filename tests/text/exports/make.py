"""Writes the archives of this folder. The two exporters need different releases of Transformers:

    python -m tests.text.exports.make optimum llama gpt2 qwen2 gemma3_text t5  # optimum-onnx 0.1, transformers 4.57
    python -m tests.text.exports.make genai qwen3 gemma2                       # onnxruntime-genai 0.18, transformers 5

Any other model type of Transformers that takes these settings can be tried in the same way.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import onnx
import torch
import transformers

from tests.text.exports import CONTEXT, END, HERE, START, VOCABULARY, WINDOW, prompt, tokenizer_files
from tests.text.models import write

SHARED = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT, "pad_token_id": 0, "bos_token_id": START, "eos_token_id": END,
}  # fmt: skip
GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 32}
WINDOWED = GROUPED | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
OWN = {
    "gpt2": {"n_inner": 32},
    "qwen2": WINDOWED | {"use_sliding_window": True},
    # onnxruntime-genai rounds the square root of Gemma's width to two decimals.
    "gemma2": WINDOWED | {"hidden_size": 16, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": WINDOWED | {"query_pre_attn_scalar": 12},
    "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0, "tie_word_embeddings": False},
}
PROMPTS, TOKENS = (1, 7, 33, 270), 20  # within a window, past it, past a page, and past a block of keys


def seeded(kind):
    config = transformers.AutoConfig.for_model(kind, **SHARED | OWN.get(kind, GROUPED))
    maker = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = maker.from_config(config, attn_implementation="eager").eval()
    torch.manual_seed(0)
    for name, weight in model.named_parameters():  # few values, so that the archive is small
        weight.data = torch.randint(-4, 5, weight.shape) / 8 + ("norm" in name or ".ln_" in name) / 2
    if (table := model.get_input_embeddings().weight) is model.get_output_embeddings().weight:
        table.data /= 8  # or it would only repeat its last token
    return model


@torch.no_grad()
def answer(model, given):
    """With no cache, so that it rests on none of what is tested."""
    tokens, logprobs = [], []
    for _ in range(TOKENS):
        feeds = {"input_ids": given + tokens}
        if model.config.is_encoder_decoder:
            feeds = {"input_ids": given, "decoder_input_ids": [model.config.decoder_start_token_id, *tokens]}
        logits = model(**{name: torch.tensor([ids]) for name, ids in feeds.items()}, use_cache=False).logits
        best = logits[0, -1].log_softmax(0).max(0)
        tokens.append(int(best.indices))
        logprobs.append(round(float(best.values), 6))
    return {"prompt": given, "tokens": tokens, "logprobs": logprobs}


def with_optimum(model, source, folder):
    from optimum.exporters.onnx import main_export

    task = "text2text-generation" if model.config.is_encoder_decoder else "text-generation"
    main_export(str(source), folder, task=f"{task}-with-past", do_validation=False)


def with_genai(model, source, folder):
    import subprocess

    flags = "-i", source, "-o", folder, "-c", source / "cache", "-p", "fp32", "-e", "cpu"
    command = sys.executable, "-m", "onnxruntime_genai.models.builder", *flags, "--extra_options", "hf_token=false"
    subprocess.run(command, check=True)


def without_notes(path):
    """Exporters note where in their source each node was made."""
    model = onnx.load(path, load_external_data=False)
    for node in model.graph.node:
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    return model.SerializeToString()


def make(exporter, kind, target=HERE):
    model = seeded(kind)
    with tempfile.TemporaryDirectory() as scratch:
        source, folder = write(Path(scratch, "source"), tokenizer_files()), Path(scratch, "exported")
        model.save_pretrained(source)
        write(folder, {"answers.json": [answer(model, prompt(length)) for length in PROMPTS]})
        {"optimum": with_optimum, "genai": with_genai}[exporter](model, source, folder)
        with zipfile.ZipFile(target / f"{exporter}-{kind}.zip", "w", zipfile.ZIP_LZMA) as archive:
            for path in sorted(folder.iterdir()):
                if "token" not in path.name and path.suffix != ".jinja":
                    archive.writestr(path.name, without_notes(path) if path.suffix == ".onnx" else path.read_bytes())


if __name__ == "__main__":
    for kind in sys.argv[2:]:
        make(sys.argv[1], kind)
