import io
import json

import pytest

from gearline.text import Generator
from tests.text import exports


@pytest.fixture
def saved(tmp_path_factory):
    return exports.saved("optimum-llama", tmp_path_factory)


def user(text):
    return {"role": "user", "content": text}


def test_it_answers_or_continues_a_prompt(cli, saved, monkeypatch):
    flags, keywords = "--max-tokens 9 --seed 4 --top-k 5", {"max_tokens": 9, "seed": 4, "top_k": 5}
    with Generator(saved) as generator:
        chat = generator.chat([{"role": "system", "content": "Be"}, user("Hi")], **keywords)
        assert cli(f"generate {saved} Hi --system Be {flags}") == chat.text + "\n"
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi"))
        assert cli(f"generate {saved} - --raw --json {flags}")["tokens"] == generator.generate("Hi", **keywords).tokens


def test_without_a_prompt_it_holds_a_chat(cli, saved, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nMore\n"))
    with Generator(saved) as generator:
        first = generator.chat([user("Hi")], max_tokens=9).text
        second = generator.chat([user("Hi"), {"role": "assistant", "content": first}, user("More")], max_tokens=9).text
    assert cli(f"generate {saved} --max-tokens 9") == f"{first}\n{second}\n"


def test_it_saves_with_a_key_and_keeps_to_a_schema(cli, tmp_path):
    (schema := tmp_path / "schema").write_text(json.dumps({"const": [1]}))
    (key := tmp_path / "key").write_bytes(bytes(32))
    cli(f"generate {exports.folder('optimum-llama', tmp_path / 'in')} --save {tmp_path}/out --key-file {key}")
    assert "encrypted" in cli(f"generate {tmp_path}/out Hi", status=1)
    assert cli(f"generate {tmp_path}/out Hi --json --json-schema {schema} --key-file {key}")["text"] == "[1]"


def test_a_terminal_gets_no_control_characters(cli, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(Generator, "stream", lambda *_, **__: io.StringIO("\x1b[2J\tone\n"))
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert cli(f"generate {saved} Hi") == "\\x1b[2J\tone\n\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("Hi --top-p 2", "top_p must be"),
        ("Hi --raw --system Be", "--system needs"),
        ("Hello --max-length 4", "no room"),
        ("Hi --weights int8", "compiled already"),
    ],
)
def test_a_mistake_gets_a_clear_error(cli, saved, flags, message):
    assert message in cli(f"generate {saved} {flags}", status=1)
