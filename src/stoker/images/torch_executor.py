"""The torch executor: run instructions on any device, for any depth and any number of bands.

Images are NCHW floats from 0 to 255. Unlike the kernel, this executor does not round between steps.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from stoker.core.errors import UserError
from stoker.images.compiled import colours
from stoker.images.compiled.instructions import Border, Filter, Noise, Op, Tone

_MODES = {Filter.NEAREST: "nearest-exact", Filter.NEAREST_CORNER: "nearest", Filter.AREA: "area"}
_MODES |= dict.fromkeys((Filter.LINEAR, Filter.ANTIALIASED_LINEAR, Filter.MIXED_LINEAR), "bilinear")
_ANTIALIASED = (
    Filter.ANTIALIASED_LINEAR,
    Filter.ANTIALIASED_CUBIC,
    Filter.LANCZOS,
    Filter.MIXED_LINEAR,
)
_OF_VALUES = {
    Tone.LINEAR: colours.linear,
    Tone.SOLARIZE: colours.solarize,
    Tone.SOLARIZE_ADD: colours.solarize_add,
    Tone.POSTERIZE: colours.posterize,
}
_OF_COLOURS = {
    Tone.SATURATION: colours.saturation,
    Tone.HUE: colours.hue,
    Tone.PILLOW_HUE: colours.pillow_hue,
    Tone.OPENCV_HSV: colours.opencv_hsv,
    Tone.JITTER: colours.jitter,
}


def run_each(images: Sequence[np.ndarray], steps: np.ndarray, channels: int) -> list[torch.Tensor]:
    """Run each image's instructions on the CPU. The images are HWC uint16, of any sizes."""
    results = []
    for image, own_steps in zip(images, steps, strict=True):
        if (first := own_steps[0])["op"] == Op.RESIZE:
            top, left = first["top"], first["left"]
            image = image[top : top + first["rows"], left : left + first["columns"]]
        values = torch.from_numpy(image / np.float32(257)).permute(2, 0, 1)[None]
        for slot in range(int((own_steps["op"] == Op.END).argmax())):
            step = own_steps[slot : slot + 1]
            is_resize = step["op"][0] == Op.RESIZE
            values = (
                _resized(values, step[0], is_cut=not slot) if is_resize else _apply(values, step)
            )
        results.append(values[0].expand(channels, -1, -1))
    return results


def run_batch(images: torch.Tensor, steps: np.ndarray) -> torch.Tensor:
    """Run instructions on a batch. After each slot, all images must have the same size.

    Samples that have the same kind of instruction in a slot are processed together. A resize runs
    as a warp, and so is not antialiased.
    """
    images, is_going = images.float(), np.ones(len(images), bool)
    for slot in steps.T:
        if not (is_going := is_going & (slot["op"] != Op.END)).any():
            break
        kinds = np.where(is_going, (slot["op"] * 32 + slot["kind"]) * 32 + slot["border"], -1)
        if (kinds == kinds[0]).all():
            images = _apply(images, slot)
            continue
        images = images.clone()
        for kind in np.unique(kinds[is_going]):
            rows = upload(np.flatnonzero(kinds == kind), images.device, np.int64)
            images[rows] = _apply(images[rows], slot[kinds == kind])
    return images


def upload(values: np.ndarray, device: torch.device, dtype: type = np.float32) -> torch.Tensor:
    """Return the values as a tensor on a device."""
    tensor = torch.from_numpy(np.array(values, dtype, order="C"))
    # A copy from pageable memory would make Python wait for the GPU.
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _apply(images: torch.Tensor, steps: np.ndarray) -> torch.Tensor:
    """Apply one instruction to each image. All the instructions are of one kind."""
    op = steps["op"][0]
    with torch.autocast(images.device.type, enabled=False):
        if op <= Op.WARP:
            return _warped(images, steps)
        if op == Op.FILL:
            return _filled(images, steps)
        values = upload(steps["values"].T, images.device).view(-1, len(steps), 1, 1, 1)
        if op == Op.TONE:
            return _toned(images, Tone(steps["kind"][0]), [*values]).clamp(0, 255)
        return _blurred(images, steps) if op == Op.BLUR else _sharpened(images, values[0])


def _resized(image: torch.Tensor, step: Any, is_cut: bool) -> torch.Tensor:
    """Resize one image. `is_cut` is True if the image has already been cut to the step's box."""
    top, left = (0, 0) if is_cut else (step["top"], step["left"])
    box = image[..., top : top + step["rows"], left : left + step["columns"]]
    size, mode = (
        (int(step["full_height"]), int(step["full_width"])),
        _MODES.get(step["kind"], "bicubic"),
    )
    whole = functional.interpolate(box, size, mode=mode, antialias=step["kind"] in _ANTIALIASED)
    window = whole[..., step["down"] :, step["right"] :][..., : step["height"], : step["width"]]
    window = window.clamp(0, 255) if mode == "bicubic" else window
    return window.flip(3) if step["is_mirrored"] else window


def _warped(images: torch.Tensor, steps: np.ndarray) -> torch.Tensor:
    first, device, (height, width) = steps[0], images.device, images.shape[2:]
    ys, xs = (torch.arange(int(first[side]), device=device) + 0.5 for side in ("height", "width"))
    # Convert to the coordinates of `grid_sample`, which span the input from -1 to 1.
    to_grid = np.array([[2 / width, 0, -1], [0, 2 / height, -1], [0, 0, 1]])
    a, b, c = upload(to_grid @ steps["matrix"], device)[:, None, None].unbind(4)
    places = a * xs[:, None] + (b * ys[:, None, None] + c)
    grid = places[..., :2] / places[..., 2:] if steps["matrix"][:, 2, :2].any() else places[..., :2]
    kind = Filter.NEAREST if first["op"] == Op.MOVE else first["kind"]
    mode = _MODES.get(kind, "bicubic").removesuffix("-exact").replace("area", "bilinear")
    border = Border.REPEAT if first["op"] == Op.RESIZE else first["border"]
    if border == Border.REFLECT:
        # These corners are the centres of the outermost pixels.
        grid = grid * upload(
            np.array([width / max(width - 1, 1), height / max(height - 1, 1)]), device
        )
    if border > Border.HARD_FILL:
        padding = "reflection" if border in (Border.REFLECT, Border.SYMMETRIC) else "border"
        moved = functional.grid_sample(images, grid, mode, padding, bool(border == Border.REFLECT))
    elif border == Border.HARD_FILL:
        is_inside = (grid.abs() < 1).all(dim=3)[:, None]
        moved = functional.grid_sample(images, grid, mode, "border", False).where(
            is_inside, _fill(images, steps)
        )
    elif steps["fill"].any():
        fill = _fill(images, steps)
        moved = functional.grid_sample(images - fill, grid, mode, "zeros", False) + fill
    else:
        moved = functional.grid_sample(images, grid, mode, "zeros", False)
    return moved.clamp_(0, 255) if mode == "bicubic" else moved


def _fill(images: torch.Tensor, steps: np.ndarray, field: str = "fill") -> torch.Tensor:
    """Return each sample's fill colour. Images without three bands get the colour's mean."""
    colour = steps[field][:, :3]
    colour = colour if images.shape[1] == 3 else colour.mean(axis=1, keepdims=True)
    return upload(colour, images.device)[..., None, None]


def _filled(images: torch.Tensor, steps: np.ndarray) -> torch.Tensor:
    def inside(start: str, length: str, side: int) -> torch.Tensor:
        offsets = np.arange(side) - steps[start][:, None]
        return upload((offsets >= 0) & (offsets < steps[length][:, None]), images.device, np.bool_)

    rows, columns = (
        inside("top", "rows", images.shape[2]),
        inside("left", "columns", images.shape[3]),
    )
    fill = _fill(images, steps)
    if steps["kind"][0] == Noise.PER_PIXEL:
        noise = np.random.default_rng(abs(steps["seed"][0])).standard_normal(
            images.shape, np.float32
        )
        fill = fill + _fill(images, steps, "values") * upload(noise, images.device)
    return fill.where(rows[:, None, :, None] & columns[:, None, None], images)


def _toned(images: torch.Tensor, kind: Tone, v: list[torch.Tensor]) -> torch.Tensor:
    bands = images.shape[1]
    if kind in _OF_VALUES:
        return _OF_VALUES[kind](images, v)
    if kind in (Tone.CONTRAST, Tone.JITTER):
        means = images.mean(dim=(2, 3), keepdim=True)
        mean = (
            colours.grey_of(means.split(1, dim=1))
            if bands == 3
            else means.mean(dim=1, keepdim=True)
        )
        if kind == Tone.CONTRAST:
            return colours.linear(images, [v[0], mean * (1 - v[0])])
        # Saturation is defined only for three bands.
        if bands != 3:
            return colours.linear(images, [v[0] * v[1], mean * v[0] * (1 - v[1])])
        v = [*v[:3], mean]
    if kind in _OF_COLOURS:
        if bands not in (1, 3):
            raise UserError(
                f"A transform changes saturation or hue, and the images have {bands} bands. Take "
                "that transform out, or pass data.channels=3."
            )
        colour = _OF_COLOURS[kind](images.expand(-1, 3, -1, -1).split(1, dim=1), v)
        return torch.cat(colour[:bands], dim=1)
    if kind == Tone.GAMMA:
        return 255 * (images / 255) ** v[0]
    if kind == Tone.AUTOCONTRAST:
        low, high = images.amin(dim=(2, 3), keepdim=True), images.amax(dim=(2, 3), keepdim=True)
        return images.where(high == low, (images - low) * 255 / (high - low))
    return _equalised(images, kind == Tone.EQUALIZE)


def _equalised(images: torch.Tensor, as_pillow: bool) -> torch.Tensor:
    levels = images.round().long().flatten(2)
    counts = images.new_zeros(*levels.shape[:2], 256).scatter_add_(
        2, levels, torch.ones_like(images).flatten(2)
    )
    up_to, pixels = counts.cumsum(dim=2), levels.shape[2]
    if as_pillow:
        step = ((pixels - counts.gather(2, levels.amax(dim=2, keepdim=True))) / 255).floor()
        table = ((up_to - counts + (step / 2).floor()) / step).floor()
    else:
        darkest = counts.gather(2, levels.amin(dim=2, keepdim=True))
        table = ((up_to - darkest) * 255 / (step := pixels - darkest)).round()
    return table.gather(2, levels).where(step > 0, levels).view_as(images)


def _blurred(images: torch.Tensor, steps: np.ndarray) -> torch.Tensor:
    """Blur along x and then along y, with each sample's bands as the groups of a convolution."""
    count, bands, *sides = images.shape
    flat, mode = (
        images.reshape(1, -1, *sides),
        "reflect" if steps["border"][0] == Border.REFLECT else "replicate",
    )
    for axis, side in ((1, sides[1]), (2, sides[0])):
        radius = min(int(steps["values"][:, axis].max()), side - 1)
        offsets = np.arange(-radius, radius + 1)
        weights = np.exp(-0.5 * (offsets / steps["values"][:, :1]) ** 2)
        weights *= np.abs(offsets) <= steps["values"][:, axis : axis + 1]
        kernel = upload(
            (weights / weights.sum(axis=1, keepdims=True)).repeat(bands, axis=0), images.device
        )
        margins = [radius, radius, 0, 0] if axis == 1 else [0, 0, radius, radius]
        kernel = kernel[:, None, None] if axis == 1 else kernel[:, None, :, None]
        flat = functional.conv2d(functional.pad(flat, margins, mode), kernel, groups=count * bands)
    return flat.view_as(images)


def _sharpened(images: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    if min(images.shape[2:]) < 3:
        return images
    result, inner = images.clone(), images[..., 1:-1, 1:-1]
    smooth = (9 * functional.avg_pool2d(images, 3, 1) + 4 * inner) / 13
    result[..., 1:-1, 1:-1] = (smooth + (inner - smooth) * factor).clamp(0, 255)
    return result
