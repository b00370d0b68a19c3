"""The oracle is the library's own post-processing and truncation, on whole texts."""

import numpy as np
import pytest
from tokenizers import processors

import gearline
from gearline.text import tokenising
from gearline.text.tokenising import Tokeniser
from tests.text.models import texts, tokenizer

SPECIALS = [("[CLS]", 2), ("[SEP]", 3)]
PROCESSORS = {
    "bert": lambda: processors.BertProcessing(*SPECIALS[::-1]),
    "roberta": lambda: processors.RobertaProcessing(*SPECIALS[::-1]),
    "t5": lambda: processors.TemplateProcessing("$A [SEP]", "$A [SEP] $B [SEP]", SPECIALS),
    "xlnet": lambda: processors.TemplateProcessing("$A [SEP] [CLS]:2", "$A [SEP] $B:1 [SEP]:1 [CLS]:2", SPECIALS),
    "none": processors.ByteLevel,
}


def tokeniser(own=None, length=12, **keywords):
    return Tokeniser(own or tokenizer(), length, **{"pairs": False, "lower_case": False, "keep_end": False} | keywords)


@pytest.mark.parametrize("direction", ["right", "left"])
@pytest.mark.parametrize("length", [11, 12])
@pytest.mark.parametrize("kind", PROCESSORS)
def test_rows_are_those_of_the_library(kind, length, direction):
    own, oracle = tokenizer(), tokenizer()
    own.post_processor = oracle.post_processor = PROCESSORS[kind]()
    oracle.enable_truncation(length, direction=direction)
    given = [*texts(30, longest=14), " ".join(texts(90)), " " * 3000 + "w5 w6" + " " * 3000]
    singles, pairs = (tokeniser(own, length, pairs=pairs, keep_end=direction == "left") for pairs in (False, True))
    cases = list(zip(singles.texts(given, "", truncate=True), oracle.encode_batch(given), strict=True))
    for query in given[:8]:
        expected = oracle.encode_batch([(query, document) for document in given])
        cases += zip(pairs.pairs(query, given, truncate=True), expected, strict=True)
    for row, encoding in cases:
        assert row.ids.tolist() == encoding.ids
        assert np.broadcast_to(row.types, row.ids.shape).tolist() == encoding.type_ids


def test_only_the_start_of_a_huge_text_is_read(monkeypatch):
    own, read = tokeniser(), []
    encode = own._encode
    monkeypatch.setattr(own, "_encode", lambda texts, characters: read.append(characters) or encode(texts, characters))
    with pytest.raises(gearline.InvalidInput, match="too many tokens"):
        list(own.texts(["w1 " * 3_000_000], "", truncate=False))
    assert sum(read) < 2000
    monkeypatch.setattr(tokenising, "MOST_CHARACTERS", 5000)
    with pytest.raises(gearline.InvalidInput, match="over 5,000 characters"):
        list(own.texts([" " * 100_000 + "w1"], "", truncate=False))


def test_lower_case():
    assert next(tokeniser(lower_case=True).texts(["W0"], "", truncate=False)).ids.tolist() == [2, 6, 3]


def test_token_arrays_keep_their_special_tokens_when_cut():
    (row,) = tokeniser(length=5).arrays([[2, 10, 11, 12, 13, 14, 3]], truncate=True)
    assert row.ids.tolist() == [2, 10, 11, 12, 3]


@pytest.mark.parametrize("ids", [[-1], [96], [1.0], [True], [[1]], [], [1] * 13])
def test_bad_token_arrays(ids):
    with pytest.raises(gearline.InvalidInput, match="Text 1"):
        list(tokeniser().arrays([[1], ids], truncate=False))
