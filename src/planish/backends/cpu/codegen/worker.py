"""A process that turns LLVM IR into object code.

An LLVM error aborts its process, and llvmlite compiles one module at a time, so this is not done
in the caller's if it can be helped. Messages are prefixed with their length.
"""

import os
import queue
import sys
import threading
from functools import cache
from typing import IO, Any

import llvmlite.binding as llvm

_IDLE_SECONDS = 10
_NICENESS = 3


def send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(8, "little") + message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    """Return nothing if the other side has gone."""
    length = int.from_bytes(pipe.read(8), "little")
    message = pipe.read(length)
    return message if len(message) == length else b""


def _listen(requests: queue.SimpleQueue[bytes]) -> None:
    """LLVM reads no pipe while it works, so a thread does, and ends this if the caller has gone."""
    while request := receive(sys.stdin.buffer):
        requests.put(request)
    os._exit(0)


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
    if hasattr(os, "nice"):  # Workers wait for the caller's sources, so it should come first.
        os.nice(_NICENESS)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    try:
        while True:
            send(sys.stdout.buffer, object_code(requests.get(timeout=_IDLE_SECONDS)))
    finally:
        os._exit(1)  # Python's own exit would wait for the listener's lock on the pipe.


if __name__ == "__main__":
    _serve()
