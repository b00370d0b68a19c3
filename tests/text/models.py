"""A tiny encoder in a folder, laid out as sentence-transformers and Optimum lay theirs out, and its right answers."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support import parse

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "query", ":", *(f"w{number}" for number in range(90))]
WIDTH, POSITIONS, MAX_LENGTH = 16, 40, 24

_ENCODER = """g (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask,
        int64[batch, sequence] token_type_ids) => (OUTPUT)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[2] middle = {1, 2}, int64 first = {0},
     int64[4] split = {0, 0, 2, 8}, int64[3] joined = {0, 0, 16}, float unit = {1}, float lowest = {-3.4028235e38}> {
    shape = Shape(input_ids)  length = Slice(shape, one, two)  at = Slice(positions, zero, length)
    word = Gather(words, input_ids)  kind = Gather(kinds, token_type_ids)  sum = Add(word, kind)  exact = Add(sum, at)
    ROUNDING
    q0 = MatMul(x, wq)  q1 = Reshape(q0, split)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
    k0 = MatMul(x, wk)  k1 = Reshape(k0, split)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
    v0 = MatMul(x, wv)  v1 = Reshape(v0, split)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
    m0 = Unsqueeze(attention_mask, middle)  m1 = Cast<to = 1>(m0)  m2 = Sub(unit, m1)  bias = Mul(m2, lowest)
    s0 = MatMul(q, k)  s1 = Add(s0, bias)  s = Softmax<axis = -1>(s1)
    c0 = MatMul(s, v)  c1 = Transpose<perm = [0, 2, 1, 3]>(c0)  c = Reshape(c1, joined)
    o = MatMul(c, wo)  r = Add(o, x)  last_hidden_state = LayerNormalization(r, scale)
    token = Gather<axis = 1>(last_hidden_state, first)  logits = MatMul(token, head)
}"""
# As in a file with dynamic quantisation, where one scale serves the whole batch.
_PER_TENSOR = "codes, step, offset = DynamicQuantizeLinear(exact)  x = DequantizeLinear(codes, step, offset)"


def encoder(*, labels=0, quantised=False, seed=0):
    output = f"float[batch, {labels}] logits" if labels else f"float[batch, sequence, {WIDTH}] last_hidden_state"
    text = _ENCODER.replace("OUTPUT", output).replace("ROUNDING", _PER_TENSOR if quantised else "x = Identity(exact)")
    model, rng = parse(text, 17), np.random.default_rng(seed)
    shapes = {"words": len(WORDS), "kinds": 2, "positions": POSITIONS} | dict.fromkeys(["wq", "wk", "wv", "wo"], WIDTH)
    weights = {name: rng.normal(0, 0.4, (rows, WIDTH)) for name, rows in shapes.items()}
    weights |= {"scale": rng.uniform(1, 2, WIDTH), "head": rng.normal(0, 0.4, (WIDTH, labels or 1))}
    model.graph.initializer.extend(numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items())
    return model


def tokenizer():
    made = Tokenizer(models.WordPiece({word: number for number, word in enumerate(WORDS)}, unk_token="[UNK]"))
    made.normalizer, made.pre_tokenizer = normalizers.NFC(), pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return made


def write(folder, files):
    for name, contents in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, onnx.ModelProto):
            onnx.save(contents, path)
        else:
            path.write_text(contents if isinstance(contents, str) else json.dumps(contents), "utf-8")
    return folder


def bare_files(**options):
    """Its tokenizer.json has truncation and padding in it, as most on the Hub do."""
    stored = tokenizer()
    stored.enable_truncation(5)
    stored.enable_padding(length=30)
    architecture = "BertForSequenceClassification" if options.get("labels") else "BertModel"
    config = {"architectures": [architecture], "max_position_embeddings": POSITIONS}
    return {"onnx/model.onnx": encoder(**options), "tokenizer.json": stored.to_str(), "config.json": config}


def module_files(*later, **pooling):
    kinds = ["Transformer", "Pooling", *later]
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{number}_{kind}" if number else ""}
        for number, kind in enumerate(kinds)
    ]
    return {
        "modules.json": modules,
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
        "sentence_bert_config.json": {"max_seq_length": MAX_LENGTH},
        "config_sentence_transformers.json": {"prompts": {"query": "query: "}},
    }


def embedder_folder(folder, **options):
    return write(folder, bare_files(**options) | module_files("Normalize"))


def reranker_folder(folder):
    return write(folder, bare_files(labels=1) | {"tokenizer_config.json": {"model_max_length": MAX_LENGTH}})


def texts(count, longest=MAX_LENGTH - 2, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS[6:], rng.integers(1, longest + 1))) for _ in range(count)]


def outputs(items, **options):
    """What ONNX Runtime gives for each text or pair alone, cut to the maximum length."""
    session, own = onnxruntime.InferenceSession(encoder(**options).SerializeToString()), tokenizer()
    own.enable_truncation(MAX_LENGTH)
    rows = (
        {"input_ids": [row.ids], "attention_mask": [row.attention_mask], "token_type_ids": [row.type_ids]}
        for row in own.encode_batch(items)
    )
    return [session.run(None, feeds)[0][0] for feeds in rows]


def unit(vectors):
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


def vectors(items, **options):
    """The right answers of `embedder_folder`."""
    return unit([tokens.mean(0) for tokens in outputs(items, **options)])


def logits(query, documents):
    return np.concatenate(outputs([(query, document) for document in documents], labels=1))
