"""The public interface is what interface.txt lists. A line may be added, but none may be lost.

To add one, run this file as a script and read the difference.
"""

import argparse
import dataclasses
import enum
import inspect
import runpy
from pathlib import Path

import planish
from planish.cli.main import _parser
from planish.cli.status import Status
from planish.executable.signature import Port
from planish.integrations.onnxruntime.descriptions import ModelMetadata, NodeArg
from planish.integrations.torch.options import Options
from planish.quantization.onnx.pipeline import Report

LISTING = Path(__file__).with_name("interface.txt")
COMFYUI = Path(__file__).parents[1] / "comfyui_planish" / "__init__.py"


def signature(function):
    """Types are left out, for they can be widened or spelled anew without harm."""
    whole = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    return str(whole.replace(parameters=plain, return_annotation=whole.empty))


def described(name, thing):
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from described(f"{name}.{member}", getattr(thing, member))
    elif inspect.isfunction(thing):
        yield name + signature(thing)
    elif not inspect.isclass(thing):
        yield name
    elif issubclass(thing, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in thing)
    else:
        yield f"class {name}" + "(Exception)" * issubclass(thing, Exception)
        yield from members(name, thing)


def members(name, cls):
    is_data = dataclasses.is_dataclass(cls)
    fields = dict.fromkeys(field.name for field in dataclasses.fields(cls)) if is_data else {}
    # A Program comes only from `compile` or `load`.
    if "__init__" in vars(cls) and not is_data and cls is not planish.Program:
        yield name + signature(cls)
    for member, thing in sorted((vars(cls) | fields).items()):
        if not member.startswith("_"):
            yield from described(f"{name}.{member}", thing)


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        elif action.dest != "help":
            words = [parser.prog, *(action.option_strings or [action.metavar])]
            words += [f"takes {action.nargs}"] * (action.nargs is not None)
            words += [f"of {', '.join(action.choices)}"] if action.choices else []
            words += [f"(default {action.default})"] * (action.default not in (None, [], False))
            words += ["(required)"] * bool(action.required and action.option_strings)
            yield " ".join(words)


def interface():
    return [
        *described("planish", planish),
        "planish.__version__" * isinstance(planish.__version__, str),
        *members("program.inputs[0]", Port),
        *members("session.get_inputs()[0]", NodeArg),
        *members("session.get_modelmeta()", ModelMetadata),
        *members("planish.quantize(...)", Report),
        *(f"torch.compile option {x.name}={x.default}" for x in dataclasses.fields(Options)),
        *(f"ComfyUI node {name}" for name in runpy.run_path(COMFYUI)["NODE_CLASS_MAPPINGS"]),
        *flags(_parser([])),
        *described("exit status", Status),
    ]


def test_the_interface_is_as_listed():
    assert interface() == LISTING.read_text().splitlines()


def test_a_public_module_shows_only_its_public_names():
    for module in (planish, planish.backend):
        assert [name for name in dir(module) if not name.startswith("_")] == sorted(module.__all__)


if __name__ == "__main__":
    LISTING.write_text("\n".join(interface()) + "\n")
