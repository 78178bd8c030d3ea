"""`stoker.compile`, which runs a torchvision, timm or albumentations transform as machine code.

A transform is a list of steps. Each sequence of recognised steps becomes one *stage*, which is a
single call of the compiled kernel. Any other step runs unchanged, and receives the type of image
that it expects.
"""

import copy
import random
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from stoker.core.console import tell
from stoker.core.errors import UserError
from stoker.core.patches import flattened_inputs
from stoker.images import albumentations_rules, torchvision_rules
from stoker.images.compiled.calls import Drawn, ImagePointers, Output, Program
from stoker.images.compiled.instructions import Border, Draw, Noise
from stoker.images.compiled.machine_code import kernel
from stoker.images.rules import Form, NotCompiled, Rule, program_of, sequence

PIL_RGB, ARRAY_RGB = Form("PIL image"), Form("array")
# If a call has one of these albumentations keywords, the library runs every step itself.
_UNFOLLOWED = {"images", "keypoints", "volume", "volumes", "mask3d", "masks3d"}


class Stage(NamedTuple):
    """Some consecutive steps that the kernel runs in one call."""

    rule: Rule
    program: Program
    gives: Form
    output: Output
    # The index of the step that follows.
    stop: int
    is_random: bool


class CompiledTransform:
    """The result of `stoker.compile`. Call it as you would call the original `transform`."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self.is_albumentations = _is_albumentations(transform)
        self.steps = [*_steps_of(transform)]
        self._stages: dict[tuple[int, Form, bool], Stage | str] = {}
        self._per_thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.transform,)

    def __call__(self, *inputs: Any, **data: Any) -> Any:
        if not self.is_albumentations:
            return self.on_inputs(inputs, None)
        if inputs:
            return self.transform(*inputs, **data)
        return self.on_data(data, None)

    def __repr__(self) -> str:
        plan = self.plan(self.usual_input)
        width = max((len(name_of(step)) for step, _ in plan), default=0)
        lines = (
            f"  {name_of(step):{width}}  {f'Python, as {cause}' if cause else 'compiled'}"
            for step, cause in plan
        )
        count = sum(cause is None for _, cause in plan)
        return "\n".join([f"stoker.compile: {count} of {len(plan)} steps are compiled", *lines])

    @property
    def usual_input(self) -> Form:
        """The format of the RGB image that this transform most likely receives."""
        takes_array = self.is_albumentations or (
            self.steps and name_of(self.steps[0]) == "ToPILImage"
        )
        return ARRAY_RGB if takes_array else PIL_RGB

    def plan(self, form: Form | None, has_boxes: bool = False) -> list[tuple[Any, str | None]]:
        """Return each step, with the reason why it runs in Python, or None if it is compiled.

        This assumes that a step in Python returns the same type of image that it receives.
        """
        plan: list[tuple[Any, str | None]] = []
        while (index := len(plan)) < len(self.steps):
            stage = self.stage_at(index, form, has_boxes)
            if isinstance(stage, str):
                plan.append((self.steps[index], stage))
            else:
                plan += [(step, None) for step in self.steps[index : stage.stop]]
                form = None if stage.gives.is_float else stage.gives
        return plan

    def python_steps(self, form: Form, has_boxes: bool = False) -> list[str]:
        """Return the name of each step that stays in Python, with the reason in brackets."""
        return [f"{name_of(step)} ({why})" for step, why in self.plan(form, has_boxes) if why]

    def whole(self, form: Form | None, has_boxes: bool = False) -> Stage | None:
        """Return the stage that runs every step, or None if any step runs in Python."""
        stage = self.stage_at(0, form, has_boxes)
        is_whole = isinstance(stage, Stage) and stage.stop == len(self.steps)
        return stage if is_whole and self.chance == 1 else None  # type: ignore[return-value]

    def stage_at(self, index: int, form: Form | None, has_boxes: bool = False) -> Stage | str:
        """Return the longest stage that starts at a step, or the reason why none starts there."""
        if form is None:
            return "its input is not an 8-bit RGB or greyscale image"
        if (key := (index, form, has_boxes)) not in self._stages:
            self._stages[key] = self._lowered(*key)
        return self._stages[key]

    def on_inputs(self, inputs: Sequence[Any], seed: int | None) -> Any:
        """Apply torchvision steps to their inputs. Without a seed, torch's generator is used."""
        sample, is_spread, index = inputs if inputs[1:] else inputs[0], bool(inputs[1:]), 0
        while index < len(self.steps):
            is_lone = isinstance(sample, Image.Image | np.ndarray | torch.Tensor)
            leaves, rebuild = ([sample], _first) if is_lone else flattened_inputs(sample)
            place = 0 if is_lone else self._image_among(leaves, index)
            stage = self.stage_at(index, None if place is None else form_of(leaves[place]))
            if isinstance(stage, str) or place is None:
                step = self.steps[index]
                sample, index = step(*sample) if is_spread else step(sample), index + 1
                continue
            drawn = _drawn(stage, leaves[place], None if seed is None else seed + index)
            for at, leaf in enumerate(leaves):
                leaves[at] = _image_of(drawn, stage) if at == place else _followed(leaf, drawn)
            sample, index = rebuild(leaves), stage.stop
        return sample

    def on_data(self, data: dict[str, Any], seed: int | None) -> dict[str, Any]:
        """Apply albumentations steps to their keywords. Without a seed, torch's is used."""
        compose, is_forced = self.transform, data.pop("force_apply", False)
        is_compose = hasattr(compose, "preprocess")
        extra = getattr(compose, "additional_targets", {})
        roles = {key: extra.get(key, key) for key, value in data.items() if value is not None}
        is_followed = (
            _UNFOLLOWED.isdisjoint(roles.values()) and [*roles.values()].count("image") == 1
        )
        is_followed &= "image" in roles and not getattr(compose, "save_applied_params", False)
        if self.chance < 1 and not is_forced:
            seed = _seed_from_torch() if seed is None else seed
            if random.Random(seed).random() >= self.chance:
                return data
        if is_compose:
            compose = self._copy_for_thread() if compose.processors or "masks" in roles else compose
            compose.preprocess(data)
        index, has_boxes = 0, "bboxes" in roles.values()
        while index < len(self.steps):
            stage = self.stage_at(index, form_of(data["image"]) if is_followed else None, has_boxes)
            if isinstance(stage, str):
                data, index = self._seeded_step(index, seed)(**data), index + 1
            else:
                drawn = _drawn(stage, data["image"], None if seed is None else seed + index)
                for key in roles.keys() & data.keys():
                    data[key] = _followed_keyword(data[key], roles[key], drawn, stage)
                index = stage.stop
            if is_compose and has_boxes:
                data = compose.check_data_post_transform(data)
        return compose.postprocess(data) if is_compose else data

    @property
    def chance(self) -> float:
        """The probability that the steps are applied at all."""
        return self.transform.p if self.is_albumentations and self.steps != [self.transform] else 1

    def _lowered(self, start: int, form: Form, has_boxes: bool) -> Stage | str:
        rules, cause = list[Rule](), "it has no steps"
        for step in self.steps[start:]:
            try:
                rule, after = _lower(step, form, has_boxes)
                # The kernel can add noise only to its final float output.
                if any(map(_has_noise, rules)) and not _only_fills(rule):
                    raise NotCompiled("it follows noise")
            except NotCompiled as error:
                cause = str(error)
                break
            rules.append(rule)
            form = after
        if not rules and self.steps:
            return cause
        root = sequence(*rules)
        return Stage(root, program_of(root), form, form.output, start + len(rules), root.is_random)

    def _image_among(self, leaves: list[Any], index: int) -> int | None:
        """Return the index of the only image, or None if a stage cannot transform every input."""
        if ".v2" not in type(step := self.steps[index]).__module__ and not hasattr(step, "rule"):
            return None
        kinds = [_tv_kind(leaf) or type(leaf).__name__ for leaf in leaves]
        images = [
            at
            for at, leaf in enumerate(leaves)
            if kinds[at] == "Image" or isinstance(leaf, Image.Image)
        ]
        # As in torchvision, the first plain tensor counts as the image if there is no other.
        images = images or [at for at, kind in enumerate(kinds) if kind == "Tensor"][:1]
        is_plain = all(
            leaf.ndim == 2 and "R" not in leaf.format.name and leaf.format.name != "XYXYXYXY"
            for leaf, kind in zip(leaves, kinds, strict=True)
            if kind == "BoundingBoxes"
        )
        is_known = is_plain and {"Video", "KeyPoints", "ndarray"}.isdisjoint(kinds)
        return images[0] if len(images) == 1 and is_known else None

    def _copy_for_thread(self) -> Any:
        """Return this thread's copy of the Compose, which seeding and box processing modify."""
        if not hasattr(self._per_thread, "transform"):
            self._per_thread.transform = copy.deepcopy(self.transform)
        return self._per_thread.transform

    def _seeded_step(self, index: int, seed: int | None) -> Any:
        step = [*_steps_of(self._copy_for_thread())][index]
        if hasattr(step, "set_random_state"):
            seed = _seed_from_torch() if seed is None else seed + index
            step.set_random_state(np.random.default_rng(seed), random.Random(seed))
        return step


def compile(transform: Any) -> CompiledTransform:
    """Compile a transform into a faster one that samples from the same distribution.

    The steps that Stoker recognises run as machine code, and any other step runs unchanged. The
    result is called like the original, can be pickled, and follows torch's seed. Print it to see
    which steps are compiled.

    Args:
        transform: A `Compose` or a single transform of torchvision (v1 or v2), timm or
            albumentations. Later changes to it have no effect on the result.

    Returns:
        A transform that works in any Dataset and with any DataLoader.

    Example:
        >>> fast = stoker.compile(Compose([RandomResizedCrop(224), RandAugment(), ToTensor()]))
        >>> dataset = ImageFolder("photos/train", fast)
    """
    if isinstance(transform, CompiledTransform):
        return transform
    if not callable(transform):
        raise UserError(
            f"stoker.compile is given a {type(transform).__name__}, which is not a transform. "
            "Wrap a list of transforms in a Compose."
        )
    # Load the kernel now, or every worker process might have to compile it for itself.
    kernel()
    return CompiledTransform(transform)


def is_library_transform(transform: object) -> bool:
    """Return True for a transform of torchvision, timm or albumentations, compiled or not."""
    homes = ("torchvision.transforms.", "timm.data.", "albumentations.")
    return isinstance(transform, CompiledTransform) or type(transform).__module__.startswith(homes)


def tell_python_steps(steps: list[str]) -> None:
    """Print the steps of a transform that are not compiled, since they limit the speed."""
    if steps:
        tell("augment", f"these steps stay in Python, and the rest is compiled: {'; '.join(steps)}")


def name_of(step: Any) -> str:
    """Return the name of a step's class, or the step's own name if it is a function."""
    return getattr(step, "__name__", type(step).__name__)


def form_of(image: Any) -> Form | None:
    """Return the format of an image, or None if the kernel cannot read the image."""
    if isinstance(image, Image.Image):
        return (
            _FORMS.get(("PIL image", {"RGB": 3, "L": 1}.get(image.mode)))
            if all(image.size)
            else None
        )
    if type(image) is np.ndarray and image.dtype == np.uint8 and image.ndim == 3 and image.size:
        return ARRAY_RGB if image.shape[2] == 3 else None
    is_tensor = type(image) is torch.Tensor or _tv_kind(image) == "Image"
    if (
        is_tensor
        and image.dtype == torch.uint8
        and image.ndim == 3
        and image.is_cpu
        and image.numel()
    ):
        return _FORMS.get(
            ("tensor" if type(image) is torch.Tensor else "tv_tensors.Image", len(image))
        )
    return None


def pixels_of(image: Any) -> np.ndarray:
    """Convert an image that the kernel can read to a contiguous HWC array, or HW for grey."""
    if isinstance(image, torch.Tensor):
        image = image.numpy().transpose(1, 2, 0)
    return np.ascontiguousarray(image)


def in_form(pixels: np.ndarray, form: Form) -> Any:
    """Convert the kernel's output to the PIL image, array or tensor that `form` describes."""
    if not form.is_float and form.channels == 1:
        pixels = np.ascontiguousarray(pixels[..., :1])
    if form.container == "PIL image":
        return Image.fromarray(pixels if form.channels == 3 else pixels[..., 0])
    if form.container == "array":
        return pixels
    tensor = torch.from_numpy(pixels if form.is_float else pixels.transpose(2, 0, 1))
    if form.container == "tensor":
        return tensor
    return tensor.as_subclass(sys.modules["torchvision.tv_tensors"].Image)


_FORMS: dict[tuple[str, int | None], Form] = {
    (container, channels): Form(container, channels)
    for container in ("PIL image", "tensor", "tv_tensors.Image")
    for channels in (1, 3)
}


def _is_albumentations(transform: Any) -> bool:
    return any(base.__module__.startswith("albumentations.") for base in type(transform).__mro__)


def _steps_of(transform: Any, is_outermost: bool = True) -> Iterator[Any]:
    """Yield the steps of a transform, and flatten nested lists that always apply."""
    module, name = type(transform).__module__, type(transform).__name__
    is_list = name == "Compose" and module.startswith("torchvision.transforms.")
    if module.startswith("albumentations.") and name in ("Compose", "Sequential"):
        is_list = is_outermost or transform.p == 1
    if isinstance(transform, CompiledTransform) and not transform.is_albumentations:
        yield from transform.steps
    elif is_list or type(transform) in (list, torch.nn.Sequential):
        for step in getattr(transform, "transforms", transform):
            yield from _steps_of(step, is_outermost=False)
    else:
        yield transform


def _lower(step: Any, form: Form, has_boxes: bool) -> tuple[Rule, Form]:
    if type(step).__module__.startswith("stoker.") and hasattr(step, "rule"):
        return step.rule(), form
    if not _is_albumentations(step):
        lowered = torchvision_rules.lower(step, form)
    else:
        lowered = albumentations_rules.lower(step, form)
        for rule in lowered.walk() if has_boxes and isinstance(lowered, Rule) else ():
            if rule.draw == Draw.HOLE or rule.fields.get("border", 0) >= Border.REFLECT:
                raise NotCompiled("it would drop or mirror boxes")
    if isinstance(lowered, Form):
        return sequence(), lowered
    is_grey = name_of(step) == "Grayscale"
    return lowered, replace(form, channels=step.num_output_channels) if is_grey else form


def _has_noise(rule: Rule) -> bool:
    """Return True if a rule may fill a box with values that uint8 cannot hold."""
    boxes = (each.fields for each in rule.walk() if each.draw == Draw.ERASE)
    return any(
        box.get("kind", Noise.NONE) or not 0 <= min(box["fill"]) <= max(box["fill"]) <= 255
        for box in boxes
    )


def _only_fills(rule: Rule) -> bool:
    return all(each.draw in (Draw.SEQUENCE, Draw.CHOICE, Draw.ERASE) for each in rule.walk())


def _seed_from_torch() -> int:
    return int(torch.randint(2**62, ()))


def _drawn(stage: Stage, image: Any, seed: int | None) -> Drawn:
    if seed is None:
        seed = _seed_from_torch() if stage.is_random else 0
    return stage.program.draw(ImagePointers.of_arrays([pixels_of(image)]), seed)


def _image_of(drawn: Drawn, stage: Stage) -> Any:
    return in_form(drawn.each(stage.output)[0], stage.gives)


def _first(leaves: list[Any]) -> Any:
    return leaves[0]


def _tv_kind(value: Any) -> str | None:
    kind = type(value)
    return kind.__name__ if kind.__module__.startswith("torchvision.tv_tensors.") else None


def _followed(leaf: Any, drawn: Drawn) -> Any:
    """Apply an image's geometric transform to a torchvision mask or boxes."""
    if (kind := _tv_kind(leaf)) not in ("Mask", "BoundingBoxes"):
        return leaf
    from torchvision import tv_tensors
    from torchvision.ops import box_convert

    size = tuple(drawn.sizes[0].tolist())
    if kind == "Mask":
        planes = leaf.numpy().reshape(-1, *leaf.shape[-2:])
        moved = np.array([*map(drawn.mask_as_library, planes)], planes.dtype)
        return tv_tensors.Mask(moved.reshape(*leaf.shape[:-2], *size))
    layout = leaf.format.name.lower()
    corners = box_convert(leaf.as_subclass(torch.Tensor).double(), layout, "xyxy").numpy()
    clipped, whole = drawn.boxes(corners, np.zeros(len(corners), int))
    boxes = box_convert(torch.from_numpy(clipped if leaf.clamping_mode else whole), "xyxy", layout)
    return tv_tensors.wrap(boxes.to(leaf.dtype), like=leaf, canvas_size=size)


def _followed_keyword(value: Any, role: str, drawn: Drawn, stage: Stage) -> Any:
    """Apply a stage to one albumentations keyword. Its boxes are fractions of the image's size."""
    if role == "image":
        return _image_of(drawn, stage)
    if role == "bboxes" and len(value):
        (height, width), moved = drawn.images.shapes[0], np.array(value, np.float32)
        clipped, whole = drawn.boxes(
            moved[:, :4] * ([width, height] * 2), np.zeros(len(moved), int)
        )
        # albumentations clips the boxes itself, and drops those of which too little is left. What
        # an earlier step has cut off must stay cut off.
        size = np.tile(drawn.sizes[0, ::-1], 2)
        is_gone = (clipped[:, 2:] <= clipped[:, :2]).any(axis=1, keepdims=True)
        moved[:, :4] = (
            np.where(~is_gone & ((clipped <= 0) | (clipped >= size)), whole, clipped) / size
        )
        return moved
    if role not in ("mask", "masks"):
        return value
    moved = (
        drawn.mask_as_library(value)
        if role == "mask"
        else np.array([*map(drawn.mask_as_library, value)])
    )
    return torch.from_numpy(moved) if stage.gives.is_tensor else moved
