"""A process that turns LLVM IR into object code.

An LLVM error aborts its process, and llvmlite compiles one module at a time, so this is not done
in the caller's if it can be helped. Messages are prefixed with their length.
"""

import os
import select
import sys
import threading
import time
from functools import cache
from typing import IO, Any

import llvmlite.binding as llvm

_IDLE_SECONDS = 10
_NICENESS = 3
_WATCH_SECONDS = 0.5


def send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(8, "little") + message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    """Return nothing if the other side has gone."""
    length = int.from_bytes(pipe.read(8), "little")
    message = pipe.read(length)
    return message if len(message) == length else b""


def _end_with(parent: int) -> None:
    """A parent that is killed cannot say so, and LLVM reads no pipe while it works."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


@cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


def object_code(request: bytes) -> bytes:
    """A request is a triple, a processor and its features, each on a line, and then the source."""
    triple, cpu, features, source = request.decode().split("\n", 3)
    machine = _machine(triple, cpu, features)
    if __name__ == "__main__":  # An option holds for the whole process, where Numba may be too.
        # Strength reduction takes a third of the time, and x86's addresses do not need it.
        llvm.set_option("planish", f"-disable-lsr={int(triple.startswith('x86_64'))}")
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


def _serve() -> None:
    # Workers wait for the caller's sources, so it should not have to share its core with them.
    os.nice(_NICENESS)
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
        if not (request := receive(sys.stdin.buffer)):
            return
        send(sys.stdout.buffer, object_code(request))


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    _serve()
