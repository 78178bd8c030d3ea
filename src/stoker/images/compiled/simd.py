"""The vector instructions that the kernel is made of, written for LLVM to fit to any CPU.

Each takes addresses, and checks no bounds.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

# The number of bytes that a blend works on. LLVM vectorises well only at powers of two.
LANES = 32
# CPUs shuffle bytes fastest within runs of this length.
TILE = 16
# The number of pixels in a `Vector`, which contains one channel.
PIXELS = 16
_BYTE, _SHORT, _INT, _LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))

_FLOATS, _INTS = ir.VectorType(ir.FloatType(), PIXELS), ir.VectorType(_INT, PIXELS)
_NUMBA_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function for other compiled code to call.

    Arguments that are annotated as numbers are converted to 64 bits. Otherwise numba would compile
    the function again for each mix of 32-bit fields, literals and floats that it is called with.
    """
    hints = [parameter.annotation for parameter in signature(function).parameters.values()]
    dispatcher = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
    template_for = dispatcher.get_call_template

    def with_annotated_types(arguments: Any, keywords: Any) -> Any:
        pairs = zip(hints, arguments, strict=True)
        return template_for([_NUMBA_TYPES.get(hint, given) for hint, given in pairs], keywords)

    dispatcher.get_call_template = with_annotated_types
    return dispatcher


@compiled
def hashed(key: int, counter: int) -> int:
    """Return 64 random bits for a key and a counter, by SplitMix64."""
    bits = np.uint64(key) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ bits >> np.uint64(31))  # type: ignore[return-value]


@compiled
def padded(count: int) -> int:
    """Round a number of bytes up to whole cache lines, with room for a vector to overshoot."""
    return (count + 127) // 64 * 64


@compiled
def bytes_at(address: int, count: int) -> np.ndarray:
    """Return memory as an array of uint8."""
    return carray(pointer(address), count, np.uint8)


def _instruction(emit: Callable[..., None]) -> Any:
    """Turn a function that emits LLVM IR into an intrinsic that takes integer arguments."""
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
    """Convert an address to a pointer that `numba.carray` accepts."""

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
    """Prefetch 64 bytes into the CPU's cache. An invalid address does no harm."""
    kind = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT, _INT, _INT])
    hint = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE.as_pointer()], kind)
    builder.call(hint, [builder.inttoptr(address, _BYTE.as_pointer()), _INT(0), _INT(2), _INT(1)])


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
    """Transpose `LANES` rows of `TILE` bytes, `stride` apart, to `TILE` rows, `pitch` apart."""

    def row(start: ir.Value, step: ir.Value, number: int) -> ir.Value:
        return builder.add(start, builder.mul(step, step.type(number)))

    def interleaved(left: ir.Value, right: ir.Value, size: int) -> list[ir.Value]:
        """Interleave pieces of `size` bytes, from the lower and then the upper half of each run."""
        starts = [run + at for run in range(0, LANES, TILE) for at in range(0, TILE // 2, size)]
        low = [start + other + n for start in starts for other in (0, LANES) for n in range(size)]
        return [_pick(builder, left, right, [at + half for at in low]) for half in (0, TILE // 2)]

    def columns(first: int, count: int) -> list[ir.Value]:
        """Transpose some rows, one half at a time, because AVX2 has only 16 registers."""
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
    """Blend two runs of bytes, with `weight` 256ths of the second.

    The even and the odd bytes are blended separately, each in 16 bits, so that no shuffle is
    needed.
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
        weight = builder.load(builder.gep(table, [loop.index]))
        weight = _spread(builder, builder.sext(weight, stride.type), wide)
        term = builder.mul(builder.zext(values, wide), weight)
        builder.store(builder.add(builder.load(total), term), total)
    mixed = _clipped(builder, builder.ashr(builder.load(total), shift), 0, 255)
    _store(builder, builder.trunc(mixed, ir.VectorType(_BYTE, LANES)), target)


@_instruction
def blend_few(
    builder: ir.IRBuilder,
    first: ir.Value,
    stride: ir.Value,
    count: ir.Value,
    weights: ir.Value,
    target: ir.Value,
) -> None:
    """Mix `3 * LANES` bytes of `count` runs, by 16-bit `weights` that sum to 128.

    The sums have only 16 bits. They start from an offset of 128 pixel values, so that negative
    weights cannot make them wrap around.
    """
    size = 3 * LANES
    wide = ir.VectorType(_SHORT, LANES)
    totals = [
        cgutils.alloca_once_value(builder, wide(128 * 128 + 64)) for _ in range(0, size, LANES)
    ]
    table = builder.inttoptr(weights, _SHORT.as_pointer())
    with cgutils.for_range(builder, count) as loop:
        start = builder.add(first, builder.mul(stride, loop.index))
        weight = builder.sext(builder.load(builder.gep(table, [loop.index])), stride.type)
        for part, total in enumerate(totals):
            values = builder.zext(_load(builder, _plus(builder, start, part * LANES), LANES), wide)
            term = builder.mul(values, _spread(builder, weight, wide))
            builder.store(builder.add(builder.load(total), term), total)
    for part, total in enumerate(totals):
        mixed = builder.sub(builder.lshr(builder.load(total), wide(7)), wide(128))
        narrow = builder.trunc(_clipped(builder, mixed, 0, 255), ir.VectorType(_BYTE, LANES))
        _store(builder, narrow, _plus(builder, target, part * LANES))


class Vector:
    """A vector of `PIXELS` floats in the emitted code, with some methods of `torch.Tensor`."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def _with(self, emit: Callable[..., ir.Value], *operands: Any) -> "Vector":
        values = (x.value if isinstance(x, Vector) else _FLOATS(float(x)) for x in operands)
        return Vector(self.builder, emit(*values))

    def _call(self, name: str) -> "Vector":
        kind, full_name = ir.FunctionType(_FLOATS, [_FLOATS]), f"llvm.{name}.v{PIXELS}f32"
        function = cgutils.get_or_insert_function(self.builder.module, kind, full_name)
        return Vector(self.builder, self.builder.call(function, [self.value]))

    def __add__(self, other: Any) -> "Vector":
        return self._with(self.builder.fadd, self, other)

    def __mul__(self, other: Any) -> "Vector":
        return self._with(self.builder.fmul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> "Vector":
        return self._with(self.builder.fsub, self, other)

    def __rsub__(self, other: Any) -> "Vector":
        return self._with(self.builder.fsub, other, self)

    def __truediv__(self, other: Any) -> "Vector":
        return self._with(self.builder.fdiv, self, other)

    def __rtruediv__(self, other: Any) -> "Vector":
        return self._with(self.builder.fdiv, other, self)

    def __lt__(self, other: Any) -> "Vector":
        return self._with(partial(self.builder.fcmp_ordered, "<"), self, other)

    def __gt__(self, other: Any) -> "Vector":
        return self._with(partial(self.builder.fcmp_ordered, ">"), self, other)

    def __ge__(self, other: Any) -> "Vector":
        return self._with(partial(self.builder.fcmp_ordered, ">="), self, other)

    def where(self, condition: "Vector", other: Any) -> "Vector":
        return self._with(self.builder.select, condition, self, other)

    def maximum(self, other: Any) -> "Vector":
        return self.where(self > other, other)

    def minimum(self, other: Any) -> "Vector":
        return self.where(self < other, other)

    def clamp(self, min: float, max: float | None = None) -> "Vector":
        return self.maximum(min) if max is None else self.maximum(min).minimum(max)

    def floor(self) -> "Vector":
        return self._call("floor")

    def trunc(self) -> "Vector":
        return self._call("trunc")

    def abs(self) -> "Vector":
        return self._call("fabs")


def map_values(formula: Callable[..., Any]) -> Any:
    """Return an instruction that applies a formula of `colours.py` to each byte, in place."""

    def emit(builder: ir.IRBuilder, start: ir.Value, count: ir.Value, values: ir.Value) -> None:
        bias, *numbers = _numbers(builder, values)
        with _each_vector(builder, start, count, PIXELS) as address:
            floats = Vector(builder, builder.uitofp(_load(builder, address, PIXELS), _FLOATS))
            whole = _whole(formula(floats, numbers) + bias)
            _store(builder, builder.trunc(whole, ir.VectorType(_BYTE, PIXELS)), address)

    return _instruction(emit)


def map_pixels(formula: Callable[..., Any]) -> Any:
    """Return an instruction that applies a formula of `colours.py` to each RGB pixel, in place."""

    def emit(builder: ir.IRBuilder, start: ir.Value, count: ir.Value, values: ir.Value) -> None:
        bias, *numbers = _numbers(builder, values)
        with _each_vector(builder, start, count, 3 * PIXELS) as address:
            colour = formula(_channels(builder, _load_pixels(builder, address)), numbers)
            _store_colour([channel + bias for channel in colour], address)

    return _instruction(emit)


@_instruction
def write_planes(
    builder: ir.IRBuilder,
    source: ir.Value,
    count: ir.Value,
    values: ir.Value,
    reds: ir.Value,
    greens: ir.Value,
    blues: ir.Value,
    streams: ir.Value,
) -> None:
    """Write `count` bytes of RGB as three planes of floats, after scaling and shifting them.

    If `streams` is not 0, the planes must be aligned to 64 bytes, and the writes bypass the CPU's
    cache.
    """
    numbers = _numbers(builder, values)
    hint = builder.module.add_metadata([_INT(1)])

    def write(bypasses_cache: bool) -> None:
        with cgutils.for_range(builder, builder.udiv(count, count.type(3 * PIXELS))) as loop:
            address = builder.add(source, builder.mul(loop.index, count.type(3 * PIXELS)))
            colour = _channels(builder, _load_pixels(builder, address))
            for channel, plane in enumerate((reds, greens, blues)):
                floats = colour[channel] * numbers[channel] + numbers[3 + channel]
                place = builder.add(plane, builder.mul(loop.index, count.type(4 * PIXELS)))
                store = _store(builder, floats.value, place)
                if bypasses_cache:
                    store.align = 4 * PIXELS
                    store.set_metadata("nontemporal", hint)

    with builder.if_else(builder.icmp_signed("!=", streams, streams.type(0))) as (if_so, if_not):
        with if_so:
            write(bypasses_cache=True)
            # Other threads see non-temporal stores only after a fence.
            builder.fence("seq_cst")
        with if_not:
            write(bypasses_cache=False)


@_instruction
def sample_nearest(
    builder: ir.IRBuilder, source: ir.Value, offsets: ir.Value, target: ir.Value
) -> None:
    """Copy the `PIXELS` RGB pixels that lie at these 32-bit offsets from `source`."""
    _store_pixels(builder, _gather(builder, source, offsets, _INT), target)


def sample_between(taps: int) -> Any:
    """Return an instruction that interpolates `PIXELS` RGB pixels from `taps` x `taps` each.

    The offsets are those of each pixel's first tap. `shares` holds how far each pixel lies between
    two taps, along x and then `pitch` bytes later along y. `values` holds the bias, and the
    parameter of the bicubic filter.
    """

    def weights(share: Vector, a: Vector) -> list[Vector]:
        rest = 1 - share
        if taps == 2:
            return [rest, share]
        first, last = a * share * rest * rest, a * rest * share * share
        second = ((a + 2) * share - (a + 3)) * share * share + 1
        return [first, second, 1 - first - second - last, last]

    def emit(
        builder: ir.IRBuilder,
        source: ir.Value,
        stride: ir.Value,
        offsets: ir.Value,
        shares: ir.Value,
        pitch: ir.Value,
        values: ir.Value,
        target: ir.Value,
    ) -> None:
        bias, a, *_ = _numbers(builder, values)
        across, down = (
            weights(Vector(builder, builder.bitcast(_load(builder, at, 4 * PIXELS), _FLOATS)), a)
            for at in (shares, builder.add(shares, pitch))
        )
        rows = []
        for row in range(taps):
            start, pixels = builder.add(source, builder.mul(stride, stride.type(row))), []
            for column in range(0, taps, 2):
                # One load of 8 bytes has two neighbouring pixels.
                pair = _gather(builder, _plus(builder, start, 3 * column), offsets, _LONG)
                parts = pair, builder.lshr(pair, pair.type(24))
                pixels += [_channels(builder, builder.trunc(part, _INTS)) for part in parts]
            rows.append(_mixed(pixels, across))
        _store_colour([channel + bias for channel in _mixed(rows, down)], target)

    return _instruction(emit)


def _mixed(colours: list[list[Vector]], weights: list[Vector]) -> list[Vector]:
    """Return a weighted mean, written so that equal colours give exactly that colour."""
    mixed = colours[0]
    for colour, weight in zip(colours[1:], weights[1:], strict=True):
        mixed = [m + (c - c0) * weight for m, c, c0 in zip(mixed, colour, colours[0], strict=True)]
    return mixed


@contextmanager
def _each_vector(
    builder: ir.IRBuilder, start: ir.Value, count: ir.Value, size: int
) -> Iterator[ir.Value]:
    vectors = builder.udiv(_plus(builder, count, size - 1), count.type(size))
    with cgutils.for_range(builder, vectors) as loop:
        yield builder.add(start, builder.mul(loop.index, count.type(size)))


def _numbers(builder: ir.IRBuilder, address: ir.Value) -> list[Vector]:
    """Load eight floats, each into every lane of a vector."""
    floats = builder.bitcast(_load(builder, address, 32), ir.VectorType(ir.FloatType(), 8))
    return [Vector(builder, _pick(builder, floats, floats, [n] * PIXELS)) for n in range(8)]


def _load_pixels(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Load `PIXELS` RGB pixels, each into the lower three bytes of an integer."""
    runs = [_load(builder, _plus(builder, address, at), TILE) for at in range(0, 3 * PIXELS, 12)]
    joined = _joined(builder, runs)
    places = [at // TILE * TILE + at % TILE // 4 * 3 + at % 4 for at in range(4 * PIXELS)]
    return builder.bitcast(_pick(builder, joined, joined, places), _INTS)


def _store_pixels(builder: ir.IRBuilder, pixels: ir.Value, address: ir.Value) -> None:
    flat = builder.bitcast(pixels, ir.VectorType(_BYTE, 4 * PIXELS))
    for start in range(0, 3 * PIXELS, TILE):
        places = [at // 3 * 4 + at % 3 for at in range(start, start + TILE)]
        _store(builder, _pick(builder, flat, flat, places), _plus(builder, address, start))


def _channels(builder: ir.IRBuilder, pixels: ir.Value) -> list[Vector]:
    parts = (builder.and_(builder.lshr(pixels, _INTS(bits)), _INTS(255)) for bits in (0, 8, 16))
    return [Vector(builder, builder.sitofp(part, _FLOATS)) for part in parts]


def _store_colour(colour: list[Vector], address: ir.Value) -> None:
    builder, (red, green, blue) = colour[0].builder, map(_whole, colour)
    upper = builder.or_(builder.shl(green, _INTS(8)), builder.shl(blue, _INTS(16)))
    _store_pixels(builder, builder.or_(red, upper), address)


def _whole(floats: Vector) -> ir.Value:
    return floats.builder.fptosi(floats.clamp(0, 255).value, _INTS)


def _gather(builder: ir.IRBuilder, start: ir.Value, offsets: ir.Value, kind: ir.Type) -> ir.Value:
    """Load an integer from each of `PIXELS` offsets, which is quicker than a gather instruction."""
    table, values = builder.inttoptr(offsets, _INT.as_pointer()), ir.VectorType(kind, PIXELS)(None)
    for lane in map(_INT, range(PIXELS)):
        offset = builder.zext(builder.load(builder.gep(table, [lane])), start.type)
        value = builder.load(
            builder.inttoptr(builder.add(start, offset), kind.as_pointer()), align=1
        )
        values = builder.insert_element(values, value, lane)
    return values


def _clipped(builder: ir.IRBuilder, values: ir.Value, low: int, high: int) -> ir.Value:
    kind = values.type
    values = builder.select(builder.icmp_signed(">", values, kind(low)), values, kind(low))
    return builder.select(builder.icmp_signed("<", values, kind(high)), values, kind(high))


def _plus(builder: ir.IRBuilder, address: ir.Value, count: int) -> ir.Value:
    return builder.add(address, address.type(count))


def _load(builder: ir.IRBuilder, address: ir.Value, count: int) -> ir.Value:
    return builder.load(
        builder.inttoptr(address, ir.VectorType(_BYTE, count).as_pointer()), align=1
    )


def _store(builder: ir.IRBuilder, values: ir.Value, address: ir.Value) -> ir.Value:
    return builder.store(values, builder.inttoptr(address, values.type.as_pointer()), align=1)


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
