import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gearline.text.detokenising import Detokeniser, Spellings
from tests.text import exports

TEXT = "the naïve 日本語 a 👩‍👩‍👧 in é"


def with_byte_fallback():
    """As Llama 2's and Gemma's: a leading space is dropped, and what is unknown is spelt in bytes."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "t", "h", "e"]
    made = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    made.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    made.decoder = decoders.Sequence([*steps])
    return made


def pieces(tokenizer, tokens, before=(), stops=()):
    text, found = Detokeniser(tokenizer, before, stops), []
    for token in tokens:
        found.append(text.add(token))
        if text.is_stopped:
            break
    return [*found, text.finish()]


both = pytest.mark.parametrize("tokenizer", [exports.tokenizer(), with_byte_fallback()], ids=["bytes", "fallback"])


@both
def test_no_piece_splits_a_character_wherever_the_text_is_cut(tokenizer):
    ids = tokenizer.encode(TEXT).ids
    assert "".join(pieces(tokenizer, ids)) == TEXT
    for cut in range(len(ids)):
        start = "".join(pieces(tokenizer, ids[:cut]))
        assert TEXT.startswith(start)
        if tokenizer.decode(ids[:cut]) == start:  # the prompt is whole, so the answer is the rest, with its spaces
            assert start + "".join(pieces(tokenizer, ids[cut:], ids[:cut])) == TEXT


@both
@pytest.mark.parametrize(
    ("stops", "text"), [(["本語"], "the naïve 日"), (["he nb", "é!"], TEXT), ([" a", "ï"], "the na"), (["t"], "")]
)
def test_nothing_of_a_stop_string_shows(tokenizer, stops, text):
    assert "".join(pieces(tokenizer, tokenizer.encode(TEXT).ids, stops=stops)) == text


@both
def test_a_stray_byte_is_replaced_and_the_work_for_a_token_stays_bounded(tokenizer):
    stray, lengths = tokenizer.encode("é").ids[-1], []

    class Counting:
        def decode(self, ids):
            lengths.append(len(ids))
            return tokenizer.decode(ids)

    ids = [stray, *tokenizer.encode("the " * 40).ids]
    assert "".join(pieces(Counting(), ids)) == tokenizer.decode(ids)
    assert max(lengths) < 8


@both
def test_the_spellings_of_tokens_make_up_the_text(tokenizer):
    spellings = Spellings(tokenizer)
    assert b"".join(spellings[token] for token in tokenizer.encode(TEXT).ids).decode().strip() == TEXT
