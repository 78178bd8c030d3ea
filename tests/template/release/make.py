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


def train_py(command, status=0):
    ran = subprocess.run([sys.executable, "train.py", *command.split()])
    assert ran.returncode == status, command


def make_runs():
    import stoker

    from fixtures import predict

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
            rows = [{**row, "input": Path(row["input"]).name} for row in predict(run, source)]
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

    shown = "conf/**/*.yaml docs/*.md README.md notebooks/* src/stoker/examples/*.py train.py"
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
    os.environ["STOKER_CACHE"] = str(folder / "cache")
    sys.path[:0] = [str(folder / part) for part in ("src", "tests", "tests/images", "tests/text")]
    sys.path.append(str(folder))
    record = names()
    shutil.copytree(HERE / "own", folder, dirs_exist_ok=True)
    write_data()
    if commit != "1b46b99":
        write_later_data()
        RUNS.update(LATER_RUNS)
    record |= {"runs": make_runs(), "sweep": SWEEP.split()}

    for path in Path("runs").rglob("provenance.json"):
        provenance = json.loads(path.read_bytes())
        for start in provenance["starts"]:
            start["host"]["name"] = "host"
        path.write_text(json.dumps(provenance, indent=2), encoding="utf-8")
    kept = ["data", "vit", "runs/sweep", *(f"runs/{name}" for name in RUNS)]
    files = [path for name in kept for path in Path(name).rglob("[!.]*") if path.is_file()]
    with zipfile.ZipFile(HERE / f"{commit}.zip", "x", zipfile.ZIP_LZMA) as stored:
        stored.writestr("record.json", json.dumps(record, indent=1))
        for path in sorted([*files, Path("conf/loader/tuned.yaml")]):
            # Nothing reads the plots, and a log's tracebacks name the machine's own folders.
            if path.parts[0] == "data" or path.suffix not in (".png", ".log"):
                stored.write(path)


if __name__ == "__main__":
    make(sys.argv[1], Path(sys.argv[2]).resolve())
