import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from onnx import TensorProto, helper

import gearline
from gearline.text import Embedder, Reranker
from gearline.text.encoder import MASK
from tests.text import models
from tests.text.models import MAX_LENGTH, WIDTH, bare_files, module_files, texts, unit, write

TEXTS = texts(12)


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-5, rtol=1e-5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.embedder_folder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def embedder(folder):
    with Embedder(folder) as opened:
        yield opened


def test_it_follows_the_models_own_files(embedder):
    got = embedder.embed(TEXTS)
    assert (got.dtype, embedder.dimensions, embedder.max_length) == (np.float32, WIDTH, MAX_LENGTH)
    close(got, models.vectors(TEXTS))
    assert embedder.embed([]).shape == (0, WIDTH)


def test_a_vector_does_not_depend_on_the_batch_or_on_other_threads(embedder):
    many = texts(1200, seed=1)
    runs = embedder.encoder.batcher.runs
    together = embedder.embed(iter(many))
    assert embedder.encoder.batcher.runs - runs < 45  # so texts of all lengths share them
    close(together[-50:], models.vectors(many[-50:]))
    with ThreadPoolExecutor(8) as pool:
        alone = np.concatenate(list(pool.map(lambda text: embedder.embed([text]), many[:200])))
    np.testing.assert_array_equal(alone, together[:200])


def test_texts_run_alone_where_one_scale_serves_the_whole_batch(tmp_path):
    same_length = [f"w{number} w7 w8" for number in range(9)]
    with Embedder(models.embedder_folder(tmp_path, quantised=True)) as embedder:
        together = embedder.embed(same_length)
        np.testing.assert_array_equal(together, [embedder.embed([text])[0] for text in same_length])


def test_no_text_is_padded_for_a_graph_that_ignores_its_mask(tmp_path):
    files = bare_files() | module_files("Normalize")
    masking = next(node for node in files["onnx/model.onnx"].graph.node if node.output == ["s1"])
    masking.CopyFrom(helper.make_node("Identity", ["s0"], ["s1"]))
    close(Embedder(write(tmp_path, files)).embed(TEXTS), models.vectors(TEXTS))


POOLINGS = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / np.sqrt(len(x)),
    "weightedmean": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
    "lasttoken": lambda x: x[-1],
}


def test_every_pooling_of_sentence_transformers(tmp_path):
    embedder = Embedder(write(tmp_path, bare_files() | module_files(pooling_mode=list(POOLINGS))), padding=MASK)
    close(embedder.embed(TEXTS), [np.concatenate([f(x) for f in POOLINGS.values()]) for x in models.outputs(TEXTS)])


def test_keywords_replace_the_files(folder):
    close(Embedder(folder, pooling="last", normalize=False).embed(TEXTS), [x[-1] for x in models.outputs(TEXTS)])


def test_pooling_is_never_guessed(tmp_path):
    with pytest.raises(gearline.InvalidOption, match="Set `pooling`"):
        Embedder(write(tmp_path, bare_files()))
    embedder = Embedder(tmp_path, pooling="cls", normalize=True)
    close(embedder.embed(TEXTS), unit([x[0] for x in models.outputs(TEXTS)]))
    assert embedder.max_length == models.POSITIONS


def test_a_graph_that_pools_by_itself_with_unnamed_axes_and_32_bit_inputs(tmp_path):
    files = bare_files()
    graph = files["onnx/model.onnx"].graph
    graph.node.append(helper.make_node("Tanh", ["token"], ["sentence_embedding"]))
    graph.output.add(name="sentence_embedding")
    for value in graph.input:
        value.CopyFrom(helper.make_tensor_value_info(value.name, TensorProto.INT32, [None, None]))
    embedder = Embedder(write(tmp_path, files))
    close(embedder.embed(TEXTS), [np.tanh(x[0]) for x in models.outputs(TEXTS)])
    assert embedder.encoder.batcher.runs == 1


def test_prompts(embedder, tmp_path):
    short = texts(5, longest=10)
    prompted = [f"query: {text}" for text in short]
    close(embedder.embed(short, prompt_name="query"), models.vectors(prompted))
    close(embedder.embed(short, prompt="query: "), models.vectors(prompted))
    files = bare_files() | module_files(pooling_mode=["mean", "cls"], include_prompt=False)
    files["config_sentence_transformers.json"]["default_prompt_name"] = "query"
    without = Embedder(write(tmp_path, files), padding=MASK)
    close(without.embed(short), [[*x[3:].mean(0), *x[3]] for x in models.outputs(prompted)])
    close(without.embed(short, prompt=""), [[*x.mean(0), *x[0]] for x in models.outputs(short)])


def test_a_dense_module_and_cut_vectors(tmp_path):
    dense = {"2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"}}
    dense["config_sentence_transformers.json"] = {"truncate_dim": 4}
    write(tmp_path, bare_files() | module_files("Dense", "Normalize") | dense)
    weight, bias = np.random.default_rng(0).standard_normal((5, WIDTH), np.float32), np.float32([1, 0, -1, 0, 2])
    safetensors.numpy.save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors")
    expected = unit([np.tanh(weight @ x.mean(0) + bias) for x in models.outputs(TEXTS)])
    close(Embedder(tmp_path).embed(TEXTS), expected[:, :4])


def test_a_long_text_is_refused_unless_it_may_be_cut(embedder, folder):
    long = ["w1", "w2 " * (MAX_LENGTH - 2), "w3 " * (MAX_LENGTH - 1), "w4 w5 " * 5000]
    with pytest.raises(gearline.InvalidInput, match=f"Text 2 has {MAX_LENGTH + 1} tokens.* at most {MAX_LENGTH}"):
        embedder.embed(long)
    close(Embedder(folder, truncate=True).embed(long), models.vectors(long))


def test_fixed_lengths_are_filled_up(folder):
    embedder = Embedder(folder, dims={"batch": 4, "sequence": 12})
    assert embedder.max_length == 12
    close(embedder.embed(texts(6, longest=10)), models.vectors(texts(6, longest=10)))


@pytest.mark.parametrize(
    ("given", "keywords", "message"),
    [
        ("w1", {}, "list of texts"),
        (None, {}, "list of texts"),
        (["w1", b"w2"], {}, "Text 1 must be a string"),
        (["\ud800"], {}, "half a surrogate"),
        (["w1"], {"prompt_name": "passage"}, "no prompt 'passage'"),
        (["w1"], {"prompt_name": "query", "prompt": ""}, "not both"),
    ],
)
def test_bad_input(embedder, given, keywords, message):
    with pytest.raises(gearline.InvalidInput, match=message):
        embedder.embed(given, **keywords)


@pytest.mark.parametrize(
    ("changes", "keywords", "error", "message"),
    [
        ({}, {"pooling": "average"}, gearline.InvalidOption, "pooling must be"),
        ({}, {"precison": "int8"}, gearline.InvalidOption, "did you mean 'precision'"),
        ({}, {"max_length": 2}, gearline.InvalidOption, "special tokens"),
        ({"tokenizer.json": "{}"}, {}, gearline.InvalidModel, "tokenizer.json"),
        ({"modules.json": "[1"}, {}, gearline.InvalidModel, "not JSON"),
        ({"modules.json": [1]}, {}, gearline.InvalidModel, "a type and a path"),
        ({"sentence_bert_config.json": {"max_seq_length": "9"}}, {}, gearline.InvalidModel, "max_seq_length"),
        ({"sentence_bert_config.json": {"modality_config": {"message": {}}}}, {}, gearline.Unsupported, "chat"),
        (module_files("LSTM"), {}, gearline.Unsupported, "module LSTM"),
        (module_files(pooling_mode="median"), {}, gearline.Unsupported, "median"),
        ({"onnx/model.onnx": models.encoder(labels=2)}, {}, gearline.Unsupported, "no token vectors"),
    ],
)
def test_bad_models_and_options(tmp_path, changes, keywords, error, message):
    with pytest.raises(error, match=message):
        Embedder(write(tmp_path, bare_files() | module_files() | changes), **keywords)


def test_a_saved_folder_needs_no_compiler(embedder, tmp_path):
    embedder.save(saved := tmp_path / "new" / "saved")
    program = f"""if True:
        import json, sys
        from gearline.text import Embedder
        print(json.dumps(Embedder({str(saved)!r}, threads=1).embed(["w1 w2"], prompt_name="query").tolist()))
        assert not {{"onnx", "llvmlite", "huggingface_hub"}} & sys.modules.keys()"""
    printed = subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE).stdout
    np.testing.assert_array_equal(json.loads(printed), embedder.embed(["query: w1 w2"]))
    for keywords in {"pooling": "cls"}, {"precision": "int8"}:
        with pytest.raises(gearline.InvalidOption, match="compiled already"):
            Embedder(saved, **keywords)
    with pytest.raises(gearline.InvalidFile, match="saved by Embedder"):
        Reranker(saved)


def test_the_cache_tells_poolings_and_weights_apart(tmp_path):
    def embedded(pooling):
        return Embedder(tmp_path / "model", pooling=pooling, cache=tmp_path / "cache").embed(TEXTS)

    models.embedder_folder(tmp_path / "model")
    assert np.array_equal(embedded("mean"), embedded("mean"))
    close(embedded("cls"), unit([x[0] for x in models.outputs(TEXTS)]))
    models.embedder_folder(tmp_path / "model", seed=1)
    close(embedded("mean"), models.vectors(TEXTS, seed=1))
    assert len(list(tmp_path.glob("cache/*.gear"))) == 3


def test_a_closed_embedder_refuses(folder):
    (embedder := Embedder(folder)).close()
    with pytest.raises(gearline.Error, match="closed"):
        embedder.embed(["w1"])
