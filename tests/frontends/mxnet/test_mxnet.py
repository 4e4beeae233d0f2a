"""Files that MXNet wrote, and what it computed from them: see make_data.py."""

import json
import shutil
import struct
from pathlib import Path

import pytest
from support.passes import optimise
from support.recorded import assert_repeats, read_calls

import planish
from planish import PlanishError
from planish.frontends import read
from planish.frontends.files import Files
from planish.frontends.mxnet.parameters import read_parameters
from planish.ir.printer import format_graph

DATA = Path(__file__).with_name("data")
CALLS = read_calls(DATA / "expected.npz")
SYMBOL, PARAMETERS = "checkpoint-symbol.json", "checkpoint-0000.params"
SHAPES = {"data": (2, 1, 3, 3)}


@pytest.fixture
def folder(tmp_path):
    for name in (SYMBOL, PARAMETERS):
        shutil.copy(DATA / name, tmp_path)
    return tmp_path


def rewrite(folder, change):
    symbol = json.loads((folder / SYMBOL).read_text())
    change({node["name"]: node for node in symbol["nodes"]})
    (folder / SYMBOL).write_text(json.dumps(symbol))
    return folder / SYMBOL


@pytest.mark.parametrize("case", CALLS)
def test_results_match_mxnet(case):
    name, _, part = case.partition("/")
    outputs = list(CALLS[case][0][1]) if part else None
    assert_repeats(planish.compile(DATA / f"{name}-symbol.json", outputs=outputs), CALLS[case])


def test_attention_is_recognised():
    graph, _ = read(DATA / "transformer-symbol.json", None, None).build(CALLS["transformer"][0][0])
    assert "attend(" in format_graph(optimise(graph))


def test_outputs_are_named_as_mxnet_lists_them():
    listed = [name for case in CALLS if "/" in case for name in CALLS[case][0][1]]
    assert [
        port.name for port in read(DATA / "operators-symbol.json", None, None).outputs
    ] == listed


def test_shapes_can_be_given_and_are_saved(tmp_path):
    planish.compile(DATA / SYMBOL, shapes=SHAPES).save(tmp_path / "saved.planish")
    for program in (
        planish.load(tmp_path / "saved.planish"),
        planish.compile(tmp_path / "saved.planish"),
    ):
        assert [(port.name, port.shape) for port in program.outputs] == [("softmax_output", (2, 3))]
        assert_repeats(program, CALLS["checkpoint"])


def test_epoch_zero_is_preferred_and_another_can_be_named(folder):
    (folder / "checkpoint-0007.params").write_bytes(b"")
    assert_repeats(planish.compile(folder / SYMBOL), CALLS["checkpoint"])
    with pytest.raises(PlanishError, match=r"0007\.params.*truncated"):
        planish.compile(folder / "checkpoint-0007.params")


def test_the_oldest_formats(folder):
    def make_old(nodes):
        del nodes["norm"]["inputs"][3:]
        for node in nodes.values():
            node["param"] = node.pop("attrs", {})
        nodes["conv"]["param"] |= {"kernel": "(2L,2L)", "workspace": "512", "no_bias": "False"}

    arrays = read_parameters(folder / PARAMETERS, Files(None))
    parts = [struct.pack("<3Q", 0x112, 0, len(arrays))]
    for x in arrays.values():
        parts += [struct.pack(f"<{x.ndim + 4}I", x.ndim, *x.shape, 1, 0, 0), x.tobytes()]
    parts += [struct.pack("<Q", len(arrays))]
    parts += [struct.pack("<Q", len(name)) + name.encode() for name in arrays]
    (folder / PARAMETERS).write_bytes(b"".join(parts))
    assert_repeats(planish.compile(rewrite(folder, make_old)), CALLS["checkpoint"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda nodes: nodes["fc"].update(op="Custom"), "Custom: node 'fc'"),
        (lambda nodes: nodes["conv"]["attrs"].update(layout="CHWN"), "layout 'CHWN' is not supp"),
        (lambda nodes: nodes["fc"]["attrs"].update(novel="1"), "attribute 'novel' is not supp"),
        (lambda nodes: nodes["conv"]["attrs"].update(novel="1"), "'conv'.*novel"),
        (lambda nodes: nodes["fc_bias"].update(name="new_bias"), "parameter 'new_bias' should be"),
        (lambda nodes: nodes["fc"].update(inputs=[[99, 0]]), "damaged"),
    ],
)
def test_errors_name_their_cause(folder, change, message):
    with pytest.raises(PlanishError, match=message):
        planish.compile(rewrite(folder, change), shapes=SHAPES)


def test_missing_parameters_are_not_taken_for_inputs(folder):
    (folder / PARAMETERS).unlink()
    with pytest.raises(PlanishError, match=r"NAME-0000\.params"):
        planish.compile(folder / SYMBOL)
