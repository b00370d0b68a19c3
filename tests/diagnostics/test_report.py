import json
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest

import gearline
from gearline.diagnostics import save_report
from tests.support import parse

HOSTILE = "</script><script>document.title='ran'</script><img src=x>{{script}}"
FEEDS = {"x": np.ones((2, 64), np.float32)}


def diamonds(count):
    """Three tasks each, of which one is on a second stream."""
    model, node = parse(f"g (float[n, 64] x) => (float[n, 64] v{count}) {{}}"), onnx.helper.make_node
    for n in range(count):
        x = f"v{n}" if n else "x"
        model.graph.node.append(node("Softmax", [x], [f"a{n}"], f"left{n}" if n else HOSTILE))
        model.graph.node.append(node("LogSoftmax", [x], [f"b{n}"], f"right{n}"))
        model.graph.node.append(node("Add", [f"a{n}", f"b{n}"], [f"v{n + 1}"], f"join{n}"))
    marks = {f"right{n}": {"stream": "side"} for n in range(count)}
    return gearline.compile(model, marks=marks, disable=["fusion"], threads=1)


def profiled(model):
    with model.profile() as profile:
        model.run(FEEDS)
    return profile


def test_the_page_holds_the_plan_and_refers_to_nothing_else(tmp_path):
    model = diamonds(2)
    profiled(model).save(tmp_path / "trace.json")
    save_report(model, tmp_path / "page.html", profile=tmp_path / "trace.json")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.count("<script") == 2
    assert not re.search(r"<img|<link|href=|url\(", page)
    data = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    assert data["tasks"][0]["nodes"] == [HOSTILE]
    assert [task["sources"] for task in data["tasks"]] == [[], [], [0, 1], [2], [2], [3, 4]]
    assert [task["stream"] for task in data["tasks"]] == [0, 1, 0] * 2
    assert data["tasks"][2]["waits"] == [1]
    assert all(task["seconds"] > 0 for task in data["tasks"])
    assert [0, 256, 0, 2] in data["blocks"]


@pytest.mark.parametrize("text", ["", "[]", '{"traceEvents": []}', '{"traceEvents": [{"ph": "X"}]}', None])
def test_a_profile_of_something_else_is_refused(tmp_path, text):
    trace = tmp_path / "trace.json"
    if text is None:
        profiled(diamonds(2)).save(trace)
    else:
        trace.write_text(text)
    with pytest.raises(gearline.InvalidFile, match=r"trace\.json"):
        save_report(diamonds(1), tmp_path / "page.html", profile=trace)
    assert not (tmp_path / "page.html").exists()


def test_chromium_shows_names_as_text_and_only_the_rows_in_view(tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    model = diamonds(400)
    save_report(model, page := tmp_path / "page.html", profile=profiled(model))
    # Chromium's sandbox does not start as root, which is who runs the tests in a container.
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = [browser, *flags, f"--user-data-dir={tmp_path / 'browser'}", f"{page.as_uri()}#0"]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    shown = dom[: dom.index('<script id="data"')]
    assert "<title>g · Gearline</title>" in shown
    assert "1,200 tasks" in shown
    assert "Task 0: softmax" in shown
    assert "&lt;/script&gt;&lt;script&gt;document.title" in shown
    assert "<img" not in shown
    assert 15 < shown.count('class="row') < 30
