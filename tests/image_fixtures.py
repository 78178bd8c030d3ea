"""Images that tests generate, and ways to look at what was loaded from them."""

import ctypes
import mmap
import os
from zlib import crc32

import numpy as np
import pytest
from PIL import Image

from fixtures import noise, same_batches, slow

COLOURS = {"bird": (200, 40, 40), "cat": (40, 200, 40), "dog": (40, 40, 200)}


TINY_RUN = ("data.image_size=16", "model=cifar_resnet", "model.width=4", "loader.batch_size=8")


def smooth(height, width, seed=0):
    """Like a photo, in that neighbouring pixels are alike."""
    return np.array(Image.fromarray(noise(6, 6, seed)).resize((width, height), Image.BICUBIC))


def write_image(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(smooth(20, 24) if pixels is None else pixels).save(path, **options)
    return path


def write_tree(root, *paths):
    for path in paths:
        write_image(root / path, smooth(20, 24, seed=crc32(f"{root.name}/{path}".encode())))
    return root


def write_dataset(root, counts=(("train", 12), ("test", 3)), seed=0):
    rng = np.random.default_rng(seed)
    for split, count in counts:
        for name, colour in COLOURS.items():
            for number in range(count):
                shape = (*rng.integers(16, 48, 2), 3)
                pixels = (rng.normal(colour, 30, shape)).clip(0, 255).astype(np.uint8)
                write_image(root / split / name / f"{number}.{('jpg', 'png')[number % 2]}", pixels)
    return root


def labels_by_file(datamodule, split="train"):
    """{file name: class name}, taken from the batches themselves."""
    found = {}
    for batch in datamodule.dataloader(split):
        for index, label in zip(batch["index"].tolist(), batch["label"].tolist(), strict=True):
            name = os.path.basename(datamodule.splits[split].name(index))
            assert name not in found
            found[name] = datamodule.classes[label] if label >= 0 else None
    return found


def samples_in(root, split):
    """(file, class name), in the order in which an image folder lists them."""
    return [(path, path.parent.name) for path in sorted((root / split).glob("*/*"))]


def assert_loads_like(store, folder):
    assert store.classes == folder.classes
    assert all(
        same_batches(list(store.dataloader(s)), list(folder.dataloader(s))) for s in folder.splits
    )


every_way = pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["data.cache=none", "loader.engine=threads"],
        ["data.cache=none", "loader.engine=processes"],
        slow(["data.cache=none", "loader.start_method=spawn", "loader.num_workers=1"]),
    ],
    ids=str,
)


def tiny_vit(folder):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, **sizes)
    ViTForImageClassification(config).save_pretrained(folder)
    ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def beside_a_closed_page(image, at_end):
    """A copy that is the last, or the first, of what can be read, as in a mapped file."""
    if os.name == "nt":
        return image
    page, length = mmap.PAGESIZE, -(-image.size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    for start in (0, page + length):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    copy = memory[page + (length - image.size) * at_end :][: image.size].reshape(image.shape)
    copy[:] = image
    return copy
