from concurrent.futures import wait

import pytest

import gearline
from gearline.program.steps import PAGE
from gearline.text import scheduling
from tests.server.clients import WAIT, wait_until
from tests.text import exports
from tests.text.exports import prompt

PAGE_BYTES = 1 << 14  # of the tiny Llama
GREEDY = {"ignore_eos": True, "logprobs": 0}


def recorded(generator):
    """A list that gains the spans of each step."""
    stepper, steps = generator.engine.scheduler.stepper, []
    run = stepper.run
    stepper.run = lambda spans, pool: steps.append(spans) or run(spans, pool)
    return steps


def is_empty(generator):
    pages = generator.engine.scheduler.pages
    return pages.available == pages.count


def test_a_long_prompt_goes_in_pieces_between_the_steps_of_others(opened):
    steps = recorded(generator := opened())
    with exports.held(generator) as permits:
        short = generator.submit(prompt(5), max_tokens=12, **GREEDY)
        permits.release()
        wait_until(lambda: steps)
        long = generator.submit(prompt(300), max_tokens=2, **GREEDY)
    wait([short, long])
    spans = [span for step in steps for span in step]
    assert max(len(span.tokens) for span in spans) == scheduling.SHORT_PIECE
    assert len(steps) == 12  # so the short one has had a token in each
    assert sum(len(span.tokens) for span in spans) == 5 + 11 + 300 + 1  # no padding, and nothing twice
    assert sum(span.wanted for span in spans) == 12 + 2  # and no logits but those that are sampled
    assert long.result() == opened().generate(prompt(300), max_tokens=2, **GREEDY)


def test_earlier_turns_are_computed_once(opened):
    generator, first = opened(), prompt(50)
    second = first + generator.generate(first, max_tokens=20, **GREEDY).tokens + prompt(9)
    rows, result = generator.engine.scheduler.rows, generator.generate(second, max_tokens=1, **GREEDY)
    assert (result.cached_tokens, generator.engine.scheduler.rows - rows) == (2 * PAGE, len(second) - 2 * PAGE)
    assert result.logprobs == opened().generate(second, max_tokens=1, **GREEDY).logprobs
    assert generator.generate([9, *second[1:]], max_tokens=1).cached_tokens == 0  # though its second page is equal


def test_requests_that_come_together_share_their_prefix(opened):
    generator, prompts = opened(), [prompt(4 * PAGE) + prompt(3, seed) for seed in range(4)]
    with exports.held(generator):
        futures = [generator.submit(each, max_tokens=1, **GREEDY) for each in prompts]
    want = [opened().generate(each, max_tokens=1, **GREEDY).logprobs for each in prompts]
    assert [future.result().logprobs for future in futures] == want
    assert generator.engine.scheduler.rows == 4 * PAGE + 4 * 3


@pytest.mark.parametrize("name", ["optimum-llama", "optimum-t5"])
def test_with_a_full_cache_requests_wait_and_give_the_same(opened, name):
    roomy, prompts = opened(name), [prompt(10 + 7 * seed, seed) for seed in range(6)]
    tight = opened(name, cache_bytes=6 * roomy.engine.scheduler.stepper.page_bytes)
    with exports.held(tight):
        futures = [tight.submit(each, max_tokens=80, **GREEDY) for each in prompts]
    want = [roomy.generate(each, max_tokens=80, **GREEDY).logprobs for each in prompts]
    assert [future.result().logprobs for future in futures] == want
    assert tight.engine.scheduler.rows > roomy.engine.scheduler.rows  # so some have had to give up their pages
    assert is_empty(tight)


def test_the_budget_bounds_the_context_and_the_queue_says_busy(opened):
    steps = recorded(generator := opened(cache_bytes=2 * PAGE_BYTES, max_waiting=1))
    with pytest.raises(gearline.InvalidInput, match=r"context of 64\. A larger cache_bytes"):
        generator.generate(prompt(64))
    with exports.held(generator) as permits:
        running = generator.submit(prompt(40), **GREEDY)
        permits.release()
        wait_until(lambda: steps)
        waiting = generator.submit(prompt(41), **GREEDY)
        with pytest.raises(gearline.Busy):
            generator.submit("x")
        waiting.cancel()
        assert wait([waiting], WAIT).done
        later = generator.submit(prompt(42), **GREEDY)
    assert [len(future.result().tokens) for future in (running, later)] == [24, 22]
    with pytest.raises(gearline.InvalidOption, match=f"at least {2 * PAGE_BYTES}"):
        opened(cache_bytes=PAGE_BYTES)


def test_a_dropped_stream_frees_its_cache(opened):
    generator, letter = opened(), exports.tokenizer().token_to_id("a")
    with exports.held(generator) as permits:
        stream = generator.stream(prompt(40), logit_bias={letter: 100})
        permits.release()
        assert (next(stream), is_empty(generator)) == ("a", False)
        del stream
    wait_until(lambda: is_empty(generator))
    assert generator.engine.scheduler.runs <= 2


@pytest.mark.parametrize("fault", ["step", "logits"])
def test_only_the_conversation_at_fault_fails(opened, fault):
    generator, poison = opened(), prompt(40, 1)
    run = generator.engine.scheduler.stepper.run

    def poisoned(spans, pool):
        logits, is_bad = run(spans, pool), [span.tokens[-1] == poison[-1] and span.position < 40 for span in spans]
        if fault == "step" and any(is_bad):
            pool[:] = 255
            raise gearline.InvalidInput("poison")
        logits[[bad for bad, span in zip(is_bad, spans, strict=True) if span.wanted]] = float("nan")
        return logits

    generator.engine.scheduler.stepper.run = poisoned
    with exports.held(generator):
        first, bad, last = (generator.submit(x, max_tokens=9, **GREEDY) for x in (prompt(45), poison, prompt(70)))
    assert isinstance(bad.exception(), gearline.InvalidInput if fault == "step" else gearline.Overflow)
    for future, length in (first, 45), (last, 70):
        assert future.result().logprobs == opened().generate(prompt(length), max_tokens=9, **GREEDY).logprobs
