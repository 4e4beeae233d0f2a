"""Generates the functions of `ir.host` for sequences and optionals, and for fresh random keys.

A sequence is a `Tensor` of rank `SEQUENCE`, whose data is its items and whose shape is their
count. An optional is its content, or null.
"""

from __future__ import annotations

from collections.abc import Iterator

from planish.backends.cpu.codegen.llvm import PTR, Block, Reg, Type
from planish.export import memory
from planish.export.abi import SEQUENCE, Result, Tensor
from planish.export.module import NULL, Function, at, copy, is_null, is_set, word, write
from planish.ir.control import HostCall
from planish.ir.forms import form_of


def _data(b: Block, x: Reg) -> Reg:
    return b.word(x, Tensor.data, PTR)


def _shape(b: Block, x: Reg) -> Reg:
    return b.word(x, Tensor.shape, PTR)


def _count(b: Block, items: Reg) -> Reg:
    return b.word(items, Tensor.shape)


def _item(b: Block, items: Reg, number: Reg | int) -> Reg:
    return b.word(_data(b, items), number, PTR)


def _set_item(b: Block, items: Reg, number: Reg | int, new: Reg) -> None:
    memory.assign(b, at(b, _data(b, items), number), new)


class NativeCall:
    """One `HostCall`. Each public method is a function, and leaves its result in `slot`.

    `place` starts every message. What is made goes into the slot at once, so a failure frees it.
    """

    def __init__(self, f: Function, b: Block, node: HostCall, slot: Reg, place: str) -> None:
        self._f, self._b, self._node, self._slot, self._place = f, b, node, slot, place
        self._itemsize = node.results[0].dtype.itemsize

    def _refuse(self, b: Block, condition: Reg, message: str, *shown: Reg) -> None:
        self._f.fail_if(b, condition, Result.run_failed, self._place + message, *shown)

    def _give(self, result: Reg) -> Reg:
        memory.assign(self._b, self._slot, result)
        return result

    def _tensor(self, b: Block, rank: Reg | int, shape: Reg) -> Reg:
        return self._f.need(b, memory.new_tensor(b, rank, shape, self._itemsize))

    def _scalar(self) -> Reg:
        return _data(self._b, self._give(self._tensor(self._b, 0, NULL)))

    def _sequence(self, count: Reg | int) -> Reg:
        b = self._b
        new = self._f.need(b, b.call("calloc", PTR, b.add(word(count), len(Tensor)), word(8)))
        write(b, new, Tensor.data, at(b, new, len(Tensor)), SEQUENCE, count)
        return self._give(new)

    def _position(self, position: Reg, count: Reg, *, or_end: bool = False) -> Reg:
        b = self._b
        place = b.select(b.compare("slt", position, 0), b.add(position, count), position)
        message = "position %lld is out of range for a sequence of %lld"
        self._refuse(
            b, b.compare("ugt" if or_end else "uge", place, count), message, position, count
        )
        return place

    def _axis(self, axis: int, rank: Reg) -> Reg:
        b = self._b
        place = b.add(rank, axis) if axis < 0 else word(axis)
        self._refuse(b, b.compare("uge", place, rank), f"axis {axis} is out of range")
        return place

    def _sizes(self) -> Reg:
        """Return the memory for a shape. It is as large as any that the node's types allow."""
        values = (*self._node.inputs, *self._node.results)
        ranks = (len(shape) for x in values for shape in form_of(x).shapes)
        return self._b.allocate(8 * (max(ranks, default=0) + 1))

    def pack(self, *items: Reg) -> None:
        new = self._sequence(len(items))
        for number, item in enumerate(items):
            _set_item(self._b, new, number, item)

    def length(self, items: Reg) -> None:
        self._b.store(_count(self._b, items), self._scalar())

    def item(self, items: Reg, position: Reg) -> None:
        self._give(_item(self._b, items, self._position(position, _count(self._b, items))))

    def insert(self, items: Reg, item: Reg, position: Reg | None = None) -> None:
        count = _count(self._b, items)
        place = count if position is None else self._position(position, count, or_end=True)
        new = self._sequence(self._b.add(count, 1))
        with self._b.loop(0, count) as (b, n):
            _set_item(
                b, new, b.select(b.compare("slt", n, place), n, b.add(n, 1)), _item(b, items, n)
            )
        _set_item(self._b, new, place, item)

    def erase(self, items: Reg, position: Reg) -> None:
        place = self._position(position, count := _count(self._b, items))
        new = self._sequence(left := self._b.sub(count, 1))
        with self._b.loop(0, left) as (b, n):
            _set_item(
                b, new, n, _item(b, items, b.select(b.compare("slt", n, place), n, b.add(n, 1)))
            )

    def join(self, items: Reg, *, axis: int, new_axis: int) -> None:
        top = self._b
        count = _count(top, items)
        self._refuse(top, top.compare("eq", count, 0), "cannot join an empty sequence")
        rank = top.word(_item(top, items, 0), Tensor.rank)
        joined_rank = top.add(rank, int(bool(new_axis)))
        place = self._axis(axis, joined_rank)

        def length_of(b: Block, x: Reg) -> Reg:
            return word(1) if new_axis else b.word(_shape(b, x), place)

        # Items with no length along the axis have no say in the other sizes.
        total, like = top.variable(word(0)), top.variable(_item(top, items, 0))
        differ = "cannot join items of different shapes"
        with top.loop(0, count) as (each, n):
            x = _item(each, items, n)
            self._refuse(each, each.compare("ne", each.word(x, Tensor.rank), rank), differ)
            with each.when(is_set(each, length := length_of(each, x))) as some:
                like.set(some, some.select(is_set(some, total.get(some)), like.get(some), x))
                total.set(some, some.add(total.get(some), length))
                with some.loop(0, rank) as (b, other):
                    sizes = [b.word(_shape(b, y), other) for y in (x, like.get(b))]
                    must_agree = b.compare("ne", other, -1 if new_axis else place)
                    self._refuse(b, b.binary("and", must_agree, b.compare("ne", *sizes)), differ)
        shape = self._sizes()
        _with_axis(top, shape, _shape(top, like.get(top)), joined_rank, place, -bool(new_axis))
        write(top, shape, place, total.get(top))
        new = self._give(self._tensor(top, joined_rank, shape))
        start = top.variable(word(0))
        with top.loop(0, count) as (b, n):
            length = length_of(b, x := _item(b, items, n))
            for each, whole, part, size in self._rows(b, new, x, place, start.get(b), length):
                copy(each, whole, part, size)
            start.set(b, b.add(start.get(b), length))

    def split(self, x: Reg, sizes: Reg, *, axis: int, keep_axis: int) -> None:
        top, given = self._b, self._node.inputs[-1]
        rank, element = top.word(x, Tensor.rank), Type(f"i{given.dtype.bits}")
        place = self._axis(axis, rank)
        total, message = top.word(_shape(top, x), place), "cannot split a size of %lld as asked"

        def asked(b: Block, number: Reg | int) -> Reg:
            address = b.offset(_data(b, sizes), number, element.element)
            return b.convert("sext", b.load(element, address), "i64")

        if given.shape:
            count = top.word(_shape(top, sizes), 0)
        else:
            self._refuse(top, top.compare("sle", asked(top, 0), 0), message, total)
            count = top.binary("udiv", top.add(total, top.sub(asked(top, 0), 1)), asked(top, 0))
        new, shape, start = self._sequence(count), self._sizes(), top.variable(word(0))
        part_rank = top.sub(rank, int(not keep_axis))
        _with_axis(top, shape, _shape(top, x), part_rank, place, int(not keep_axis))
        with top.loop(0, count) as (b, n):
            left = b.sub(total, start.get(b))
            length = asked(b, n) if given.shape else b.intrinsic("smin", asked(b, 0), left)
            self._refuse(b, b.compare("ugt", length, left), message, total)
            if keep_axis:
                write(b, shape, place, length)
            else:
                self._refuse(b, b.compare("ne", length, 1), message, total)
            _set_item(b, new, n, item := self._tensor(b, part_rank, shape))
            for each, whole, part, size in self._rows(b, x, item, place, start.get(b), length):
                copy(each, part, whole, size)
            start.set(b, b.add(start.get(b), length))
        self._refuse(top, top.compare("ne", start.get(top), total), message, total)

    def _rows(
        self, b: Block, whole: Reg, part: Reg, axis: Reg, start: Reg, length: Reg
    ) -> Iterator[tuple[Block, Reg, Reg, Reg]]:
        """Loop over the runs of bytes that a part along an axis has in the whole, and in itself."""
        shape, after = _shape(b, whole), b.add(axis, 1)
        inner_rank = b.sub(b.word(whole, Tensor.rank), after)
        step = memory.bytes_of(b, inner_rank, at(b, shape, after), self._itemsize)
        size, total = b.mul(length, step), b.word(shape, axis)
        rows = b.select(is_set(b, size), memory.bytes_of(b, axis, shape, 1), 0)
        with b.loop(0, rows) as (each, row):
            offset = each.mul(each.add(each.mul(row, total), start), step)
            within = each.offset(_data(each, part), each.mul(row, size))
            yield each, each.offset(_data(each, whole), offset), within, size

    def optional(self, content: Reg = NULL) -> None:
        self._give(content)

    def has_content(self, content: Reg) -> None:
        self._b.store(self._b.convert("zext", is_set(self._b, content), "i8"), self._scalar())

    def content(self, content: Reg) -> None:
        self._refuse(self._b, is_null(self._b, content), "the optional is empty")
        self._give(content)

    def rank(self, x: Reg) -> None:
        self._b.store(self._b.word(x, Tensor.rank), self._scalar())

    def fresh_key(self) -> None:
        failed = self._f.module.fill_randomly(self._b, self._scalar())
        self._refuse(self._b, failed, "the system gave no random numbers")


def _with_axis(outer: Block, to: Reg, shape: Reg, rank: Reg, axis: Reg, skip: int) -> None:
    """Copy a shape, without an axis if `skip` is 1, or with a gap for one if it is -1."""
    before = outer.mul(axis, 8)
    copy(outer, to, shape, before)
    with outer.loop(outer.add(axis, int(skip < 0)), rank) as (b, later):
        write(b, to, later, b.word(shape, b.add(later, skip)))
