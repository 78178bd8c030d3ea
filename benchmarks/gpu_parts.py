"""What `gpu.py` measures. To add a row, write a function here and name it in its `PARTS`."""

import itertools
import os
import platform
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from lightning.pytorch import Callback, Trainer
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker.core.host import usable_cores
from stoker.readers.images.cifar import generate_sample
from stoker.samples.batch import to_device
from stoker.training.datamodule import DataModule

from gpu import HERE, add_row, parser
from workloads import MEAN, STD

WORDS = [f"word{number}" for number in range(1000)]
Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]


@dataclass
class Bench:
    device: torch.device
    cifar: Path | None
    photos: Path | None
    out: Path
    scratch: Path

    @property
    def is_tiny(self) -> bool:
        return self.device.type == "cpu"

    def sized(self, full: Any, tiny: Any) -> Any:
        return tiny if self.is_tiny else full

    def report(self, what: str, result: str) -> None:
        add_row(self.out, what, result)

    def cifar_command(self, name: str) -> list[str]:
        """A new run on CIFAR-10, or else on 6,000 generated shapes."""
        root = self.cifar or self._made("shapes", self._write_shapes)
        words = [f"data.root={root}", f"trainer.accelerator={self.device.type}"]
        words += self.sized([], ["model.width=4", "loader.batch_size=16", "trainer.max_epochs=2"])
        return [*words, f"run_dir={self.scratch / 'runs' / name}"]

    def photo_folder(self) -> Path:
        return self._made("photos", self._write_photos)

    def photo_data(self) -> DataModule:
        """Random resized crop and flip, with no jitter, from a warm cache."""
        return stoker.datamodule(
            "data=image_folder",
            f"data.train={self.photo_folder()}",
            "data.val_share=0",
            "augment.color_jitter=0",
            f"data.image_size={self.sized(224, 32)}",
            f"loader.batch_size={self.sized(128, 4)}",
            "loader.drop_last=true",
            f"trainer.accelerator={self.device.type}",
        )

    def rate(self, step: Callable[[], int], warm_up: int) -> float:
        """Images a second. `warm_up` steps use up what has been prefetched."""
        for _ in range(self.sized(warm_up, 1)):
            step()
        images, started = 0, self._now()
        while not images or time.perf_counter() - started < self.sized(1.5, 0):
            images += step()
        return images / (self._now() - started)

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _made(self, name: str, write: Callable[[Path], None]) -> Path:
        """A folder that the first part to need it writes, and that later ones find."""
        if not (folder := self.scratch / name).exists():
            draft = self.scratch / f"{name}-{os.getpid()}"
            write(draft)
            draft.rename(folder)
        return folder

    def _write_shapes(self, folder: Path) -> None:
        for split, listing in generate_sample("").splits.items():
            for row in range(self.sized(len(listing.source), 60)):
                (own := folder / split / listing.labels[row]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(listing.source.pixels[row]).save(own / f"{row}.bmp")

    def _write_photos(self, folder: Path) -> None:
        """Copies of the given photos, or of generated ones: enough for 100 batches an epoch."""
        files = [path for path, _ in ImageFolder(self.photos).samples] if self.photos else []
        rng = np.random.default_rng(0)
        for number in range(0 if files else 16):
            files.append(self.scratch / f"{number}.jpg")
            blotches = Image.fromarray(rng.integers(0, 256, (75, 100, 3), np.uint8))
            blotches.resize((500, 375), Image.Resampling.BICUBIC).save(files[-1], quality=90)
        for number, path in zip(range(self.sized(12_800, 16)), itertools.cycle(files)):
            (own := folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, own / f"{number}{Path(path).suffix}")


def tests(bench: Bench) -> None:
    name = "the CPU, at tiny sizes" if bench.is_tiny else torch.cuda.get_device_name()
    software = f"{platform.system()}, Python {platform.python_version()}, torch {torch.__version__}"
    bench.report("Machine", f"{name}; {usable_cores()} cores; {software}")
    command = [sys.executable, "-m", "pytest", "-q", "tests/gpu"]
    command += bench.sized([], ["-n0", "--simulate-gpu", "-k", "test_dropin"])
    last = ""
    with subprocess.Popen(command, cwd=HERE.parent, stdout=subprocess.PIPE, text=True) as pytest:
        for last in pytest.stdout or ():
            print(last, end="", flush=True)
    bench.report("CUDA tests", last.strip())
    sys.exit(pytest.returncode)


def default(bench: Bench) -> None:
    _train(bench, "The default run", "data=cifar", "loader=windows_safe")


def held(bench: Bench) -> None:
    _train(bench, "The default run with `data.cache=device`", "data.cache=device")


def cifar94(bench: Bench) -> None:
    _train(bench, "`experiment=cifar94`", "experiment=cifar94")


def _train(bench: Bench, title: str, *overrides: str) -> None:
    result = stoker.run(*overrides, *bench.cifar_command(overrides[0].replace("=", "-")))
    speed, busy = result["speed"], result["speed"]["gpu_utilization"]
    bench.report(
        f"{title}, on {'CIFAR-10' if bench.cifar else 'generated shapes, NOT CIFAR-10'}",
        f"{result['metrics']['test_accuracy']:.1%} in {speed['total_s']:.1f} s, "
        f"{speed['training_s']:.1f} s of it in steps; {speed['samples_per_s']:,.0f} images/s; "
        f"waited {speed['wait_share']:.1%}" + ("" if busy is None else f"; GPU {busy:.0%} busy"),
    )


def text(bench: Bench) -> None:
    """Train a network of DistilBERT's size, with random weights, on generated texts."""
    rng, table = np.random.default_rng(0), bench.scratch / "texts.csv"
    lengths = rng.lognormal(3, 0.6, bench.sized(20_000, 60)).astype(int) + 1
    texts = (" ".join(rng.choice(WORDS, length)) for length in lengths)
    rows = "".join(f"{text},{'ab'[number % 2]}\n" for number, text in enumerate(texts))
    table.write_text(f"text,label\n{rows}", encoding="utf-8")
    model = f"model.name={_text_model(bench, 'distilbert')}"
    _throughput(bench, "A text classifier", "data=text", f"data.root={table}", model)


def recipes(bench: Bench) -> None:
    """Train each recipe on its generated sample, with random weights."""
    backbone = ["model.pretrained=false", *bench.sized([], ["model.name=test_resnet"])]
    backbone += bench.sized([], ["data.image_size=64", "model.width=32"])
    settings = {
        "segmentation": backbone,
        "detection": backbone,
        "contrastive": bench.sized([], ["model.width=4"]),
        "tagging": [f"model.name={_text_model(bench, 'distilbert')}"],
        "language": [f"model.name={_text_model(bench, 'gpt2')}"],
    }
    for name, overrides in settings.items():
        length = f"trainer.max_epochs={bench.sized(8, 1)}"
        _throughput(bench, f"The {name} recipe", f"experiment={name}", *overrides, length)


def _text_model(bench: Bench, kind: str) -> Path:
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokens = {token: number for number, token in enumerate(["[PAD]", "[UNK]", *WORDS])}
    inner = Tokenizer(models.WordLevel(tokens, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "model_max_length": 512}
    folder = bench.scratch / kind
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
    tiny = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, **bench.sized({"num_hidden_layers": 6}, tiny))
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def _throughput(bench: Bench, title: str, *overrides: str) -> None:
    place = [
        f"trainer.accelerator={bench.device.type}",
        f"run_dir={bench.scratch / 'runs' / title}",
    ]
    speed = stoker.run("trainer.max_epochs=1", *overrides, *place)["speed"]
    bench.report(
        title, f"{speed['samples_per_s']:,.0f} samples/s; waited {speed['wait_share']:.1%}"
    )


def resnet50(bench: Bench) -> None:
    """One training loop in mixed precision, fed in three ways that take turns."""
    torch.backends.cudnn.benchmark = True
    network = timm.create_model("resnet50", num_classes=2)
    network.to(bench.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), 0.001, momentum=0.9)

    def rate(batches: Batches, warm_up: int = 10) -> float:
        def step() -> int:
            images, labels = next(batches)
            with torch.autocast(bench.device.type, enabled=not bench.is_tiny):
                loss = torch.nn.functional.cross_entropy(network(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return len(labels)

        return bench.rate(step, warm_up)

    with closing(bench.photo_data()) as data:
        ours = _from_stoker(bench, data)
        replayed = itertools.repeat(next(ours))
        rate(replayed)  # cuDNN chooses its kernels.
        trials = {}
        for workers in sorted({max(1, usable_cores() // share) for share in (1, 2)}):
            with closing(_from_stock(bench, workers)) as stock:
                trials[workers] = rate(stock, 2 * workers + 2)
        workers = max(trials, key=trials.__getitem__)
        feeds = {
            "one replayed batch": replayed,
            f"Stoker (cached, {data.loaders.settings.num_workers} threads)": ours,
            f"a stock `DataLoader` ({workers} workers)": _from_stock(bench, workers),
        }
        rounds = [
            [rate(batches, max(10, 2 * workers + 2)) for batches in feeds.values()]
            for _ in range(3)
        ]
    rates = [statistics.median(own) for own in zip(*rounds, strict=True)]
    for name, own in zip(feeds, rates, strict=True):
        figures = f"{own:,.0f} images/s; {own / rates[0]:.2f} of the replayed batch's"
        bench.report(f"ResNet-50 at {bench.sized(224, 32)}, fed by {name}", figures)


def _from_stoker(bench: Bench, data: DataModule) -> Batches:
    while True:
        for batch in data.train_dataloader():
            batch = data.prepare_batch(to_device(batch, bench.device), train=True)
            yield batch["image"], batch["label"]


def _from_stock(bench: Bench, workers: int) -> Any:
    """As a careful user would set it up: pinned bytes, which are normalised on the GPU."""
    crop = [v2.RandomResizedCrop(bench.sized(224, 32)), v2.RandomHorizontalFlip(), v2.PILToTensor()]
    dataset = ImageFolder(bench.photo_folder(), v2.Compose(crop))
    endless = torch.utils.data.RandomSampler(dataset, num_samples=10**9)  # No pause at an epoch.
    settings = {"num_workers": workers, "pin_memory": not bench.is_tiny}
    mean, std = 255 * torch.tensor([MEAN, STD], device=bench.device).view(2, 3, 1, 1)
    for images, labels in DataLoader(dataset, bench.sized(128, 4), sampler=endless, **settings):
        images = images.to(bench.device, non_blocking=True)
        images = ((images - mean) / std).contiguous(memory_format=torch.channels_last)
        yield images, labels.to(bench.device, non_blocking=True)


def threads(bench: Bench) -> None:
    """The cached loader alone, up to normalised floats on the device."""
    with closing(bench.photo_data()) as data:
        rates = {}
        for count in (1, 2, 4, 8, 16):
            data.use(replace(data.loaders.request, engine="threads", num_workers=count))
            with closing(_from_stoker(bench, data)) as batches:
                rates[count] = bench.rate(lambda: len(next(batches)[1]), 2 * count + 2)
            figures = f"{rates[count]:,.0f} images/s; {rates[count] / rates[1]:.1f} times one's"
            bench.report(f"The loader alone, threads: {count}", figures)


class StopInSecondEpoch(Callback):
    def on_before_backward(self, trainer: Trainer, *others: Any) -> None:
        if trainer.fit_loop.total_batch_idx == trainer.num_training_batches + 1:
            signal.raise_signal(signal.SIGINT)


def resume(bench: Bench) -> None:
    """A GPU's kernels differ from run to run unless they are asked not to, so both are shown."""
    short = ["trainer.max_epochs=2", "trainer.limit_train_batches=20", "model.dropout=0.2"]
    short += ["trainer.limit_val_batches=2", "trainer.limit_test_batches=2"]
    kinds = {
        "the usual kernels": [],
        "`+trainer.deterministic=warn`": ["+trainer.deterministic=warn"],
    }
    for number, (title, more) in enumerate(kinds.items()):
        whole, twin, cut = (bench.cifar_command(f"{name}{number}") for name in "abc")
        runs = [stoker.run(*command, *short, *more) for command in (whole, twin)]
        with suppress(KeyboardInterrupt):
            stoker.run(*cut, *short, *more, "+callbacks.stop._target_=__main__.StopInSecondEpoch")
            sys.exit("The run that was to be stopped finished.")
        runs.append(stoker.run(cut[-1].replace("run_dir", "resume", 1)))
        first, *others = (_weights(run) for run in runs)
        again, resumed = (float((first - other).abs().max()) for other in others)
        bench.report(
            f"Resuming in mid-epoch, with {title}",
            f"weights differ by up to {resumed:.2g}; those of two unbroken runs by {again:.2g}",
        )


def _weights(result: dict[str, Any]) -> torch.Tensor:
    stored = torch.load(Path(result["run_dir"], "checkpoints/last.ckpt"), "cpu", weights_only=True)
    return torch.cat([value.double().flatten() for value in stored["state_dict"].values()])


if __name__ == "__main__":
    given = parser().parse_args(sys.argv[2:])
    if given.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU. To check this script without one, pass --device cpu.")
    scratch = Path(os.environ["STOKER_CACHE"])
    part = globals()[sys.argv[1]]
    part(Bench(torch.device(given.device), given.cifar, given.photos, given.out, scratch))
