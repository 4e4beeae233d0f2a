import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_list_of_operators_is_current():
    script = ROOT / "scripts/list_operators.py"
    printed = subprocess.check_output([sys.executable, script], text=True)
    remedy = "run: python scripts/list_operators.py > docs/operators.md"
    assert (ROOT / "docs/operators.md").read_text() == printed, remedy
