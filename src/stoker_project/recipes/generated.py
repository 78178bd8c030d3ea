"""Small generated datasets, which a recipe uses if `data.root` is not set."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw

COUNTS = {"train": 48, "val": 8, "test": 8}
SHAPES = ("disc", "square", "triangle")
# An index into SHAPES, and the shape's box as x1, y1, x2, y2.
Shape = tuple[int, list[int]]

WORDS = {
    "person": ["the baker", "a doctor", "the old sailor", "my teacher", "a young painter"],
    "place": ["Lisbon", "New York", "Nairobi", "Hong Kong", "Lima", "Cape Town", "Oslo"],
    "day": ["Monday", "Friday", "Sunday morning", "New Year", "Tuesday night"],
}
SENTENCES = [
    "On day we heard that person had moved to place .",
    "It seems that person left place before day .",
    "Nobody in place has seen person since day .",
    "The road from place to place is closed until day .",
    "We waited all week , and nothing happened .",
]


def shapes(folder: Path) -> None:
    for path, image, _ in _pictures(folder, "{split}", scale=8):
        image.save(path)


def shapes_with_masks(folder: Path) -> None:
    for path, image, drawn in _pictures(folder, "{split}/images"):
        image.save(path)
        mask = Image.new("L", image.size)
        for kind, box in drawn:
            _draw(mask, kind, box, kind + 1)
        (path.parents[1] / "masks").mkdir(exist_ok=True)
        mask.save(path.parents[1] / "masks" / path.name)


def shapes_with_boxes(folder: Path) -> None:
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES)]
    files = {s: {"categories": categories, "images": [], "annotations": []} for s in COUNTS}
    for number, (path, image, drawn) in enumerate(_pictures(folder, "{split}")):
        image.save(path)
        coco = files[path.parent.name]
        coco["images"].append({"id": number, "file_name": path.name})
        for kind, (x1, y1, x2, y2) in drawn:
            box = [x1, y1, x2 - x1, y2 - y1]
            coco["annotations"].append({"image_id": number, "category_id": kind, "bbox": box})
    for split, coco in files.items():
        (folder / f"{split}.json").write_text(json.dumps(coco), encoding="utf-8")


def tagged_sentences(folder: Path) -> None:
    sentences = _sentences()
    for split, count in COUNTS.items():
        blocks = ("".join(f"{w}\t{tag}\n" for w, tag in sentences.pop()) for _ in range(4 * count))
        (folder / f"{split}.conll").write_text("\n".join(blocks), encoding="utf-8")


def plain_text(folder: Path) -> None:
    lines = (" ".join(word for word, _ in sentence) for sentence in _sentences())
    (folder / "text.txt").write_text("\n".join(lines), encoding="utf-8")


def _pictures(
    folder: Path, inner: str, scale: int = 1
) -> Iterator[tuple[Path, Image.Image, list[Shape]]]:
    """Yield images of up to three light shapes on a dark ground, each in a separate quarter."""
    rng = random.Random(0)
    for split, count in COUNTS.items():
        (place := folder / inner.format(split=split)).mkdir(parents=True)
        for number in range(count * scale):
            image, drawn = Image.new("RGB", (160, 120), tuple(rng.choices(range(90), k=3))), []
            for left, top in rng.sample([(0, 0), (80, 0), (0, 60), (80, 60)], rng.randint(1, 3)):
                side, kind = rng.randint(28, 56), rng.randrange(len(SHAPES))
                x, y = left + rng.randint(0, 79 - side), top + rng.randint(0, 59 - side)
                drawn.append((kind, [x, y, x + side, y + side]))
                _draw(image, *drawn[-1], tuple(rng.choices(range(130, 256), k=3)))
            yield place / f"{split}{number}.png", image, drawn


def _draw(image: Image.Image, kind: int, box: list[int], ink: int | tuple[int, ...]) -> None:
    pen, (x1, y1, x2, y2) = ImageDraw.Draw(image), box
    if SHAPES[kind] == "triangle":
        pen.polygon([(x1, y2), (x2, y2), ((x1 + x2) // 2, y1)], ink)
    else:
        (pen.ellipse if SHAPES[kind] == "disc" else pen.rectangle)(box, ink)


def _sentences() -> list[list[tuple[str, str]]]:
    """Return distinct sentences, each as a list of words with their BIO tags."""
    rng, sentences = random.Random(0), dict[tuple[tuple[str, str], ...], None]()
    while len(sentences) < 4 * sum(COUNTS.values()):
        sentence = []
        for slot in rng.choice(SENTENCES).split():
            first, *rest = rng.choice(WORDS.get(slot, [slot])).split()
            sentence += [(first, f"B-{slot}" if slot in WORDS else "O")]
            sentence += [(word, f"I-{slot}") for word in rest]
        sentences[tuple(sentence)] = None
    return [*map(list, sentences)]
