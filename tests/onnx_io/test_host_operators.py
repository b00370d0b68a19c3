import itertools

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import gearline
from tests.support import assert_same, check, one_node, onnxruntime_outputs, parse, run, with_weights

BOTH = {"engines": ["native", "host"]}
TEXTS = np.array([["Two words, or 3.", ""], ["  Fünf\tÄpfel  ab abc?", "ΟΔΟΣ İß ᾳ a\n"]], object)


def strings(*items):
    return np.array(items, object)


def agrees(op_type, *inputs, **options):
    check(*one_node(op_type, *inputs, symbolic=True, **options), **BOTH)


@pytest.mark.parametrize(("mark", "least"), [(0, 1), (1, 2)])
@pytest.mark.parametrize(
    "rule",
    [
        *({"tokenexp": x} for x in (r"[a-zA-Z0-9_]+", r"\w+", r"\b\w\w+\b", r"\pL+", "a|ab|abc", "[[:alpha:]]*", "a$")),
        *({"separators": x} for x in ([" ", r"\.", r"\?", ","], [r"\s+"], ["a|ab"], ["Ä"])),
    ],
    ids=str,
)
def test_tokenizer(rule, mark, least):
    for texts in TEXTS, TEXTS[1], strings("", ""):
        agrees("Tokenizer", texts, domain="com.microsoft", mark=mark, mincharnum=least, pad_value="#", **rule)


@pytest.mark.parametrize("rule", [{"tokenexp": "."}, {"separators": [""]}])
def test_tokenizer_of_characters(rule):
    for texts in TEXTS, TEXTS[:0], TEXTS[0, :0]:
        agrees("Tokenizer", texts, domain="com.microsoft", mark=1, mincharnum=1, pad_value="", **rule)


@pytest.mark.parametrize("rule", [{"tokenexp": "("}, {"tokenexp": "(?<=a)b"}, {}])
def test_bad_attributes_are_named_at_compile_time(rule):
    model, _ = one_node("Tokenizer", TEXTS, domain="com.microsoft", mark=0, mincharnum=1, pad_value="", **rule)
    with pytest.raises(gearline.InvalidModel, match=r"'node'.*tokenexp"):
        gearline.compile(model)


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
def test_string_normalizer(action, locale):
    for sensitive, texts in itertools.product((0, 1), (strings(*TEXTS.flat, "Éa", "a b", "the"), strings(["THE"]))):
        options = {"case_change_action": action, "is_case_sensitive": sensitive, "locale": locale}
        check(*one_node("StringNormalizer", texts, stopwords=["THE", "éa", "a"], **options), **BOTH)


@pytest.mark.parametrize("options", [{}, {"maxsplit": 0}, {"maxsplit": 1}, {"delimiter": " "}, {"delimiter": "ab"}])
def test_string_split(options):
    agrees("StringSplit", TEXTS, outputs=2, **options)


@pytest.mark.parametrize("pattern", [r"[\w\s,.]*", r"\PN+", r"(?i)two.*", r".*a$"])
def test_regex_full_match(pattern):
    agrees("RegexFullMatch", TEXTS, pattern=pattern)


def test_string_concat_broadcasts_and_keeps_trailing_nuls():
    agrees("StringConcat", TEXTS, strings("\0", " "))


@pytest.mark.parametrize("positive", [0, 1])
def test_murmur_hash(positive):
    agrees("MurmurHash3", TEXTS, domain="com.microsoft", seed=-7, positive=positive)


@pytest.mark.parametrize(
    "x",
    [
        np.float32([1, 0.1, -0.0, 1e10, 1e-7, np.nan, np.inf, -np.inf]),
        np.float64([1 / 3, 1e100]),
        np.float16([0.1, 2]),
        np.int8([-3, 65]),
        np.uint64([2**64 - 1]),
        np.array([True, False]),
    ],
    ids=lambda x: x.dtype.name,
)
def test_cast_to_and_from_strings(x):
    model, feeds = one_node("Cast", x, to=8)
    (texts,) = check(model, feeds, **BOTH)
    agrees("CastLike", texts, x)


@pytest.mark.parametrize("to", [1, 6, 7, 9])
def test_a_number_ends_where_its_digits_do(to):
    agrees("Cast", strings(" 12 cm", "-1.9", "+3e2", "0", "0x1p4", "1_0"), to=to)
    with pytest.raises(gearline.InvalidInput, match="'many' is not a number"):
        run(*one_node("Cast", strings("many"), to=to), **BOTH)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("least", "most", "skips"), [(1, 1, 2), (1, 3, 0), (2, 3, 2)])
def test_tf_idf_vectorizer(mode, least, most, skips):
    random, pool = np.random.default_rng(0), [0, 1, 2, 0, 1, 2, 2, 1, 0, 0, 1, 2]
    options = {"mode": mode, "min_gram_length": least, "max_gram_length": most, "max_skip_count": skips}
    options |= {"ngram_counts": [0, 3, 9], "ngram_indexes": [3, 1, 0, 6, 2, 5, 4], "weights": random.random(7).tolist()}
    for shape in (3, 40), (9,), (2, 1), (2, 0):
        tokens = random.integers(0, 4, shape)
        agrees("TfIdfVectorizer", tokens, pool_int64s=pool, **options)
        agrees("TfIdfVectorizer", tokens.astype(str).astype(object), pool_strings=list(map(str, pool)), **options)


def test_a_text_pipeline_gives_scikit_learns_features():
    texts = ["The gear turns the other gear.", "A chain turns, too", "Nothing else"]
    fitted = TfidfVectorizer().fit(texts)
    words = ", ".join(f'"{word}"' for word in fitted.get_feature_names_out())
    model = with_weights(
        f"""g (string[n] x) => (float[n, ?] y) {{
        lower = StringNormalizer<case_change_action = "LOWER">(x)
        tokens = com.microsoft.Tokenizer<mark = 0, mincharnum = 2, pad_value = "#", tokenexp = "[a-zA-Z0-9_]+">(lower)
        rows = Flatten(tokens)
        counts = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0,
            ngram_counts = [0], ngram_indexes = {list(range(len(fitted.idf_)))}, pool_strings = [{words}]>(rows)
        scaled = Mul(counts, idf)  y = ai.onnx.ml.Normalizer<norm = "L2">(scaled) }}""",
        idf=fitted.idf_.astype(np.float32),
    )
    with gearline.compile(model) as compiled:
        assert_same(compiled.run({"x": texts})["y"], fitted.transform(texts).toarray().astype(np.float32))
        assert all(call.mode == "reference" for call in compiled.program.host_calls), "nothing waits for a rank"


@pytest.mark.parametrize(
    ("type_", "node", "given"),
    [
        ("string, float", 'DictVectorizer<string_vocabulary = ["a", "b", "c"]>', {"c": 2.0, "a": 0.1, "z": 1.0}),
        ("int64, float", "DictVectorizer<int64_vocabulary = [7, 3]>", {3: 0.5}),
        ("int64, float", "CastMap", {5: 1.5, 2: -2.5}),
        ("int64, float", 'CastMap<cast_to = "TO_INT64", map_form = "SPARSE", max_map = 4>', {5: 1.5, 2: -2.5}),
        ("int64, float", 'CastMap<cast_to = "TO_STRING", map_form = "SPARSE", max_map = 3>', {1: 1.5}),
    ],
)
def test_maps_become_one_row(type_, node, given):
    model = parse(f"g (map({type_}) x) => (y) {{ y = ai.onnx.ml.{node}(x) }}", ai_onnx_ml=3)
    assert_same(run(model, {"x": given}, **BOTH), onnxruntime_outputs(model, {"x": given}))


@pytest.mark.parametrize(
    ("type_", "node", "given", "row"),
    [
        ("string, int64", 'DictVectorizer<string_vocabulary = ["a", "b"]>', {"b": 2}, np.int64([0, 2])),
        ("int64, string", "DictVectorizer<int64_vocabulary = [7, 3]>", {3: "x"}, strings("", "x")),
        ("int64, string", "CastMap", {1: "2.5", 0: "1e3"}, np.float32([1000, 2.5])),
    ],
)
def test_maps_that_onnx_runtime_cannot_be_fed_from_python(type_, node, given, row):
    model = parse(f"g (map({type_}) x) => (y) {{ y = ai.onnx.ml.{node}(x) }}", ai_onnx_ml=3)
    assert_same(run(model, {"x": given}, **BOTH), [row[None]])


INDICES = np.array([[1, 0], [-1, 1]])


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("Expand", [TEXTS, np.array([2, 1, 1])], {}),
        ("Tile", [TEXTS, np.array([2, 1])], {}),
        ("Gather", [TEXTS, INDICES], {"axis": 1}),
        ("Gather", [TEXTS[0], np.array(0)], {}),
        ("GatherElements", [TEXTS, INDICES], {"axis": 1}),
        ("GatherND", [TEXTS, INDICES], {}),
        ("GatherND", [TEXTS, INDICES], {"domain": "com.microsoft"}),
        ("ExpandDims", [TEXTS, np.int32(-1)], {"domain": "com.microsoft"}),
        ("ScatterND", [TEXTS, INDICES, strings("p", "q")], {}),
        ("ScatterElements", [TEXTS, INDICES[:1], strings(["p", "q"])], {}),
        ("Where", [INDICES > 0, TEXTS, strings("no")], {}),
        ("Equal", [TEXTS, strings("")], {}),
        ("Compress", [TEXTS, np.array([False, True])], {}),
        ("ReverseSequence", [TEXTS, np.array([2, 1])], {}),
        ("OneHot", [INDICES, np.array(3), strings("off", "on")], {"opset": 11}),
        ("Unique", [strings("b", "a", "b", "é", "c")], {"outputs": 4, "sorted": 0}),
        ("Split", [TEXTS], {"outputs": 2, "num_outputs": 2}),
        ("Concat", [TEXTS, TEXTS[:1]], {"axis": 0}),
        ("Concat", [TEXTS[:1, :0], TEXTS], {"axis": 1}),
        ("Reshape", [TEXTS, np.array([0, 1, -1])], {}),
        ("Flatten", [TEXTS[None]], {"axis": -1}),
        ("DynamicSlice", [TEXTS, np.array([-1]), np.array([9]), np.array([1])], {"opset": 9}),
        ("Squeeze", [TEXTS[:1, :1]], {}),
        ("SplitToSequence", [TEXTS], {"keepdims": 0}),
    ],
)
def test_strings_are_moved_as_numbers_are(op_type, inputs, options):
    agrees(op_type, *inputs, **options)
