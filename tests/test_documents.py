"""The manual is true: its examples run, its names exist, and its links lead somewhere."""

import ast
import inspect
import re
import tomllib
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support.onnx_text import parse, read
from support.pages import blocks, commands, prose, run, runnable

import planish
from planish.backends.cpu.backend import CpuBackend
from planish.backends.gpu.pipeline import pipeline as gpu_pipeline
from planish.cli import main as cli
from planish.executable.cpu.target import named_target
from planish.executable.gpu.target import H100
from planish.frontends.onnx import registry
from planish.ir.printer import format_graph
from planish.rewrite.driver import name_of, stages

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ARCHITECTURE = ROOT / "docs/architecture.md"


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@each([page for page in PAGES if any(map(runnable, blocks(page)))])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Examples patch this class and register operators. Both are undone afterwards.
    create = onnxruntime.InferenceSession._create_inference_session
    monkeypatch.setattr(onnxruntime.InferenceSession, "_create_inference_session", create)
    registry.import_all()
    monkeypatch.setattr(registry, "_decoders", dict(registry._decoders))
    run(page)


@each(PAGES)
def test_calls_fit_their_signatures(page):
    for block in blocks(page):
        assert block.language or not block.code.startswith("planish "), "mark it as sh"
        for node in ast.walk(ast.parse(block.code if block.language == "python" else "")):
            if isinstance(node, ast.Call) and re.fullmatch(r"planish\.\w+", ast.unparse(node.func)):
                signature = inspect.signature(getattr(planish, node.func.attr))
                signature.bind(*node.args, **{word.arg: word for word in node.keywords})
    used = re.findall(r"(?<![\w.])(?<!from )planish\.([a-zA-Z]\w*)", page.read_text())
    assert set(used) <= set(planish.__all__)


@each(PAGES)
def test_commands_and_their_flags_exist(page):
    shell = [words for x in blocks(page) if x.language == "sh" for words in commands(x)]
    for words in shell:
        if words[0] == "planish":
            cli._parser(words[1:]).parse_args(words[1:])
    for words in shell + [span.split() for span in spans(page)]:
        flags = [word for word in words if word.startswith("--")]
        if words[0] == "planish" and words[1:]:
            assert set(flags) <= flags_of(words[1]), words
        elif words[0] == "python" and words[1].endswith(".py"):
            script = with_its_neighbours(ROOT / words[1])
            assert all(f'"{flag}"' in script for flag in flags), words
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for named in re.findall(r'"\.\[([\w,]+)]"', page.read_text()):
        assert set(named.split(",")) <= set(extras)


@each(PAGES)
def test_links_and_source_files_exist(page):
    text = re.sub(r"`[^`]+`", "", prose(page))
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for name in filter(re.compile(r"[\w./]+\.py").fullmatch, spans(page)):
        assert any(path.match(name) for path in source_files()), name


def test_the_readme_leads_to_every_page_and_example():
    readme = PAGES[0].read_text()
    for path in [*PAGES[1:], *ROOT.glob("examples/*.py")]:
        assert f"({path.relative_to(ROOT)})" in readme


def test_the_architecture_page_has_every_folder():
    listing = blocks(ARCHITECTURE)[0].code
    package = ROOT / "src/planish"
    found = [*package.glob("*/__init__.py"), *package.glob("*/*/__init__.py")]
    assert set(re.findall(r"(?<= )(\w+)/", listing)) == {path.parent.name for path in found}


def test_the_architecture_page_shows_what_the_passes_make():
    page = ARCHITECTURE.read_text()
    text = re.search(r"^classifier .*?^}", page, re.M | re.S)[0]
    model = parse(text, w=np.ones((64, 48), "f"), b=np.ones(48, "f"))
    graph, _ = read(model).build(None)
    backend = CpuBackend(named_target("x86-64-v4"))
    graphs = {"import": graph, **dict(stages(graph, backend.pipeline()))}
    shown = re.findall(r"^```ir (\w+)\n(.*?)^```", page, re.M | re.S)
    assert len(shown) == 3
    for stage, text in shown:
        assert text in format_graph(graphs[stage])
    table = page.partition("## The passes")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.M) == [*map(name_of, backend.pipeline())]


def test_every_pass_of_a_gpu_is_described():
    described = {*spans(ARCHITECTURE), *spans(ROOT / "docs/gpu.md")}
    assert {*map(name_of, gpu_pipeline(H100))} <= described


def test_ci_runs_the_test_command_of_the_readme():
    command = re.search(r"^pip install .*pytest.*$", (ROOT / "README.md").read_text(), re.M)[0]
    assert command in (ROOT / ".ci/run").read_text().splitlines()


def with_its_neighbours(script):
    """Return the text of a script, and of the modules beside it that it imports from."""
    text = script.read_text()
    modules = (script.with_name(f"{name}.py") for name in re.findall(r"^from (\w+) ", text, re.M))
    return text + "".join(path.read_text() for path in modules if path.exists())


def spans(page):
    """Return what stands between backquotes."""
    return re.findall(r"`([^`]+)`", prose(page))


def anchors(page):
    """Return those that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@cache
def flags_of(command):
    subparser = cli._parser([command])._subparsers._group_actions[0].choices[command]
    return set(subparser._option_string_actions)


@cache
def source_files():
    folders = ("src", "tests", "benchmarks", "examples", "scripts", ".github")
    return [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
