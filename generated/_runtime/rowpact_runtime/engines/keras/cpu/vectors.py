"""A vector of float32 that Numba keeps in registers, which it does not do for loops unaided.

These are LLVM's portable operations, so they serve x86 and Arm alike. A place counts elements from
the start of a contiguous array, whatever its shape, and nothing checks it.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

FLOAT, INT = ir.FloatType(), ir.IntType(32)


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        super().__init__(f"Vector{width}")
        self.width = width
        self.llvm = ir.VectorType(FLOAT, width)


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))


@intrinsic(prefer_literal=True)
def zeros(_: Any, count: Any, width: Any) -> Any:
    """A tuple of vectors."""
    kind = types.UniTuple(Vector(width.literal_value), count.literal_value)
    return kind(count, width), lambda context, *_: context.get_constant_null(kind)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, place: Any, width: Any) -> Any:
    """A uint16 array holds bfloat16, with the vector's two halves interleaved."""
    kind = Vector(width.literal_value)

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address = _address(context, builder, array, *values[:2])
        if array.dtype == types.float32:
            return builder.load(builder.bitcast(address, kind.llvm.as_pointer()), align=4)
        words = ir.VectorType(INT, kind.width // 2)
        pairs = builder.load(builder.bitcast(address, words.as_pointer()), align=2)
        halves = builder.shl(pairs, words(16)), builder.and_(pairs, words(-0x10000))
        order = ir.VectorType(INT, kind.width)(list(range(kind.width)))
        return builder.bitcast(builder.shuffle_vector(*halves, order), kind.llvm)

    return kind(array, types.intp, width), build


@intrinsic
def store(_: Any, array: Any, place: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = _address(context, builder, array, *values[:2])
        builder.store(values[2], builder.bitcast(address, vector.llvm.as_pointer()), align=4)

    return types.void(array, types.intp, vector), build


@intrinsic
def prefetch(_: Any, array: Any, place: Any) -> Any:
    """Start a cache line on its way from memory. A place outside the array does no harm."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *values), cgutils.voidptr_t)
        to_read, into_second_cache, as_data = INT(0), INT(2), INT(1)
        _call(builder, "prefetch.p0", ir.VoidType(), address, to_read, into_second_cache, as_data)

    return types.void(array, types.intp), build


@intrinsic
def add_products(_: Any, sums: Any, array: Any, starts: Any, step: Any, vector: Any) -> Any:
    """To each `sums[n]`, add the vector times the number at place `starts[n] + step`."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        totals = cgutils.unpack_tuple(builder, values[0])
        for n, total in enumerate(totals):
            start = builder.load(_address(context, builder, starts, values[2], INT(n)))
            line = _address(context, builder, array, values[1], start)
            factor = _repeat(builder, builder.load(builder.gep(line, [values[3]])), vector)
            totals[n] = _multiply_add(builder, factor, values[4], total)
        return cgutils.pack_array(builder, totals)

    return sums(sums, array, starts, types.intp, vector), build


@intrinsic
def power_of_two(_: Any, vector: Any) -> Any:
    """Two to the power of whole numbers up to 127. From -127, it gives zero."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        words = ir.VectorType(INT, vector.width)
        exponent = builder.add(builder.fptosi(values[0], words), words(127))
        return builder.bitcast(builder.shl(exponent, words(23)), vector.llvm)

    return vector(vector), build


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    name = f"vector.reduce.fmax.v{vector.width}f32"
    return types.float32(vector), lambda _, builder, __, values: _call(
        builder, name, FLOAT, *values
    )


def _by_lane(operation: Callable[..., Any]) -> Any:
    """An operation on two vectors, either of which may be one number for every lane."""

    def lanewise(_: Any, first: Any, second: Any) -> Any:
        kind = first if isinstance(first, Vector) else second
        kinds = [each if each == kind else types.float32 for each in (first, second)]
        return kind(*kinds), lambda _, builder, __, values: operation(
            builder, *(_repeat(builder, value, kind) for value in values)
        )

    return intrinsic(lanewise)


def _define(symbol: Any, instruction: str) -> None:
    # "contract" lets a product and a sum become one instruction.
    apply = _by_lane(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    overload(symbol)(
        lambda a, b: (lambda a, b: apply(a, b)) if Vector in (type(a), type(b)) else None
    )


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
# Where the first is not a number, both give the first.
smaller = _by_lane(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
larger = _by_lane(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))


def _address(context: Any, builder: Any, kind: Any, array: Any, place: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [place])


def _repeat(builder: Any, value: Any, kind: Vector) -> Any:
    if value.type == kind.llvm:
        return value
    first = builder.insert_element(kind.llvm(None), value, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, kind.width)(None))


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"fmuladd.v{a.type.count}f32", a.type, a, b, c)


def _call(builder: Any, name: str, returns: Any, *values: Any) -> Any:
    kind = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values
    )
