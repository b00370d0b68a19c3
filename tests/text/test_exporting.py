"""Repositories that have only PyTorch weights, against Transformers itself."""

import json
import os
import shutil
from importlib import metadata

import numpy as np
import pytest

import gearline
from gearline.pytorch.cache import export_cache
from gearline.text import Embedder, Generator, Reranker, exporting
from tests.text import exports
from tests.text.models import WORDS, module_files, texts, tokenizer, write

SMALL = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def test_without_the_extra_the_error_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_EXPORTERS", ["absent-package"])
    with pytest.raises(gearline.InvalidModel, match=r"only PyTorch weights.*the extra 'torch'"):
        Reranker(write(tmp_path, {"model.safetensors": ""}))


@pytest.fixture
def torch(tmp_path, monkeypatch):
    monkeypatch.setattr("gearline.pytorch.cache.cache_folder", lambda: tmp_path / "cache")
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


def saved(folder, head, kind, files, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **settings)
    model = getattr(transformers, head).from_config(config).eval()
    model.save_pretrained(folder, max_shard_size="20KB")
    write(folder, files)
    return model


def bert(folder, head="AutoModel"):
    files = {"tokenizer.json": tokenizer().to_str()} | module_files()
    return saved(folder, head, "bert", files, vocab_size=len(WORDS), max_position_embeddings=24, num_labels=1, **SMALL)


def fed(torch, row):
    return {"input_ids": torch.tensor([row.ids]), "token_type_ids": torch.tensor([row.type_ids])}


def test_an_embedder_is_exported_once_for_its_weights_and_settings(torch, tmp_path, monkeypatch):
    model, sample = bert(folder := tmp_path / "model"), texts(5)
    expected = [model(**fed(torch, row))[0][0].mean(0) for row in tokenizer().encode_batch(sample)]
    with Embedder(folder) as embedder:
        np.testing.assert_allclose(embedder.embed(sample), expected, atol=1e-5)
        assert embedder.encoder.model.program.options.padding == "attention_mask"
        embedder.encoder.warm_up()  # on one token, as the server does

    def is_cached():
        try:
            return bool(Embedder(folder))
        except ZeroDivisionError:
            return False

    monkeypatch.setattr("gearline.pytorch.text_models.export_text_model", lambda *_: 1 / 0)
    folder = shutil.move(folder, tmp_path / "moved")
    assert is_cached()
    (entry,) = export_cache().entries()
    for path, old, new in (
        (folder / "config.json", b'"gelu"', b'"relu"'),
        (shard := max(folder.glob("*.safetensors")), shard.read_bytes()[-8:], b"12345678"),
        (entry.path, b"Softmax", b"Hardmax"),
    ):
        path.write_bytes((contents := path.read_bytes()).replace(old, new))
        assert not is_cached(), path
        path.write_bytes(contents)
    assert is_cached()
    monkeypatch.setattr(metadata, "version", lambda _: "1.0")
    assert not is_cached()


def test_a_reranker_from_a_pickle_whose_repository_has_code(torch, tmp_path):
    model, sample = bert(tmp_path, "AutoModelForSequenceClassification"), texts(3, 10)
    (tmp_path / "model.safetensors.index.json").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    code = {"auto_map": {"AutoModel": "own.Model"}, "attn_implementation": "some/kernel"}
    config = json.loads((tmp_path / "config.json").read_text()) | code
    write(tmp_path, {"config.json": config, "own.py": "raise SystemExit"})
    with pytest.warns(RuntimeWarning, match="code of its own"):
        reranker = Reranker(tmp_path)
    expected = [model(**fed(torch, tokenizer().encode("w1 w2", text)))[0].item() for text in sample]
    np.testing.assert_allclose(reranker.score("w1 w2", sample), expected, atol=1e-5)


def test_what_would_run_code_or_give_random_scores_is_refused(torch, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    bert(tmp_path)
    with pytest.raises(gearline.InvalidModel, match=r"lacks 2 of its weights, such as 'classifier.bias'"):
        Reranker(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    torch.save({"weight": Call()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(gearline.InvalidModel, match="holds more than tensors"):
        Embedder(tmp_path)
    assert not (tmp_path / "made").exists()
    for config in {"model_type": "own"}, {"model_type": "bert", "auto_map": {"AutoModel": "own.Model"}}:
        with pytest.raises(gearline.Unsupported, match="never run"):
            Embedder(write(tmp_path, {"config.json": config}))


@pytest.mark.parametrize(
    ("head", "kind", "settings"),
    [
        ("AutoModelForCausalLM", "mistral", SMALL | {"num_key_value_heads": 1, "sliding_window": 9}),
        ("AutoModelForSeq2SeqLM", "t5", {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}),
    ],
)
def test_a_generator(torch, tmp_path, head, kind, settings):
    tokens = {"vocab_size": exports.VOCABULARY, "decoder_start_token_id": 0, "eos_token_id": exports.END}
    model, prompt = saved(tmp_path, head, kind, exports.tokenizer_files(), **tokens, **settings), exports.prompt(6)
    with Generator(tmp_path, max_length=64) as generator:
        answer = generator.generate(prompt, max_tokens=12, temperature=0, ignore_eos=True, logprobs=0)
    if kind == "t5":
        logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[0, *answer.tokens[:-1]]])).logits
    else:
        logits = model(torch.tensor([[*prompt, *answer.tokens[:-1]]])).logits[:, len(prompt) - 1 :]
    best = logits[0].log_softmax(-1).max(-1)
    assert best.indices.tolist() == list(answer.tokens)
    np.testing.assert_allclose(answer.logprobs, best.values, atol=1e-4)
