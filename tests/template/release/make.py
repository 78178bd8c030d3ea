"""Use a release as its users would, and keep what it stored as `<commit>.zip`.

    python tests/template/release/make.py 1b46b99 /tmp/project

The release is unpacked into the new folder, beside the user's files in `own`. Never make an
archive again to mend a test: it stands for what users already have.
"""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
IMAGES = "data=image_folder data.root=data/pets data.image_size=16"
SMALL = f"{IMAGES} model=cifar_resnet model.width=2"
# Each run's command, and what it is then asked to score and to predict.
RUNS = {
    "images": (f"{SMALL} model.dropout=0.2", "data/pets/test"),
    "pretrained": (f"{IMAGES} model=huggingface model.name=vit", "data/pets/test"),
    "text": ("data=text data.root=data/texts model=text_scratch model.width=4", "data/texts"),
    "arrays": ("data=arrays data.root=data/classes.npz model.width=4", "data/classes.npz"),
    "regression": (
        "data=arrays data.root=data/values.npz module=regressor model.width=4",
        "data/values.npz",
    ),
    "own_model": ("data=spectra data.root=data model=mine module=mine", "data/classes.npz"),
    "own_crop": (f"{SMALL} augment=corner sampler=backwards", "data/pets/test"),
}
TINY_TEXT = "data=text model=text_scratch model.width=4"
# What the first release could not do, and data that later releases split or decode otherwise.
LATER_RUNS = {
    "visits": (
        "data=image_list data.root=data/visits.csv data.image_size=16 model=cifar_resnet "
        "model.width=2 data.val_share=0.3",
        "data/visits.csv",
    ),
    "deep": (SMALL.replace("data/pets", "data/scans"), "data/scans"),
    "deep_arrays": ("data=arrays data.root=data/scans.npz model.width=4", "data/scans.npz"),
    "spaced_tags": (f"{TINY_TEXT} data.root=data/tagged.csv data.targets=tags", "data/tagged.csv"),
}
BACKBONE = "model.name=thin_resnet model.pretrained=false data.image_size=32"
# The task recipes, and the TIFF files, masks and boxes that later releases read differently.
RECIPE_RUNS = {
    "bands": (SMALL.replace("data/pets", "data/bands"), "data/bands"),
    "signed": (SMALL.replace("data/pets", "data/signed"), "data/signed"),
    "segmentation": (
        f"data=recipe_segmentation data.root=data/scenes {BACKBONE} model.width=4",
        "data/scenes/test",
    ),
    "detection": (
        f"data=recipe_detection data.root=data/spots {BACKBONE} model.width=32",
        "data/spots/test",
    ),
    "tagging": ("data=recipe_tagging data.root=data/words model.name=bert", "data/words/test.txt"),
    "language": (
        "data=recipe_language data.root=data/prose model.name=gpt data.max_length=16",
        "data/prose/test.txt",
    ),
    "contrastive": (
        "data=recipe_contrastive data.root=data/pets data.image_size=16 model.width=2",
        "data/pets/test",
    ),
}
SWEEP = f"-m {SMALL} experiment=tiny optim.lr=0.1,0.2 run_dir=runs/sweep"


def write_data():
    import numpy as np
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    from fixtures import write
    from image_fixtures import write_dataset
    from text_fixtures import as_csv, reviews

    write_dataset(Path("data/pets"), [("train", 7), ("test", 2)])
    write(Path("data/texts/train.csv"), as_csv(reviews(30, longest=5)))
    write(Path("data/texts/test.csv"), as_csv(reviews(6, seed=1, longest=5)))
    x = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
    np.savez("data/classes.npz", x=x, y=(x[:, 0] > 0).astype(np.int64))
    np.savez("data/values.npz", x=x, y=x.sum(axis=1))
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4}
    config = ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, **sizes)
    ViTForImageClassification(config).save_pretrained("vit")
    ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("vit")


def write_later_data():
    import numpy as np

    from fixtures import write
    from image_fixtures import write_image
    from text_fixtures import as_csv, reviews

    photos = sorted(Path("data/pets/train").glob("*/*"))
    visits = [(p.relative_to("data"), p.parent.name, n % 5, n % 3) for n, p in enumerate(photos)]
    write(Path("data/visits.csv"), as_csv(visits, ("path", "label", "patient_id", "fold")))
    scans = np.random.default_rng(0).integers(0, 9000, (10, 16, 16), np.uint16).repeat(2, axis=0)
    labels = np.arange(20) // 10
    for number, (scan, label) in enumerate(zip(scans, labels, strict=True)):
        write_image(Path(f"data/scans/{label}/{number}.png"), scan)
    np.savez("data/scans.npz", x=scans[:, :4, :4], y=labels)
    tags = ["red", "blue", "red blue"]
    rows = [(text, tags[n % 3]) for n, (text, _) in enumerate(reviews(30, longest=5))]
    write(Path("data/tagged.csv"), as_csv(rows))


def write_recipe_images():
    import numpy as np
    import tifffile
    from PIL import Image

    from fixtures import noise, write

    rng = np.random.default_rng(0)
    for number in range(20):
        tiles = {
            "bands": (rng.random((16, 16, 5)) * [900, 900, 900, 900, 1]).astype("f4"),
            "signed": rng.integers(-100, 100, (16, 16), np.int8),
        }
        for name, tile in tiles.items():
            (folder := Path("data", name, "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
            layout = {"planarconfig": "contig"} if tile.ndim == 3 else {}
            tifffile.imwrite(folder / f"{number}.tif", tile, photometric="minisblack", **layout)

    turned = Image.Exif()
    turned[0x0112] = 6
    for split, count in (("train", 18), ("test", 3)):
        for inner in ("scenes/{}/images", "scenes/{}/masks", "spots/{}"):
            Path("data", inner.format(split)).mkdir(parents=True)
        for number in range(count):
            image = Image.fromarray(noise(24, 32, seed=count + number) // 4)
            mask, box = Image.new("L", image.size), (2 + number % 5, 3, 18, 20)
            image.paste("white", box)
            mask.paste(40, box)
            mask.paste(255, (24, 0, 32, 8))
            image.save(f"data/scenes/{split}/images/{number}.png")
            mask.save(f"data/scenes/{split}/masks/{number}.png")
            image.save(f"data/spots/{split}/{split}{number}.jpg", exif=turned)
            sides = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
            corners = "".join(f"<{side}>{value}</{side}>" for side, value in sides)
            spot = f"<object><name>spot</name><bndbox>{corners}</bndbox></object>"
            xml = Path(f"data/spots/{split}/{split}{number}.xml")
            write(xml, f"<annotation>{spot}</annotation>")


def write_recipe_texts():
    import random

    from fixtures import write

    rng, words = random.Random(0), ["red", "green", "river", "stone", "lamp", "quiet"]
    for split, count in (("train", 20), ("test", 4)):
        sentences = [rng.choices(words, k=rng.randint(4, 9)) for _ in range(count)]
        blocks = (
            "".join(
                f"{place} {word} {'B-PLACE' if word == 'river' else 'O'}\n"
                for place, word in enumerate(sentence, 1)
            )
            for sentence in sentences
        )
        write(Path(f"data/words/{split}.txt"), "\n".join(blocks))
        write(Path(f"data/prose/{split}.txt"), "\n".join(map(" ".join, sentences * 2)))
    return words


def write_recipe_models(words):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokens = ["[PAD]", "[UNK]", "[END]", *words, *"123456789"]
    inner = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[END]"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_max_length=32, **special
    )
    sizes = {"vocab_size": len(tokens), "hidden_size": 4, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "max_position_embeddings": 32}
    sizes |= {"bos_token_id": 2, "eos_token_id": 2}
    networks = {
        "bert": transformers.BertModel(transformers.BertConfig(intermediate_size=4, **sizes)),
        "gpt": transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)),
    }
    for name, network in networks.items():
        tokenizer.save_pretrained(name)
        network.save_pretrained(name)


def stored_loaders():
    """Return a loader of each kind whose state a user may have stored."""
    import stoker

    return {
        "unseeded": stoker.DataLoader(range(30), 4, shuffle=True),
        "seeded": stoker.DataLoader(range(30), 4, shuffle=True, seed=3),
        "loader": stoker.loader(range(30), 4, shuffle=True, seed=3, num_workers=0),
        "images": stoker.image_loader("data/pets", image_size=16, batch_size=4),
        "texts": stoker.text_loader("data/texts", tokenizer="text_scratch", batch_size=4),
    }


def rows_in(batch):
    return (batch["index"] if isinstance(batch, dict) else batch).tolist()


def make_loader_states():
    """Save each loader's state in its second epoch, and return the rows that it had left."""
    import torch

    Path("states").mkdir()
    left = {}
    for name, loader in stored_loaders().items():
        list(loader)
        batches = iter(loader)
        next(batches), next(batches)
        torch.save(loader.state_dict(), f"states/{name}.pt")
        left[name] = [rows_in(batch) for batch in batches]
    return left


def read_predictions(run, source):
    """Return the rows of `predictions.csv`, or the contents of a recipe's own files."""
    import numpy as np
    from PIL import Image

    import stoker

    from fixtures import table

    path = Path(stoker.run("task=predict", f"checkpoint={run}", f"input={source}")["predictions"])
    if path.is_dir():
        return [np.asarray(Image.open(mask)).tolist() for mask in sorted(path.rglob("*.png"))]
    if path.suffix == ".json":
        return [[*box["bbox"], box["score"]] for box in json.loads(path.read_bytes())]
    if path.suffix == ".conll":
        return path.read_text("utf-8").splitlines()
    return [{**row, "input": Path(row["input"]).name} for row in table(path)]


def train_py(command, status=0):
    ran = subprocess.run([sys.executable, "train.py", *command.split()])
    assert ran.returncode == status, command


def make_runs():
    import my_models  # noqa: F401

    import stoker

    runs = {}
    for name, (command, source) in RUNS.items():
        command += " experiment=tiny"
        train_py(f"{command} run_dir=runs/{name}/finished")
        Path("stop").touch()
        train_py(f"{command} run_dir=runs/{name}/stopped", status=130)
        runs[name] = {"command": command.split(), "input": source}
        for state in ("finished", "stopped"):
            run = f"runs/{name}/{state}"
            scored = stoker.run("task=eval", f"checkpoint={run}", f"input={source}")
            rows = read_predictions(run, source)
            runs[name][state] = {"metrics": scored["metrics"], "predictions": rows}
    Path("stop").touch()
    train_py(SWEEP, status=1)  # One job is stopped, and the other finishes.
    train_py(f"task=tune task.seconds=2 {SMALL}")
    return runs


def names():
    """Each import path that users were shown, with its parameters, and each option's keys."""
    import inspect
    import pkgutil

    from omegaconf import OmegaConf
    from stoker.config.compose import CONF, compose, options
    from stoker.config.plain import leaves

    shown = "conf/**/*.yaml docs/**/*.md README.md notebooks/* src/stoker/examples/*.py train.py"
    files = [path for pattern in shown.split() for path in Path().glob(pattern)]
    text = "\n".join(path.read_text(encoding="utf-8") for path in files)
    paths = set(re.findall(r"\bstoker(?:\.\w+)+", text))
    for module, listed in re.findall(r"from (stoker[\w.]*) import ([\w, ]+)", text):
        paths |= {f"{module}.{name.strip()}" for name in listed.split(",")}
    found = {path: pkgutil.resolve_name(path) for path in sorted(paths)}
    choices = [f"{group}={path.stem}" for group, files in options(CONF).items() for path in files]
    return {
        "paths": {
            path: list(inspect.signature(value).parameters) if has_parameters(value) else []
            for path, value in found.items()
        },
        "keys": {
            choice: sorted(map(".".join, leaves(OmegaConf.to_container(compose([choice])))))
            for choice in choices
        },
    }


def has_parameters(value):
    return callable(value) and not (isinstance(value, type) and issubclass(value, Exception))


def make(commit, folder):
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[2])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    os.chdir(folder)
    os.environ |= {"STOKER_CACHE": str(folder / "cache"), "PYTHONPATH": str(folder / "src")}
    sys.path[:0] = [str(folder / part) for part in ("src", "tests", "tests/images", "tests/text")]
    sys.path.append(str(folder))
    record = names()
    shutil.copytree(HERE / "own", folder, dirs_exist_ok=True)
    write_data()
    if commit != "1b46b99":
        write_later_data()
        RUNS.update(LATER_RUNS)
    if commit not in ("1b46b99", "2275635"):
        write_recipe_images()
        write_recipe_models(write_recipe_texts())
        RUNS.update(RECIPE_RUNS)
        record["loaders"] = make_loader_states()
    record |= {"runs": make_runs(), "sweep": SWEEP.split()}

    for path in Path("runs").rglob("provenance.json"):
        provenance = json.loads(path.read_bytes())
        for start in provenance["starts"]:
            start["host"]["name"] = "host"
        path.write_text(json.dumps(provenance, indent=2), encoding="utf-8")
    kept = ["data", "vit", "bert", "gpt", "states", "runs/sweep"]
    kept += [f"runs/{name}" for name in RUNS]
    files = [path for name in kept for path in Path(name).rglob("[!.]*") if path.is_file()]
    with zipfile.ZipFile(HERE / f"{commit}.zip", "x", zipfile.ZIP_LZMA) as stored:
        stored.writestr("record.json", json.dumps(record, indent=1))
        for path in sorted([*files, Path("conf/loader/tuned.yaml")]):
            # Nothing reads the plots, and a log's tracebacks name the machine's own folders.
            if path.parts[0] == "data" or path.suffix not in (".png", ".log"):
                stored.write(path)


if __name__ == "__main__":
    make(sys.argv[1], Path(sys.argv[2]).resolve())
