"""The vector instructions that `kernel.py` is made of, written for LLVM to fit to any CPU.

Each takes addresses, and checks no bounds.
"""

from collections.abc import Callable
from inspect import signature
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 32  # The bytes that a blend works on. LLVM is good only at powers of two.
TILE = 16  # CPUs shuffle fastest within runs of so many bytes.
_BYTE, _SHORT, _INT = (ir.IntType(bits) for bits in (8, 16, 32))

compiled: Any = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _instruction(emit: Callable[..., None]) -> Any:
    """Turn a function that emits LLVM's code into one that compiled code can call, on integers."""
    given = signature(emit)
    arguments = [types.int64] * (len(given.parameters) - 1)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[ir.Value]) -> Any:
        emit(builder, *values)
        return context.get_dummy_value()

    def typed(*_: Any) -> Any:
        return types.void(*arguments), generate

    typed.__signature__ = given  # type: ignore[attr-defined]
    return intrinsic(typed)


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """An address as something that `numba.carray` takes."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[ir.Value]) -> Any:
        return builder.inttoptr(values[0], _BYTE.as_pointer())

    return types.voidptr(types.int64), generate


@_instruction
def copy(builder: ir.IRBuilder, source: ir.Value, target: ir.Value, count: ir.Value) -> None:
    """Copy `count` bytes."""
    ends = [builder.inttoptr(address, _BYTE.as_pointer()) for address in (target, source)]
    memcpy = builder.module.declare_intrinsic("llvm.memcpy", [end.type for end in (*ends, count)])
    builder.call(memcpy, [*ends, count, ir.IntType(1)(0)])


@_instruction
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Have the CPU start to fetch 64 bytes that will soon be read. No address can make it fail."""
    kind = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT, _INT, _INT])
    hint = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE.as_pointer()], kind)
    builder.call(hint, [builder.inttoptr(address, _BYTE.as_pointer()), _INT(0), _INT(2), _INT(1)])


@_instruction
def clear(builder: ir.IRBuilder, target: ir.Value) -> None:
    """Write `LANES` zeros."""
    _store(builder, ir.VectorType(_BYTE, LANES)(None), target)


@_instruction
def mirror_pixels(builder: ir.IRBuilder, end: ir.Value, target: ir.Value) -> None:
    """Write the `TILE // 3` pixels that lie before `end`, from the last to the first."""
    values = _load(builder, builder.sub(end, end.type(TILE)), TILE)
    places = [max(0, TILE - 3 * (at // 3 + 1) + at % 3) for at in range(TILE)]
    _store(builder, _pick(builder, values, values, places), target)


@_instruction
def transpose_tile(
    builder: ir.IRBuilder, source: ir.Value, stride: ir.Value, target: ir.Value, pitch: ir.Value
) -> None:
    """`LANES` rows of `TILE` bytes, `stride` apart, become `TILE` rows that are `pitch` apart."""

    def row(start: ir.Value, step: ir.Value, number: int) -> ir.Value:
        return builder.add(start, builder.mul(step, step.type(number)))

    def interleaved(left: ir.Value, right: ir.Value, size: int) -> list[ir.Value]:
        """In pieces of `size` bytes: the lower half of each run, and then the upper half."""
        starts = [run + at for run in range(0, LANES, TILE) for at in range(0, TILE // 2, size)]
        low = [start + other + n for start in starts for other in (0, LANES) for n in range(size)]
        return [_pick(builder, left, right, [at + half for at in low]) for half in (0, TILE // 2)]

    def columns(first: int, count: int) -> list[ir.Value]:
        """Half of the rows are finished before the others are read, as AVX2 has 16 registers."""
        if count == 1:
            numbers = range(first, LANES, TILE)
            return [
                _joined(builder, [_load(builder, row(source, stride, n), TILE) for n in numbers])
            ]
        half = count // 2
        pairs = zip(columns(first, half), columns(first + half, half), strict=True)
        return [values for pair in pairs for values in interleaved(*pair, half)]

    for number, values in enumerate(columns(0, TILE)):
        _store(builder, values, row(target, pitch, number))


@_instruction
def blend_two(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, weight: ir.Value, target: ir.Value
) -> None:
    """Mix two runs of bytes, with `weight` 256ths of the second.

    The even and the odd bytes are mixed apart, each in 16 bits, so that none has to change place.
    """
    pairs = ir.VectorType(_SHORT, LANES // 2)
    near, far = (builder.bitcast(_load(builder, at, LANES), pairs) for at in (first, second))
    of_far = _spread(builder, weight, pairs)
    of_near = builder.sub(pairs(256), of_far)

    def mixed(take: Callable[..., ir.Value], operand: int) -> ir.Value:
        one = builder.mul(take(near, pairs(operand)), of_near)
        other = builder.mul(take(far, pairs(operand)), of_far)
        return builder.add(builder.add(one, pairs(128)), other)

    even = builder.lshr(mixed(builder.and_, 0xFF), pairs(8))
    odd = builder.and_(mixed(builder.lshr, 8), pairs(0xFF00))
    _store(builder, builder.or_(even, odd), target)


@_instruction
def blend_many(
    builder: ir.IRBuilder,
    first: ir.Value,
    stride: ir.Value,
    count: ir.Value,
    weights: ir.Value,
    bits: ir.Value,
    target: ir.Value,
) -> None:
    """Mix `count` runs of bytes, `stride` apart, by 16-bit `weights` that sum to 2 ** `bits`."""
    wide = ir.VectorType(_INT, LANES)
    shift = _spread(builder, bits, wide)
    total = cgutils.alloca_once_value(builder, builder.shl(wide(1), builder.sub(shift, wide(1))))
    table = builder.inttoptr(weights, _SHORT.as_pointer())
    with cgutils.for_range(builder, count) as loop:
        values = _load(builder, builder.add(first, builder.mul(stride, loop.index)), LANES)
        weight = builder.and_(builder.load(builder.gep(table, [loop.index])), _SHORT(0x7FFF))
        weight = _spread(builder, builder.zext(weight, stride.type), wide)
        term = builder.mul(builder.zext(values, wide), weight)
        builder.store(builder.add(builder.load(total), term), total)
    mixed = builder.lshr(builder.load(total), shift)
    mixed = builder.select(builder.icmp_unsigned("<", mixed, wide(255)), mixed, wide(255))
    _store(builder, builder.trunc(mixed, ir.VectorType(_BYTE, LANES)), target)


def _load(builder: ir.IRBuilder, address: ir.Value, count: int) -> ir.Value:
    return builder.load(
        builder.inttoptr(address, ir.VectorType(_BYTE, count).as_pointer()), align=1
    )


def _store(builder: ir.IRBuilder, values: ir.Value, address: ir.Value) -> None:
    builder.store(values, builder.inttoptr(address, values.type.as_pointer()), align=1)


def _pick(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, places: Any) -> ir.Value:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT, len(places))(list(places)))


def _joined(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    left, right = (
        _joined(builder, half) for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :])
    )
    return _pick(builder, left, right, range(2 * left.type.count))


def _spread(builder: ir.IRBuilder, value: ir.Value, kind: ir.VectorType) -> ir.Value:
    one = builder.insert_element(kind(ir.Undefined), builder.trunc(value, kind.element), _INT(0))
    return _pick(builder, one, one, [0] * kind.count)
