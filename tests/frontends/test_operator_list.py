import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_list_of_operators_is_current():
    script = ROOT / "scripts/list_operators.py"
    printed = subprocess.check_output([sys.executable, script], text=True)
    remedy = "run: python scripts/list_operators.py > docs/operators.md"
    assert (ROOT / "docs/operators.md").read_text() == printed, remedy


def test_no_onnx_operator_is_known_in_part_until_all_modules_are_imported():
    script = """
import planish.frontends.onnx.operators
from planish.frontends.onnx.registry import _decoders, import_all
before = {key: dict(versions) for key, versions in _decoders.items()}
import_all()
assert len(before) < len(_decoders)
assert not [key for key in before if before[key] != _decoders[key]]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
