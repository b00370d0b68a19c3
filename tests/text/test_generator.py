import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gearline
from gearline.text import Generator
from tests.text import exports
from tests.text.exports import CONTEXT, END, VOCABULARY
from tests.text.models import write

LLAMA = "optimum-llama"
GREEDY = {"max_tokens": 20, "ignore_eos": True, "logprobs": 0}
CHAT = [{"role": "user", "content": "Hello there"}]
LETTER = exports.tokenizer().token_to_id("a")


@pytest.mark.parametrize("name", sorted(exports.NAMES, key=LLAMA.__ne__))
def test_greedy_answers_are_transformers_alone_and_together(opened, name):
    answers, generator, other = exports.answers(name), opened(name), opened(name)
    alone = [generator.generate(answer["prompt"], **GREEDY) for answer in answers]
    for result, answer in zip(alone, answers, strict=True):
        assert (result.tokens, result.finish_reason) == (answer["tokens"], "length")
        np.testing.assert_allclose(result.logprobs, answer["logprobs"], atol=2e-5)
    with exports.held(other):
        futures = [other.submit(answer["prompt"], **GREEDY) for answer in answers]
    assert [future.result() for future in futures] == alone  # to the last bit
    assert other.engine.scheduler.runs < generator.engine.scheduler.runs / 2


def test_a_merged_decoder_needs_only_its_encoder(tmp_path):
    folder, answer = exports.folder("optimum-t5", tmp_path), exports.answers("optimum-t5")[2]
    for name in "decoder_model", "decoder_with_past_model":
        (folder / f"{name}.onnx").unlink()
    with Generator(folder, threads=1) as generator:
        assert generator.generate(answer["prompt"], **GREEDY).tokens == answer["tokens"]


def test_a_variant_in_a_folder_has_its_own_tokenizer_and_settings(tmp_path):
    for name in "genai-gemma2", "genai-qwen3":
        exports.folder(name, tmp_path / "cpu" / name)
    with pytest.raises(gearline.InvalidOption, match="must pick one"):
        Generator(tmp_path)
    with Generator(tmp_path, file="cpu/genai-qwen3/model.onnx", threads=1) as generator:
        answer = exports.answers("genai-qwen3")[1]
        assert (generator.max_length, generator.generate(answer["prompt"], **GREEDY).tokens) == (
            CONTEXT,
            answer["tokens"],
        )


@pytest.mark.parametrize(("cache_type", "share", "error"), [("f16", 1 / 2, 5e-3), ("int8", 5 / 16, 0.1)])
def test_a_narrow_cache_is_smaller_and_close(opened, tmp_path, cache_type, share, error):
    """With heads of 16, int8 takes 16 bytes and a scale of 4 in place of 64."""
    exact, texts = opened(), [exports.prompt(length) for length in (7, 33, 270)]
    with Generator(exports.folder(LLAMA, tmp_path), cache_type=cache_type) as narrow:
        assert narrow.engine.scheduler.stepper.page_bytes == exact.engine.scheduler.stepper.page_bytes * share
        for text in texts:
            want, got = (each.generate(text, max_tokens=1, logprobs=20).top_logprobs[0] for each in (exact, narrow))
            assert 0 < max(abs(want[token] - got[token]) for token in list(want)[:5]) < error
        first = narrow.generate(texts[1], **GREEDY)  # its rows were stored one at a time, and are now read as a prompt
        assert narrow.generate(texts[1] + first.tokens[:10], **GREEDY).logprobs[:10] == first.logprobs[10:]


def test_a_seeded_request_gives_the_same_whatever_else_runs(opened):
    keywords = {"temperature": 1.3, "top_p": 0.9, "repetition_penalty": 1.1, "max_tokens": 30, "logprobs": 2}
    requests = [(exports.prompt(1 + 17 * seed), seed) for seed in range(12)]

    def ask(generator, prompt, seed):
        result = generator.generate(prompt, seed=seed, **keywords)
        return result.tokens, result.top_logprobs

    calm, crowded = opened(), opened(max_length=256, cache_bytes=12 << 14)
    alone = [ask(calm, *request) for request in requests]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda request: ask(crowded, *request), requests)) == alone
    assert ask(calm, requests[0][0], 99) != alone[0]


def test_texts_chats_and_streams_agree(opened):
    generator, tokenizer = opened(), exports.tokenizer()
    ids = tokenizer.encode("<turn>user\nHello there</s><turn>assistant\n").ids
    result = generator.chat(CHAT, **GREEDY)
    assert (result.tokens, result.prompt_tokens) == (generator.generate(np.array(ids), **GREEDY).tokens, len(ids))
    assert result.text == tokenizer.decode(result.tokens).rstrip("\N{REPLACEMENT CHARACTER}")
    stream = generator.stream(CHAT, **GREEDY)
    assert ("".join(stream), stream.completion.tokens) == (result.text, result.tokens)
    assert "".join(generator.stream("the", **GREEDY)) == generator.generate("the", **GREEDY).text


def test_how_an_answer_ends(opened):
    generator = opened(max_length=40)

    def end(prompt="x", **keywords):
        result = generator.generate(prompt, **keywords)
        return result.text, len(result.tokens), result.finish_reason

    assert end(logit_bias={END: 100}) == ("", 1, "stop")
    assert end(logit_bias={END: 100}, ignore_eos=True, max_tokens=3) == ("", 3, "length")
    assert end(logit_bias={LETTER: 100}, stop=["b", "aaa"]) == ("", 3, "stop")
    assert end(logit_bias={LETTER: 100}, stop="aaa", max_tokens=2) == ("aa", 2, "length")
    assert end([LETTER] * 36, logit_bias={LETTER: 100}, max_tokens=1000) == ("aaaa", 4, "length")


def test_the_models_own_settings_apply_unless_replaced(opened, tmp_path):
    plain, answer = opened(), exports.answers(LLAMA)[1]
    own = {
        "do_sample": True,
        "temperature": 2.0,
        "top_k": 9,
        "max_new_tokens": 12,
        "eos_token_id": [answer["tokens"][0]],
    }
    with Generator(write(exports.folder(LLAMA, tmp_path), {"generation_config.json": own})) as generator:
        assert generator.generate(answer["prompt"], temperature=0).tokens == answer["tokens"][:1]
        assert generator.generate("x", logit_bias={END: 100}).tokens == [END]  # which only the tokenizer names
        want = plain.generate("x", seed=5, ignore_eos=True, temperature=2, top_k=9, max_tokens=12)
        assert generator.generate("x", seed=5, ignore_eos=True) == want


def test_an_answer_keeps_to_a_json_schema(opened):
    generator, fields = opened(), {"on": {"type": "boolean"}, "name": {"type": "string", "maxLength": 3}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    for seed in range(8):
        result = generator.chat(CHAT, json_schema=schema, seed=seed)
        value = json.loads(result.text)
        assert (result.finish_reason, [*map(type, value.values())]) == ("stop", [bool, str])
        assert len(value["name"]) <= 3
    assert generator.generate("x", json_schema={"enum": ["né 😀"]}).text == '"né 😀"'
    for bad in {"type": "nonsense"}, {"const": math.nan}, {"$ref": "#/$defs/absent"}:
        with pytest.raises(gearline.InvalidOption, match="json_schema"):
            generator.generate("x", json_schema=bad)


def test_perplexity_is_that_of_the_log_probabilities(opened):
    generator, tokenizer, text = opened(), exports.tokenizer(), "in the rain, " * 16
    ids = tokenizer.encode(text).ids

    def logprobs(ids):
        forced = ({"max_tokens": 1, "logprobs": 0, "logit_bias": {token: 100}} for token in ids[1:])
        return [generator.generate(ids[:end], **each).logprobs[0] for end, each in enumerate(forced, 1)]

    assert generator.perplexity(text) == pytest.approx(math.exp(-np.mean(logprobs(ids))), 1e-6)
    parts = logprobs(ids[:100]) + logprobs(ids[99:])
    assert opened(max_length=100).perplexity([text, "a"]) == pytest.approx(math.exp(-np.mean(parts)), 1e-6)
    with pytest.raises(gearline.InvalidInput, match="two tokens"):
        generator.perplexity("a")
    with pytest.raises(gearline.Unsupported, match="encoder-decoder"):
        opened("optimum-t5").perplexity(text)


def test_a_saved_generator_needs_no_compiler(tmp_path_factory):
    path, answer = exports.saved("optimum-t5", tmp_path_factory), exports.answers("optimum-t5")[1]
    program = f"""if True:
        import sys
        sys.modules.update(dict.fromkeys(["onnx", "llvmlite", "huggingface_hub"]))
        from gearline.text import Generator
        generator = Generator({str(path)!r})
        print(generator.generate({answer["prompt"]}, max_tokens=20, ignore_eos=True).tokens)
        unfinished = generator.stream("x", ignore_eos=True)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.stderr, done.stdout, done.returncode) == ("", f"{answer['tokens']}\n", 0)
    with pytest.raises(gearline.InvalidOption, match="compiled already"):
        Generator(path, cache_type="int8")


@pytest.mark.parametrize(
    ("prompt", "keywords", "message"),
    [
        ([5] * CONTEXT, {}, f"{CONTEXT} tokens, which leaves no room"),
        pytest.param("a" * 10**6, {}, "over 65,536 characters", id="a million letters"),
        ([VOCABULARY], {}, f"knows only {VOCABULARY}"),
        ([-1], {}, "string or a list of token ids"),
        (b"bytes", {}, "string or a list of token ids"),
        ("\ud800", {}, "surrogate"),
        ([{"role": "user"}], {}, "Message 0"),
        ("x", {"temprature": 1}, "temperature"),
        ("x", {"max_tokens": 0}, "max_tokens"),
        ("x", {"top_p": math.nan}, "top_p"),
        ("x", {"temperature": 10**400}, "temperature"),
        ("x", {"stop": [""]}, "stop"),
        ("x", {"logit_bias": {VOCABULARY: 1}}, "logit_bias"),
    ],
)
def test_a_bad_request_gets_a_clear_error_and_others_go_on(opened, prompt, keywords, message):
    generator, answer = opened(), exports.answers(LLAMA)[1]
    with exports.held(generator):
        other = generator.submit(answer["prompt"], **GREEDY)
        with pytest.raises(gearline.InvalidOption if keywords else gearline.InvalidInput, match=message):
            generator.stream(prompt, **keywords)
    assert other.result().tokens == answer["tokens"]


def test_a_bad_source_or_option_gets_a_clear_error(tmp_path):
    folder = exports.folder(LLAMA, tmp_path)
    for options in {"cache_type": "int4"}, {"dims": {}}, {"wieghts": "int8"}, {"max_length": 1}:
        with pytest.raises(gearline.InvalidOption, match=next(iter(options))):
            Generator(folder, **options)
    write(folder, {"generation_config.json": {"do_sample": True, "top_p": 7}})
    with pytest.raises(gearline.InvalidModel, match=r"generation settings.*top_p"):
        Generator(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(gearline.InvalidModel, match=r"has no file tokenizer\.json"):
        Generator(folder)


def test_a_decoder_without_a_cache_says_how_to_export_one(tmp_path):
    with pytest.raises(gearline.InvalidModel, match="text-generation-with-past"):
        Generator(exports.folder("optimum-t5", tmp_path), file="decoder_model.onnx")


def test_closing_ends_streams_and_waits_for_the_rest(opened):
    generator = opened()
    with ThreadPoolExecutor(1) as pool, exports.held(generator):
        stream, future = generator.stream("x", ignore_eos=True), generator.submit("y", **GREEDY)
        pool.submit(generator.close)
        with pytest.raises(gearline.Error, match="closed"):
            next(stream)
    assert len(future.result(0).tokens) == 20
    with pytest.raises(gearline.Error, match="closed"):
        generator.generate("x")
