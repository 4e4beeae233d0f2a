"""What `import planish` loads, and what is said when an extra is not installed."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import onnx
from support.onnx_text import parse

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def python(script, folder=None):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_planish_loads_no_library():
    script = "import sys; old = {*sys.modules}; import planish; print(*sys.modules.keys() - old)"
    new = {x for x in python(script).split() if x.split(".")[0] not in sys.stdlib_module_names}
    assert new == {"planish", "planish.errors", "planish.extras"}


WITH_NO_EXTRAS = """
import sys
sys.modules |= dict.fromkeys("torch triton ray pyarrow re2 PIL onnxruntime openvino".split())
sys.stderr = sys.stdout
from planish import *
from planish.cli.main import main
for command in {commands}:
    main(command.split())
for function in (accelerate, refresh):
    try:
        function(None)
    except PlanishError as error:
        print(error)
"""
ADVICE = {
    "run model.onnx --device cuda": "planish[gpu]",
    "run model.pt2": "planish[torch]",
    "verify model.pt2": "planish[torch]",
    "inspect model.pt2": "planish[torch]",
    "run model.onnx --inputs in.parquet --output out --ray": "planish[ray]",
    "run model.onnx --inputs in.parquet --output out": "planish[parquet]",
    "run pattern.onnx --inputs in.json": "planish[host]",
    "run image.onnx": "planish[host]",
    "verify model.onnx --against onnxruntime": "onnxruntime",
    "bench model.onnx --against openvino --seconds 0": "openvino",
}
MODELS = {
    "model": "g (float[n] x) => (float[n] y) { y = Neg(x) }",
    "pattern": 'g (string[1] x) => (bool[1] y) { y = RegexFullMatch<pattern = "a">(x) }',
    "image": "g (uint8[9] x) => (uint8[h, w, 3] y) { y = ImageDecoder(x) }",
}


def test_a_missing_extra_is_named_with_the_command_that_installs_it(tmp_path):
    for name, text in MODELS.items():
        onnx.save(parse(text), tmp_path / f"{name}.onnx")
    for name in ("model.pt2", "in.parquet", "in.json"):
        (tmp_path / name).write_text('["a"]')
    said = python(WITH_NO_EXTRAS.format(commands=[*ADVICE]), tmp_path)
    assert "Traceback" not in said
    advice = re.findall(r"pip install '?([^'\s]+)", said)
    assert advice == [*ADVICE.values(), "planish[torch]", "planish[torch]"]
    assert {*re.findall(r"planish\[(\w+)\]", said)} <= PROJECT["optional-dependencies"].keys()
