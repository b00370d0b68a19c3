"""Has SmolLM2 answer a question as a stream, a follow-up in JSON, and then several questions at once.

    python examples/generate.py "What does a compiler do?"

Needs the extras "examples" and "torch". The model comes from the Hugging Face Hub, and the first run exports it.
"""

import argparse
import time

from gearline.text import Generator

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
SUMMARY = {
    "type": "object",
    "properties": {"title": {"type": "string", "maxLength": 40}, "is_technical": {"type": "boolean"}},
    "required": ["title", "is_technical"],
    "additionalProperties": False,
}
COUNTRIES = ["France", "Japan", "Kenya", "Peru", "Canada", "Norway", "Egypt", "India"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question", nargs="?", default="What does a compiler do?")
    parser.add_argument("--model", default=MODEL, help="a folder, or hf://owner/repo")
    parser.add_argument("--tokens", type=int, default=128, help="the most of one answer")
    arguments = parser.parse_args()

    with Generator(arguments.model) as generator:
        chat = [{"role": "user", "content": arguments.question}]
        stream = generator.stream(chat, max_tokens=arguments.tokens)
        for piece in stream:
            print(piece, end="", flush=True)

        chat.append({"role": "assistant", "content": stream.completion.text})
        chat.append({"role": "user", "content": "Give that a title, in JSON."})
        summary = generator.chat(chat, json_schema=SUMMARY)
        print(
            f"\n\n{summary.text}\n{summary.cached_tokens} of its {summary.prompt_tokens} prompt tokens were cached.\n"
        )

        start = time.perf_counter()
        questions = [[{"role": "user", "content": f"What is the capital of {name}?"}] for name in COUNTRIES]
        futures = [generator.submit(question, max_tokens=16, stop=".") for question in questions]  # these share steps
        for future in futures:
            print(future.result().text)
        print(f"\n{len(futures)} answers in {time.perf_counter() - start:.2f} s.")


if __name__ == "__main__":
    main()
