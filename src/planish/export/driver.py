"""Generates a driver: the native function that runs a whole Executable on the CPU.

It does what `runtime.Variant` does in Python. It checks the guards, steps through branches and
loops, allocates results, and has each segment's own `entry` and `run` do the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from planish.backends.cpu.codegen.llvm import I32, PTR, VOID, Block, Reg, Type, constant
from planish.errors import ModelError
from planish.executable.cpu.abi import FAULT_TAG_STEP, Base, Header
from planish.executable.cpu.code import CpuCode, Image
from planish.executable.executable import Executable
from planish.export import memory
from planish.export.abi import LASTING, CallState, Instance, Result, Tensor, Workspace
from planish.export.containers import NativeCall
from planish.export.module import (
    NULL,
    Function,
    HostModule,
    array,
    at,
    clear,
    copy,
    is_set,
    literal,
    word,
    write,
)
from planish.export.sizes import Sizes, describe
from planish.export.tables import Tables
from planish.ir.control import HostCall, If, Loop
from planish.ir.dims import Dim, Symbol
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Fault, Value
from planish.ir.forms import form_of
from planish.ir.graph import Graph, Node, ReadSizes, Segment
from planish.ir.terms import variables_of
from planish.runtime.cpu.table import header, launch_table

PARAMETERS = (PTR,) * 5
_FIRST_STACKED = 16
_LONGEST_PLACE = 200


class Driver(NamedTuple):
    tables: Array
    image: Image | None
    worker: Image | None
    """A graph with no kernels has neither."""


def host_needs(graph: Graph) -> Iterator[str]:
    """Describe each part of a graph that only Python can run, or pass in or out."""
    yield from _python_calls(graph)
    for value in (*graph.inputs, *graph.outputs):
        if (form := form_of(value)).containers or form.dtype is DType.string:
            yield f"{value.name!r} ({form})" if value.name else f"an output ({form})"


def _python_calls(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if isinstance(node, HostCall) and not hasattr(NativeCall, node.function):
            yield f"{_place(node)}{node.function.replace('_', ' ')}"
        for inner in node.graphs:
            yield from _python_calls(inner)


def define_driver(
    module: HostModule,
    name: str,
    executable: Executable,
    weights: Mapping[Value, int],
    *,
    is_public: bool = False,
) -> Driver:
    """`weights` are offsets. Only the tables hold them, so the source does not vary with them."""
    for need in host_needs(executable.graph):
        raise ModelError(f"only Python can run this model: {need}")
    with module.define(name, VOID, *PARAMETERS, is_public=is_public) as function:
        tables = _Writer(function, executable, weights).write()
    codes = [cast(CpuCode, x) for segment, x in executable.code.items() if not segment.prepares]
    return Driver(tables, *((codes[0].image, codes[0].worker) if codes else (None, None)))


def _place(node: Node) -> str:
    return "".join(f"node {origin!r}: " for origin in node.origins)


class _Writer:
    """Each value has a slot on the stack, which holds a reference to its latest `Tensor`."""

    def __init__(self, f: Function, executable: Executable, weights: Mapping[Value, int]) -> None:
        self._f, self._executable, self._weights = f, executable, weights
        f.call, self._inputs, self._image, tables, self._weights_base = f.arguments
        self._tables = Tables(tables)
        self._slots = Reg("%slots", PTR)
        self._numbers: dict[object, int] = {}
        self._constants: dict[Value, Reg] = {}
        self._made_in_place: set[int] = set()
        top = f.block
        instance, self._workspace = (
            top.word(f.call, x, PTR) for x in (CallState.instance, CallState.workspace)
        )
        self._pool, self._threads = (
            top.word(instance, x) for x in (Instance.pool, Instance.threads)
        )

    def write(self) -> Array:
        f, graph = self._f, self._executable.graph
        b = Block(f.module, f.block.variables)
        sizes = self._check_guards(b)
        self._graph(b, graph, sizes)
        for number, value in enumerate(graph.outputs):
            if number not in self._made_in_place:
                self._copy_out(b, number, value)
        count = len(self._numbers)
        f.block.variables.append(f"%slots = alloca [{count} x ptr]")
        clear(f.block, self._slots, 8 * count)
        f.block.lines += b.lines
        with f.cleanup.loop(0, count) as (each, slot):
            memory.assign(each, at(each, self._slots, slot), NULL)
        return self._tables.content()

    # Tensors

    def _slot(self, b: Block, key: object) -> Reg:
        return at(b, self._slots, self._numbers.setdefault(key, len(self._numbers)))

    def _put(self, b: Block, key: object, tensor: Reg) -> None:
        memory.assign(b, self._slot(b, key), tensor)

    def _get(self, b: Block, key: Any) -> Reg:
        if key not in self._weights:
            return b.load(PTR, self._slot(b, key))
        if key not in self._constants:
            top = self._f.block
            offset = top.word(self._tables.words(top, [self._weights[key]]), 0)
            data, shape = top.offset(self._weights_base, offset), self._tables.words(top, key.shape)
            self._constants[key] = array(top, LASTING, data, len(key.shape), shape)
        return self._constants[key]

    def _field(self, b: Block, key: object, field: Tensor) -> Reg:
        tensor = self._get(b, key)
        return b.word(tensor, field) if field is Tensor.rank else b.word(tensor, field, PTR)

    def _new(self, b: Block, value: Value, shape: Reg) -> Reg:
        """Make a value, in the caller's memory if it is an output. Return its data."""
        outputs, rank = self._executable.graph.outputs, len(value.shape)
        if value in outputs:
            self._made_in_place.add(number := outputs.index(value))
            own_shape = array(b, *(b.word(shape, axis) for axis in range(rank)))
            tensor = array(b, LASTING, self._output(b, number, word(rank), shape), rank, own_shape)
        else:
            tensor = self._f.need(b, memory.new_tensor(b, rank, shape, value.dtype.itemsize))
        self._put(b, value, tensor)
        return b.word(tensor, Tensor.data, PTR)

    def _output(self, b: Block, number: int, rank: Reg, shape: Reg) -> Reg:
        call = self._f.call
        data = b.call(
            b.word(call, CallState.make_output, PTR), PTR, call, word(number), rank, shape
        )
        self._f.leave_if_failed(b)
        return data

    def _copy_out(self, b: Block, number: int, value: Value) -> None:
        data, rank, shape = (self._field(b, value, x) for x in [*Tensor][Tensor.data :])
        size = memory.bytes_of(b, rank, shape, value.dtype.itemsize)
        copy(b, self._output(b, number, rank, shape), data, size)

    def _bind(self, b: Block, values: Sequence[Value], sizes: Sizes) -> None:
        for value in values:
            for axis, dim in enumerate(value.shape):
                if isinstance(dim, Symbol) and dim not in sizes:
                    sizes[dim] = b.word(self._field(b, value, Tensor.shape), axis)

    # Guards

    def _check_guards(self, b: Block) -> Sizes:
        graph, guards, sizes = self._executable.graph, self._executable.guards, Sizes()

        def guard(differs: Reg, message: str, *shown: Reg) -> None:
            self._f.fail_if(b, differs, Result.not_compiled, message, *shown)

        for number, value in enumerate(graph.inputs):
            self._put(b, value, at(b, self._inputs, number * len(Tensor)))
            name, rank = literal(repr(value.name)), self._field(b, value, Tensor.rank)
            message = f"input {name} has rank %lld, expected {len(value.shape)}"
            guard(b.compare("ne", rank, len(value.shape)), message, rank)
            self._bind(b, [value], sizes)
            shape = self._field(b, value, Tensor.shape)
            for axis, dim in enumerate(value.shape):
                found, wanted = b.word(shape, axis), sizes.of(b, dim)
                message = f"input {name} has size %lld on axis {axis}, expected %lld"
                guard(b.compare("ne", found, wanted), message, found, wanted)
            if (fed := guards.fed.get(value.name)) is not None:
                message = f"input {name} differs from the example that the model was compiled for"
                for axis, size in enumerate(fed.shape):
                    guard(b.compare("ne", b.word(shape, axis), size), message)
                pair = self._field(b, value, Tensor.data), self._tables.bytes(b, fed.tobytes())
                guard(is_set(b, b.call("memcmp", I32, *pair, word(fed.nbytes))), message)
        for condition, way in guards.conditions.items():
            message = f"expected {describe(condition, graph.inputs)} to be {str(way).lower()}"
            guard(b.compare("ne", sizes.holds(b, condition), way), literal(message))
        return sizes

    # Nodes

    def _graph(self, b: Block, graph: Graph, sizes: Sizes) -> None:
        """Run a graph whose inputs are bound, checking each requirement once its sizes are."""
        undecided = sizes.check(self._f, b, graph.requirements)
        for node in graph.nodes:
            match node:
                case Segment():
                    self._segment(b, node, sizes)
                case ReadSizes():
                    data = self._field(b, node.source, Tensor.data)
                    sizes.update({x: b.word(data, place) for place, x in enumerate(node.symbols)})
                case If():
                    self._if(b, node, sizes)
                case Loop():
                    self._loop(b, node, sizes)
                case HostCall():
                    self._host_call(b, node, sizes)
                case _:
                    raise NotImplementedError(type(node).__name__)
            if not isinstance(node, Segment):
                self._bind(b, node.outputs, sizes)
            undecided = sizes.check(self._f, b, undecided)

    def _segment(self, b: Block, segment: Segment, sizes: Sizes) -> None:
        f, code = self._f, cast(CpuCode, self._executable.code[segment])
        fed = [value for value in segment.inputs if value not in self._weights]
        tensors = [*fed, *segment.results]
        table = self._launch_table(code, tensors)
        code, words = code._replace(value_count=code.value_count + 2), table.shape[1]
        fields: list[Any] = header(code, 0, 0, 0, words, len(tensors))
        constants, entry = self._tables.bytes(b, table.tobytes()), b.offset(self._image, code.entry)
        fields[Header.pool], fields[Header.entry] = self._pool, entry
        fields[Header.constants], fields[Header.picks] = constants, at(b, constants, words)

        frame, copied = b.allocate(8 * fields[Header.frame_words]), _when_copied(segment)
        write(b, frame, 0, self._threads, *(sizes.of(b, copied.get(x, x)) for x in code.symbols))
        values = self._reserve(b, Workspace.values, 8 * (code.value_count + words))
        b.call(entry, VOID, frame, values)
        too_large = "out of memory: a tensor is too large to address"
        f.fail_if(b, is_set(b, b.word(values, 0)), Result.out_of_memory, too_large)
        write(b, values, code.value_count - 2, self._image, self._weights_base)
        bases = at(b, frame, fields[Header.first_base])
        scratch, zeros = (b.word(self._workspace, x) for x in (Workspace.scratch, Workspace.zeros))
        arena = self._reserve(b, Workspace.arena, b.word(values, 1))
        write(b, bases, Base.fault, 0, scratch, zeros, NULL, arena)
        addresses = [self._field(b, value, Tensor.data) for value in fed]
        for value, (start, _) in zip(segment.results, code.shapes, strict=True):
            addresses.append(self._new(b, value, at(b, values, start)))
        write(b, bases, Base.tensors, *addresses)
        b.call(b.offset(self._image, code.run), VOID, array(b, *fields), frame, word(1), values)
        self._check_fault(b, code, b.word(bases, Base.fault))

    def _launch_table(self, code: CpuCode, tensors: Sequence[Value]) -> Array:
        """Offsets of functions and weights pick two more values, the addresses they count from."""
        table = launch_table(code, 0, tensors, self._weights)
        next_byte = {value: offset + 1 for value, offset in self._weights.items()}
        for pick, (image, weights) in enumerate(
            [(1, self._weights), (0, next_byte)], code.value_count
        ):
            table[1, launch_table(code, image, tensors, weights)[0] != table[0]] = pick
        return table

    def _reserve(self, b: Block, buffer: Workspace, size: Reg | int) -> Reg:
        return self._f.need(b, memory.reserve(b, self._workspace, buffer, size))

    def _check_fault(self, outer: Block, code: CpuCode, fault: Reg) -> None:
        kinds = ["", *(kind.describe(()) for kind in Fault)]
        places = [
            Fault(1).describe(launch.origins).removeprefix(kinds[1])[:_LONGEST_PLACE]
            for launch in code.launches
        ]
        with outer.when(failed := is_set(outer, fault), is_rare=True) as b:
            kind = self._tables.text(b, kinds, b.binary("urem", fault, FAULT_TAG_STEP))
            place = self._tables.text(b, places, b.binary("udiv", fault, FAULT_TAG_STEP))
            self._f.fail_if(b, failed, Result.run_failed, "%s%s", kind, place)

    def _if(self, outer: Block, node: If, sizes: Sizes) -> None:
        with outer.either(sizes.holds(outer, node.condition)) as sides:
            for b, branch in zip(sides, (node.then, node.otherwise), strict=True):
                self._graph(b, branch, Sizes(sizes))
                # A branch that cannot be built has no outputs, and a requirement that fails.
                for result, value in zip(node.results, branch.outputs, strict=False):
                    self._put(b, result, self._get(b, value))

    def _loop(self, outer: Block, node: Loop, sizes: Sizes) -> None:
        body, count = node.body, len(node.initial)
        carried, stacks = node.results[:count], node.results[count:]
        for result, value in zip(carried, node.initial, strict=True):
            self._put(outer, result, self._get(outer, value))
        limit, trips = sizes.of(outer, node.limit), outer.variable(word(0))
        with (
            outer.when(outer.compare("sgt", limit, 0)) as some,
            some.repeat() as (b, again),
        ):
            inner = Sizes(sizes | {node.index: (index := trips.get(b))})
            for value, result in zip(body.inputs, carried, strict=True):
                self._put(b, value, self._get(b, result))
            self._bind(b, body.inputs, inner)
            self._graph(b, body, inner)
            for result, value in zip(carried, body.outputs, strict=False):
                self._put(b, result, self._get(b, value))
            for stack, item in zip(stacks, body.outputs[count:], strict=False):
                self._push(b, node, stack, item, index, limit)
            trips.set(b, done := b.add(index, 1))
            again.set(b, b.compare("slt", done, limit))
            if node.stops:
                flag = b.load(Type("i8"), self._field(b, body.outputs[-1], Tensor.data))
                again.set(b, b.binary("and", again.get(b), is_set(b, flag)))
        for stack in stacks:
            with outer.either(is_set(outer, trips.get(outer))) as (filled, empty):
                filled.store(trips.get(filled), self._field(filled, stack, Tensor.shape))
                known = Sizes(dict.fromkeys(variables_of(*stack.shape), word(0)) | sizes)
                self._resize(empty, stack, array(empty, *(known.of(empty, n) for n in stack.shape)))

    def _resize(self, b: Block, stack: Value, shape: Reg, kept: Reg | None = None) -> None:
        new = self._f.need(b, memory.new_tensor(b, len(stack.shape), shape, stack.dtype.itemsize))
        if kept is not None:
            with b.when(is_set(b, kept)) as some:
                old = self._field(some, stack, Tensor.data)
                copy(some, some.word(new, Tensor.data, PTR), old, kept)
        self._put(b, stack, new)

    def _push(
        self, b: Block, node: Loop, stack: Value, item: Value, index: Reg, limit: Reg
    ) -> None:
        """Until the loop ends, a stack's first size is its capacity."""
        shape, rank = self._field(b, item, Tensor.shape), len(stack.shape) - 1
        item_sizes = [b.word(shape, axis) for axis in range(rank)]
        size = memory.bytes_of(b, rank, shape, stack.dtype.itemsize)
        is_full = b.variable(constant(1, Type("i1")))
        with b.when(is_set(b, index)) as later:
            stacked = self._field(later, stack, Tensor.shape)
            is_full.set(later, later.compare("eq", later.word(stacked, 0), index))
            message = f"{literal(_place(node))}cannot stack items of different shapes"
            for axis, item_size in enumerate(item_sizes, 1):
                differs = later.compare("ne", later.word(stacked, axis), item_size)
                self._f.fail_if(later, differs, Result.run_failed, message)
        used = b.mul(index, size)
        with b.when(is_full.get(b)) as full:
            doubled = full.intrinsic("smax", full.mul(index, 2), _FIRST_STACKED)
            capacity = full.intrinsic("smin", doubled, limit) if node.stops else limit
            self._resize(full, stack, array(full, capacity, *item_sizes), used)
        end = b.offset(self._field(b, stack, Tensor.data), used)
        copy(b, end, self._field(b, item, Tensor.data), size)

    def _host_call(self, b: Block, node: HostCall, sizes: Sizes) -> None:
        given = [
            self._get(b, x) if isinstance(x, Value) else sizes.of(b, x) for x in node.arguments
        ]
        call = NativeCall(self._f, b, node, self._slot(b, node.results[0]), literal(_place(node)))
        getattr(call, node.function)(*given, **node.attributes)


def _when_copied(segment: Segment) -> dict[Symbol, Dim]:
    """The sizes of state that is not donated: no spare capacity, and all rows to fill."""
    found: dict[Symbol, Dim] = {}
    for state in segment.states:
        lengths = [value.shape[state.axis] for value in state.pairs[0]]
        found |= dict(zip(state.capacities, lengths, strict=False)) | {state.filled: lengths[1]}
    return found
