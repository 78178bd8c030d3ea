"""Sample each image's instructions from a program's rules. numba compiles this file.

Every random number is a SplitMix64 hash of the batch's seed, the sample's index in the batch, and
the path to its rule. So there is no generator to seed, and no random number depends on another.
"""

# NumPy's scalar types stand for machine types here, which mypy cannot follow.
# mypy: disable-error-code="operator, assignment, arg-type"

import math
from typing import Any

import numpy as np
from numba import carray

from stoker.images.compiled.instructions import (
    INSTRUCTION,
    RULE,
    Border,
    Draw,
    Noise,
    Op,
    Padding,
    Rounding,
    Style,
    Tone,
)
from stoker.images.compiled.simd import compiled, copy, hashed, pointer

# The number of attempts to fit a random box, as in torchvision, timm and albumentations.
TRIES = 10
# The counters of a rule's other random numbers. The lower counters are for its `amounts`.
CHANCE, FIRST, SECOND, ATTEMPTS = 16, 17, 18, 20
SIZE, RULE_SIZE = INSTRUCTION.itemsize, RULE.itemsize

# A row of one of the structured arrays.
Record = Any


def draw_instructions(
    count: int,
    images_at: int,
    rules_at: int,
    seed: int,
    boxes_at: int,
    stack_at: int,
    slots: int,
    out: int,
) -> int:
    """Write up to `slots` instructions for each image, of which the last is `Op.END`.

    Returns 0, or `-1 - n` if a crop does not fit into image `n`.
    """
    images = carray(pointer(images_at), (count, 3), np.int64)
    rules = carray(pointer(rules_at), 1 << 30, RULE)
    # The rules that are still to be visited, each with the key of its random numbers.
    stack = carray(pointer(stack_at), (1 << 20, 2), np.int64)
    for n in range(count):
        at = out + n * slots * SIZE
        steps = carray(pointer(at), slots, INSTRUCTION)
        height, width, used, depth = images[n, 1], images[n, 2], 0, 1
        stack[0, 0], stack[0, 1] = 0, hashed(seed, n)
        while depth:
            depth -= 1
            index, key = stack[depth, 0], stack[depth, 1]
            rule = rules[index]
            if rule.chance < 1 and _uniform(key, CHANCE, 0, 1) >= rule.chance:
                continue
            if rule.draw in (Draw.SEQUENCE, Draw.CHOICE):
                depth = _push_children(rules, rule, key, stack, depth)
                continue
            copy(rules_at + index * RULE_SIZE, at + used * SIZE, SIZE)
            step = steps[used]
            _draw(rule, key, height, width, boxes_at + 32 * n, step)
            if step.height < 1 or step.width < 1:
                return -1 - n
            is_needed = not _changes_nothing(step, height, width)
            if is_needed and not (used and _fused(steps[used - 1], step, height, width)):
                used += 1
            height, width = step.height, step.width
        steps[used].op, steps[used].height, steps[used].width = Op.END, height, width
        # The last slot always has the final size.
        steps[slots - 1].op, steps[slots - 1].height, steps[slots - 1].width = Op.END, height, width
    return 0


@compiled
def _push_children(rules: Any, rule: Record, key: int, stack: np.ndarray, depth: int) -> int:
    """Put the children that apply on the stack, with the first on top. Returns the new depth."""
    picks = rule.picks if rule.draw == Draw.CHOICE else rule.children
    top, left = depth + picks - 1, 1.0
    for pick in range(picks):
        child = pick
        if rule.draw == Draw.CHOICE:
            rest = _uniform(key, ATTEMPTS + pick, 0, left)
            for candidate in range(rule.children):
                is_taken = False
                for earlier in range(pick if rule.style == Style.DISTINCT else 0):
                    is_taken |= stack[top - earlier, 0] == rule.first + candidate
                if not is_taken:
                    child, rest = candidate, rest - rules[rule.first + candidate].weight
                    if rest < 0:
                        break
            if rule.style == Style.DISTINCT:
                left -= rules[rule.first + child].weight
        stack[top - pick, 0], stack[top - pick, 1] = rule.first + child, hashed(key, -2 - pick)
    return depth + picks


@compiled
def _draw(rule: Record, key: int, height: int, width: int, box_at: int, step: Record) -> None:
    """Sample the instruction of one rule. If a crop does not fit, its size is left below 1."""
    draw = rule.draw
    if draw == Draw.RESIZE:
        step.height, step.width = _resized_size(rule, height, width)
        _resize(step, 0, 0, height, width)
    elif draw == Draw.RESIZED_CROP:
        top, left, rows, columns = _random_box(rule, key, height, width)
        _resize(step, top, left, rows, columns)
    elif draw == Draw.CENTRAL_BOX:
        scale = min(height / step.height, width / step.width) * rule.amounts[0, 0]
        rows = max(1, round(min(height, width * step.height / step.width) * rule.amounts[0, 0]))
        columns = rows if step.height == step.width else max(1, round(step.width * scale))
        _resize(step, round((height - rows) / 2), round((width - columns) / 2), rows, columns)
    elif draw == Draw.GIVEN_BOX:
        box = carray(pointer(box_at), 4, np.int64)
        rows, columns = min(box[2], height - box[0]), min(box[3], width - box[1])
        _resize(step, box[0], box[1], rows, columns)
        if min(box[0], box[1], rows - 1, columns - 1) < 0:
            step.height = 0
    elif draw in (Draw.CENTER_CROP, Draw.RANDOM_CROP, Draw.PAD, Draw.PAD_TO_SIZE):
        down, step.height = _window(rule, key, 0, height, step.height)
        right, step.width = _window(rule, key, 1, width, step.width)
        step.op = Op.MOVE
        _set_matrix(step, 1, 0, right, 0, 1, down)
    elif draw == Draw.TURN:
        _turn(step, int(rule.amounts[0, 0]), height, width)
    else:
        step.height, step.width = height, width
        if draw == Draw.AFFINE:
            _affine(rule, key, step)
        elif draw == Draw.PERSPECTIVE:
            _perspective(rule, key, step)
        elif draw == Draw.VALUES:
            _values(rule, key, step)
        else:
            _box_to_fill(rule, key, step)


@compiled
def _resized_size(rule: Record, height: int, width: int) -> tuple[int, int]:
    rows, columns = np.int64(rule.height), np.int64(rule.width)
    if rule.style == Style.COVER:
        if rows * width >= columns * height:
            columns = rows * width // height
        else:
            rows = columns * height // width
        # torchvision's `max_size` limits the longer side.
        limit, longer = int(rule.amounts[0, 0]), max(rows, columns)
        if 0 < limit < longer:
            rows, columns = rows * limit // longer, columns * limit // longer
    elif rule.style != Style.USUAL:
        scales = rows / height, columns / width
        scale = max(scales) if rule.style == Style.COVER_ROUNDED else min(scales)
        rows, columns = max(1, round(height * scale)), max(1, round(width * scale))
    return rows, columns  # type: ignore[return-value]


@compiled
def _resize(step: Record, top: int, left: int, rows: int, columns: int) -> None:
    step.op, step.top, step.left, step.rows, step.columns = Op.RESIZE, top, left, rows, columns
    step.full_height, step.full_width = step.height, step.width
    _set_matrix(step, columns / step.width, 0, left, 0, rows / step.height, top)


@compiled
def _random_box(rule: Record, key: int, height: int, width: int) -> tuple[int, int, int, int]:
    """Sample the box of a RandomResizedCrop. The amounts are its area and its aspect ratio."""
    for attempt in range(TRIES):
        columns, rows = _random_sides(rule, key, attempt, height * width)
        if 0 < rows <= height and 0 < columns <= width:
            top, left = _integer(key, FIRST, height - rows), _integer(key, SECOND, width - columns)
            return top, left, rows, columns
    # No attempt fits, so take the largest central box of an allowed ratio.
    rows = min(height, max(1, round(width / rule.amounts[1, 0])))
    columns = min(width, max(1, round(height * rule.amounts[1, 1])))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@compiled
def _random_sides(rule: Record, key: int, attempt: int, pixels: int) -> tuple[int, int]:
    counter, low, high = ATTEMPTS + 2 * attempt, rule.amounts[1, 0], rule.amounts[1, 1]
    area = pixels * _uniform(key, counter, rule.amounts[0, 0], rule.amounts[0, 1])
    ratio = low * (high / low) ** _uniform(key, counter + 1, 0, 1)
    return round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))


@compiled
def _window(rule: Record, key: int, axis: int, length: int, wanted: int) -> tuple[int, int]:
    """Return the start and the length of a crop or a padded image along one axis.

    The axis's amount contains the padding before and after the image. For `PAD_TO_SIZE`, it
    contains a divisor of the length, and the fraction of the padding that comes before.
    """
    before, after = int(rule.amounts[axis, 0]), int(rule.amounts[axis, 1])
    if rule.draw == Draw.PAD:
        return -before, before + length + after
    if rule.draw == Draw.PAD_TO_SIZE:
        padded = -(-length // before) * before if before else max(length, wanted)
        if rule.padding == Padding.RANDOM:
            return -_integer(key, FIRST + axis, padded - length), padded
        return -int((padded - length) * rule.amounts[axis, 1]), padded
    spare = before + length + after - wanted
    if spare < 0 and rule.padding == Padding.REFUSE:
        return 0, 0
    if spare < 0 and rule.padding == Padding.RANDOM:
        return -_integer(key, FIRST + axis, -spare) - before, wanted
    if rule.draw == Draw.RANDOM_CROP and spare >= 0:
        return _integer(key, FIRST + axis, spare) - before, wanted
    return int(spare / 2) if spare < 0 or rule.style == Style.ROUNDS_DOWN else round(
        spare / 2
    ), wanted


@compiled
def _turn(step: Record, bits: int, height: int, width: int) -> None:
    """Mirror left and right (bit 0) and up and down (bit 1), and then transpose (bit 2)."""
    across, right = (-1, width) if bits & 1 else (1, 0)
    along, down = (-1, height) if bits & 2 else (1, 0)
    step.op, step.border, step.height, step.width = Op.MOVE, Border.NONE, height, width
    _set_matrix(step, across, 0, right, 0, along, down)
    if bits & 4:
        step.height, step.width = width, height
        _set_matrix(step, 0, across, right, along, 0, down)


@compiled
def _affine(rule: Record, key: int, step: Record) -> None:
    """Sample an affine matrix.

    The amounts are the angle, then shift, scale and shear in x and y.
    """
    angle = math.radians(_amount(rule, key, 0))
    shift_x, shift_y = _shift(rule, key, 1, step.width), _shift(rule, key, 2, step.height)
    scale_x = _amount(rule, key, 3)
    scale_y = scale_x if rule.keeps_ratio else _amount(rule, key, 4)
    slope_x, slope_y = _amount(rule, key, 5), _amount(rule, key, 6)
    if rule.shears_by_angle:
        slope_x, slope_y = math.tan(math.radians(slope_x)), math.tan(math.radians(slope_y))
    cos, sin = math.cos(angle), math.sin(angle)
    # (a, b; c, d) takes the input to the result.
    if rule.style == Style.ALBUMENTATIONS:
        a, b = cos - slope_x * sin, sin + slope_x * cos
        c, d = slope_y * cos - sin, slope_y * sin + cos
    else:
        a, c = cos + slope_y * sin, sin - slope_y * cos
        b, d = -a * slope_x - sin, -c * slope_x + cos
    a, b, c, d = a * scale_x, b * scale_y, c * scale_x, d * scale_y
    determinant = a * d - b * c
    a, b, c, d = d / determinant, -b / determinant, -c / determinant, a / determinant
    x = step.width / 2 if math.isnan(rule.centre[0]) else rule.centre[0]
    y = step.height / 2 if math.isnan(rule.centre[1]) else rule.centre[1]
    right = x - a * (x + shift_x) - b * (y + shift_y)
    down = y - c * (x + shift_x) - d * (y + shift_y)
    is_move = a == d == 1 and b == c == 0 and right % 1 == down % 1 == 0
    step.op = Op.MOVE if is_move else Op.WARP
    _set_matrix(step, a, b, right, c, d, down)


@compiled
def _shift(rule: Record, key: int, index: int, length: int) -> float:
    shift = _amount(rule, key, index) * (length if rule.is_relative else 1)
    if rule.rounding == Rounding.NONE:
        return shift
    return round(shift) if rule.rounding == Rounding.NEAREST else int(shift)


@compiled
def _perspective(rule: Record, key: int, step: Record) -> None:
    """Move each corner inwards at random, as torchvision's RandomPerspective does."""
    right, bottom = step.width - 1, step.height - 1
    across = int(rule.amounts[0, 0] * (step.width // 2))
    along = int(rule.amounts[0, 0] * (step.height // 2))
    x0, y0 = _integer(key, 0, across), _integer(key, 1, along)
    x1, y1 = right - _integer(key, 2, across), _integer(key, 3, along)
    x2, y2 = right - _integer(key, 4, across), bottom - _integer(key, 5, along)
    x3, y3 = _integer(key, 6, across), bottom - _integer(key, 7, along)
    # (a, b, x0; d, e, y0; g, h, 1) takes the unit square to those corners.
    sum_x, sum_y = x0 - x1 + x2 - x3, y0 - y1 + y2 - y3
    determinant = (x1 - x2) * (y3 - y2) - (x3 - x2) * (y1 - y2)
    g = (sum_x * (y3 - y2) - (x3 - x2) * sum_y) / determinant
    h = ((x1 - x2) * sum_y - sum_x * (y1 - y2)) / determinant
    a, b, d, e = x1 - x0 + g * x1, x3 - x0 + h * x3, y1 - y0 + g * y1, y3 - y0 + h * y3
    # Its adjugate takes them back, and the sides scale the square to the image.
    last = a * e - b * d
    across_by, along_by = right / last, bottom / last
    step.op = Op.WARP
    _set_matrix(
        step,
        (e - y0 * h) * across_by,
        (x0 * h - b) * across_by,
        (b * y0 - x0 * e) * across_by,
        (y0 * g - d) * along_by,
        (a - x0 * g) * along_by,
        (x0 * d - a * y0) * along_by,
    )
    step.matrix[2, 0], step.matrix[2, 1] = (d * h - e * g) / last, (b * g - a * h) / last


@compiled
def _values(rule: Record, key: int, step: Record) -> None:
    for index in range(3):
        step.values[index] = _amount(rule, key, index)
    if step.op == Op.TONE and step.kind == Tone.POSTERIZE:
        step.values[0] = 256 >> min(max(int(_amount(rule, key, 0)), 0), 8)
    if step.op == Op.BLUR:
        # The values are sigma, and the radii along x and y. A negative radius follows from sigma.
        if rule.keeps_ratio:
            step.values[2] = step.values[1]
        for axis in (1, 2):
            reach = step.values[0] * 3.5 if step.values[axis] < 0 else step.values[axis]
            step.values[axis] = int(reach)


@compiled
def _box_to_fill(rule: Record, key: int, step: Record) -> None:
    """Sample the box of a RandomErasing, or one hole of a CoarseDropout."""
    height, width, rows, columns = np.int64(step.height), np.int64(step.width), 0, 0
    if rule.draw == Draw.HOLE:
        rows = int(_amount(rule, key, 0) * (height if rule.is_relative else 1))
        columns = int(_amount(rule, key, 1) * (width if rule.is_relative else 1))
    for attempt in range(TRIES if rule.draw == Draw.ERASE else 0):
        tall, wide = _random_sides(rule, key, attempt, height * width)
        if tall < height and wide < width:
            rows, columns = tall, wide
            break
    step.op, step.rows, step.columns = Op.FILL, min(rows, height), min(columns, width)
    step.top = _integer(key, FIRST, height - step.rows)
    step.left, step.seed = _integer(key, SECOND, width - step.columns), hashed(key, -1)
    if step.kind == Noise.PER_BOX:
        step.kind = Noise.NONE
        for channel in range(3):
            step.fill[channel] += step.values[channel] * _normal(key, 4 + 2 * channel)


@compiled
def _changes_nothing(step: Record, height: int, width: int) -> bool:
    if step.op == Op.FILL:
        return not (step.rows and step.columns)
    m = step.matrix
    is_identity = m[0, 0] == m[1, 1] == 1 and m[0, 2] == m[1, 2] == 0
    return step.op <= Op.MOVE and is_identity and step.height == height and step.width == width


@compiled
def _fused(last: Record, step: Record, height: int, width: int) -> bool:
    """Merge a step into the one before it, if that gives exactly the same pixels.

    `height` and `width` are the size between the two steps.
    """
    if last.op > Op.WARP or step.op not in (Op.MOVE, Op.WARP):
        return False
    m = step.matrix
    far_x = m[0, 0] * step.width + m[0, 1] * step.height + m[0, 2]
    far_y = m[1, 0] * step.width + m[1, 1] * step.height + m[1, 2]
    stays_inside = step.op == Op.MOVE and min(m[0, 2], m[1, 2], far_x, far_y) >= 0
    stays_inside &= max(m[0, 2], far_x) <= width and max(m[1, 2], far_y) <= height
    if last.op == Op.RESIZE:
        if not stays_inside or m[1, 1] != 1:
            return False
        start = int(min(m[0, 2], far_x))
        last.right += width - start - step.width if last.is_mirrored else start
        last.down, last.is_mirrored = last.down + int(m[1, 2]), last.is_mirrored ^ (m[0, 0] < 0)
    elif not stays_inside:
        # The second step's border can apply to the first step's input, if the first step only flips
        # or transposes.
        if last.op != Op.MOVE or last.border != Border.NONE:
            return False
        last.op, last.kind, last.border, last.bias = step.op, step.kind, step.border, step.bias
        last.mask_fill = step.mask_fill
        for channel in range(3):
            last.fill[channel] = step.fill[channel]
    elif last.border == Border.NONE and step.border != Border.NONE:
        last.border = Border.FILL
    last.height, last.width, first = step.height, step.width, last.matrix
    for row in range(3):
        a, b, c = first[row, 0], first[row, 1], first[row, 2]
        for column in range(3):
            first[row, column] = a * m[0, column] + b * m[1, column] + c * m[2, column]
    return True


@compiled
def _set_matrix(step: Record, a: float, b: float, c: float, d: float, e: float, f: float) -> None:
    m = step.matrix
    m[0, 0], m[0, 1], m[0, 2], m[1, 0], m[1, 1], m[1, 2] = a, b, c, d, e, f
    m[2, 0], m[2, 1], m[2, 2] = 0, 0, 1


@compiled
def _amount(rule: Record, key: int, index: int) -> float:
    low, high, std = rule.amounts[index, 0], rule.amounts[index, 1], rule.amounts[index, 3]
    if not std:
        return _uniform(key, 2 * index, low, high)
    return min(max(rule.amounts[index, 2] + std * _normal(key, 2 * index), low), high)


@compiled
def _normal(key: int, counter: int) -> float:
    radius = math.sqrt(-2 * math.log(1 - _uniform(key, counter, 0, 1)))
    return radius * math.cos(_uniform(key, counter + 1, 0, 2 * math.pi))


@compiled
def _integer(key: int, counter: int, most: int) -> int:
    """Sample an integer from 0 to `most`, inclusive."""
    return int(_uniform(key, counter, 0, most + 1))


@compiled
def _uniform(key: int, counter: int, low: float, high: float) -> float:
    # With 32 bits, rounding never lets the result reach `high`.
    return low + (high - low) * ((hashed(key, counter) & 0xFFFFFFFF) / 0x100000000)
