import base64
import hashlib
import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from support.onnx_text import parse

from planish.tools.inspection import limits

LAYERS = """g (float[n, 64] x) => (float[n, 64] y) {
    [dense] a = MatMul(x, w)
    [act] b = Relu(a)
    [norm] y = Softmax(b)
}"""
HOSTILE = "</script></title><script>document.title='pwned'</script><img src=x>\"'&\x1b[2J"


@pytest.fixture
def layers(save):
    return save(LAYERS, w=np.ones((64, 64), "f"))


@pytest.fixture(autouse=True)
def brief_measurements(monkeypatch):
    monkeypatch.setattr(limits, "_STREAM_SHAPE", (64, 64))
    monkeypatch.setattr(limits, "_MATRIX_SIDE", 16)
    monkeypatch.setattr(limits, "_FMA_STEPS", 1000)


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_it_shows_the_model_and_what_became_of_it(cli, layers):
    outcome = cli("inspect", layers, "--shape", "n=32")
    assert (outcome.status, outcome.err) == (0, "")
    assert {
        "x float32[n, 64]",
        "y float32[n, 64]",
        "MatMul 1",
        "1 matmul float32[32, 64] dense (MatMul), act (Relu)",
        "2 reduction float32[32, 64] norm (Softmax)",
    } <= set(words(outcome.out))
    assert "2 kernels in 1 segment, 0 host calls, arena 8.00 KiB" in outcome.out


def test_attention_names_its_softmax(cli, save):
    model = save("""g (float[9, 8] q, float[8, 9] k, float[9, 8] v) => (float[9, 8] y) {
        [qk] s = MatMul(q, k) [soft] p = Softmax(s) [pv] y = MatMul(p, v)
    }""")
    row = "1 attention float32[9, 8] qk (MatMul), soft (Softmax), pv (MatMul)"
    assert row in words(cli("inspect", model).out)


def test_what_is_unsupported_is_listed_with_the_rest(cli, save):
    outcome = cli("inspect", save("g (float[2] x) => (float[2] y) { [odd] y = local.Odd(x) }"))
    assert outcome.status == 2
    assert {"x float32[2]", "local.Odd (opset 1): node 'odd'"} <= set(words(outcome.out))


def test_host_calls_and_loops_are_shown_and_profiled(cli, save, tmp_path):
    model = save("""g (float[40] x, int64 n) => (seq(float[40]) s) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[40] v) => (bool d, float[40] w) {
            d = Identity(c)
            [inner] w = Sin(v)
        }>
        [gather] s = SequenceConstruct(y, x)
    }""")
    (tmp_path / "in.json").write_text(json.dumps({"x": [0] * 40, "n": 3}))
    outcome = cli("inspect", model, "--inputs", "in.json", "--trace", "t.json", "--html", "p.html")
    assert re.search(r"host call: pack .* gather \(SequenceConstruct\)", outcome.out)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["args"]["nodes"] for event in events].count(["inner"]) == 3
    assert events[-1]["cat"] == "host call: pack"
    for title in ("profile", "by kind"):
        rows = outcome.out.partition(f"\n{title}\n")[2].partition("\n\n")[0].splitlines()[1:]
        assert any("host call: pack" in row for row in rows) and "runtime" in rows[-1]
        shares = [float(re.search(r"([\d.]+)%", row)[1]) for row in rows]
        assert sum(shares) == pytest.approx(100, abs=0.5)


def test_it_prints_the_ir_after_any_pass(cli, layers):
    before, fused, last = (
        cli("inspect", layers, "--ir", *x).out for x in (["import"], ["fuse"], [])
    )
    assert "max(dot(" in fused and "max(dot(" not in before
    assert "segment" in last and "segment" not in fused
    outcome = cli("inspect", layers, "--ir", "nonsense")
    assert outcome.status == 2
    assert "import, simplify" in outcome.err


def test_it_prints_generated_code(cli, layers):
    assert cli("inspect", layers, "--code").out.count("define void @kernel") == 2
    assert cli("inspect", layers, "--code", 2).out.startswith("; kernel 2, reduction: norm\ndefine")
    assert cli("inspect", layers, "--code", 3).status == 2


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_profile_counts_work_and_times_each_kernel(cli, layers, monkeypatch, tmp_path, device):
    if device == "cuda":
        has_gpu = pytest.importorskip("torch").cuda.is_available()
        monkeypatch.setenv("TRITON_INTERPRET", "0" if has_gpu else "1")
    outcome = cli("inspect", layers, "--profile", "--device", device, "--html", "p", "--trace", "t")
    assert re.search(r"Measured limits: [\d.]+ GFLOP/s, [\d.]+ GB/s", outcome.out)
    first, second = json.loads((tmp_path / "t").read_text())["traceEvents"]
    assert (first["name"], first["ph"]) == ("1 MatMul Relu", "X")
    assert second["ts"] == first["dur"] > 0
    row = re.findall(r'data-value="(.*?)"', (tmp_path / "p").read_text())[:5]
    _, seconds, _, gflops, gbytes = map(float, row)
    assert gflops * seconds * 1e9 == pytest.approx(2 * 64 * 64 + 64, rel=1e-4)
    assert gbytes * seconds * 1e9 == pytest.approx(4 * (64 * 64 + 2 * 64), rel=1e-4)


@pytest.fixture
def hostile_page(cli, save, tmp_path):
    model = parse(LAYERS, w=np.ones((64, 64), "f"))
    dense, _, norm = model.graph.node
    dense.name = dense.input[0] = model.graph.input[0].name = HOSTILE
    norm.output[0] = model.graph.output[0].name = HOSTILE + "y"
    outcome = cli("inspect", save(model, "<b>.onnx"), "--html", "p.html")
    assert outcome.status == 0 and "\x1b" not in outcome.out
    return tmp_path / "p.html"


def test_names_cannot_become_markup_and_nothing_is_fetched(hostile_page):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(hostile_page.read_text())
    names = [name for name, _ in tags]
    assert (names.count("script"), names.count("svg"), names.count("img")) == (1, 2, 0)
    assert not any({"src", "href"} & attributes.keys() for _, attributes in tags)


PROBE = """
const click = (x) => x.dispatchEvent(new MouseEvent("click", {bubbles: true}));
const order = () => [...document.querySelectorAll("tbody tr")].map((row) => row.dataset.step);
const seen = [document.title];
for (const column of [0, 0, 1]) {
  click(document.querySelectorAll("th")[column]);
  seen.push(order().join());
}
click(document.querySelector("circle[data-step='1']"));
seen.push(document.querySelector("#chosen li").textContent);
document.body.textContent = JSON.stringify(seen);
"""


def test_the_page_works_in_a_browser(hostile_page, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("needs Chromium")
    digest = base64.b64encode(hashlib.sha256(PROBE.encode()).digest()).decode()
    page = hostile_page.read_text().replace("script-src", f"script-src 'sha256-{digest}'")
    hostile_page.write_text(page.replace("</body>", f"<script>{PROBE}</script></body>"))
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path}/user"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *flags, "--dump-dom", hostile_page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    title, *orders, node = json.loads(html.unescape(re.search("<body>(.*)", dom)[1].split("</")[0]))
    assert title.endswith("<b>.onnx: planish")
    assert orders == ["1,2", "2,1", "1,2"]
    assert node == "MatMul " + HOSTILE.replace("\x1b", r"\x1b")
