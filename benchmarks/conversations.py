"""Checks a float32 `Generator` against Transformers, and times conversations that share its steps.

    python -m benchmarks.conversations agreement|speed|caches [SOURCE]

SOURCE is SmolLM2-135M-Instruct in any form that `Generator` opens, though `caches` takes no saved folder.
The exit status is 1 if any tokens differ; a slow time is only reported.
"""

import pydoc_data.topics
import statistics
import time

from benchmarks.harness import figure, parser_for, show, table
from gearline.program.steps import CACHE_TYPES, PAGE
from gearline.text import Generator

REPOSITORY, PAGE_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct", "generation.md"
TOKENS = 32  # of an answer that is compared
QUESTIONS = [
    "What does a compiler do?", "Name three rivers in Europe.", "Write a haiku about rain.", "What is 17 times 23?",
    "Translate 'good morning' into French.", "¿Cuál es la capital de Perú?", "用一句话介绍你自己。",
    "Explain 🙂 to me.",
]  # fmt: skip
BEGINNINGS = ["Once upon a time", "def fibonacci(n):", "1, 1, 2, 3, 5,", "The", "\n\n  - ", "Der schnellste Weg nach"]
PASSAGE_WORDS = 20, 45, 100, 170, 300, 600
REFERENCE = pydoc_data.topics.topics["specialnames"].split()  # a section of Python's language reference


def passage(start: int, words: int) -> str:
    return " ".join(REFERENCE[start : start + words])


def transformers_answers(prompts: list) -> list[list[int]]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    model, answers = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32), []
    for prompt in prompts:
        if isinstance(prompt, str):
            feeds = tokenizer(prompt, return_tensors="pt")
        else:
            feeds = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        whole = model.generate(**feeds, max_new_tokens=TOKENS, do_sample=False)
        answers.append(whole[0, feeds["input_ids"].shape[1] :].tolist())
    return answers


def agreement(source: str) -> tuple[str, bool]:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [*chats, *BEGINNINGS, *(passage(7 * words, words) for words in PASSAGE_WORDS)]
    greedy = [{"temperature": 0}] * len(prompts)
    seeded = [{"temperature": 0.9, "top_p": 0.95, "seed": seed} for seed in range(len(prompts))]

    def answers(settings: list[dict], *, together: bool) -> list[list[int]]:
        with Generator(source) as generator:  # a new one, so that nothing comes from the cache
            pairs = zip(prompts, settings, strict=True)
            futures = (generator.submit(prompt, max_tokens=TOKENS, **each) for prompt, each in pairs)
            return [future.result().tokens for future in (list(futures) if together else futures)]

    expected = transformers_answers(prompts)
    comparisons = {
        "Greedy and alone, against Transformers": (answers(greedy, together=False), expected),
        "Greedy and all at once, against Transformers": (answers(greedy, together=True), expected),
        "Seeded and all at once, against alone": (answers(seeded, together=True), answers(seeded, together=False)),
    }
    rows = [[name, sum(map(list.__eq__, *pair))] for name, pair in comparisons.items()]
    header = [f"{len(prompts)} prompts, up to {TOKENS} new tokens", "Answers that are equal"]
    return table(header, rows), all(count == len(prompts) for _, count in rows)


def speed(source: str, counts: tuple[int, ...] = (1, 2, 4, 8, 16), rounds: int = 3) -> tuple[str, bool]:
    """From the first request to the last token, so with prompts and sampling. No two prompts begin alike."""
    rates, starts, tokens = {count: [] for count in counts}, iter(range(0, len(REFERENCE), 31)), 96
    with Generator(source) as generator:
        generator.generate(passage(next(starts), 12), max_tokens=8)
        for count in counts * rounds:
            prompts, begun = [passage(next(starts), 12) for _ in range(count)], time.perf_counter()
            keywords = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0.8, "top_k": 40}
            for future in [generator.submit(prompt, **keywords) for prompt in prompts]:
                future.result()
            rates[count].append(count * tokens / (time.perf_counter() - begun))
    usual = [statistics.median(rates[count]) for count in counts]
    rows = [["Tokens a second, in all", *map(figure, usual)], ["Times one's", *(f"{x / usual[0]:.2f}" for x in usual)]]
    return table(["Conversations at once", *map(str, counts)], rows), True


def caches(source: str) -> tuple[str, bool]:
    texts, rows = [passage(start, 700) for start in (0, 3000)], []
    for cache_type in CACHE_TYPES:
        with Generator(source, cache_type=cache_type) as generator:
            size = generator.engine.scheduler.stepper.page_bytes // PAGE
            rows.append([f'`"{cache_type}"`', f"{size:,}", f"{generator.perplexity(texts):.3f}"])
    return table(["`cache_type`", "Bytes a token", "Perplexity"], rows), True


def main() -> None:
    studies = {study.__name__: study for study in (agreement, speed, caches)}
    parser = parser_for(__doc__, models=False)
    parser.add_argument("study", choices=studies)
    parser.add_argument("source", nargs="?", default=f"hf://{REPOSITORY}")
    given = parser.parse_args()
    text, holds = studies[given.study](given.source)
    show(given, f"conversations-{given.study}", text, PAGE_NAME)
    raise SystemExit(not holds)


if __name__ == "__main__":
    main()
