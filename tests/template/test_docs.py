"""The manual stays true: its commands run, shortened, and its keys and links exist."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

import stoker
from stoker.images import albumentations_rules, torchvision_rules
from stoker.runs.config.compose import compose
from stoker_project.recipes import generated

from fixtures import CHOICES, OPTION_FILES, PROJECT, TRAIN_PY, config_of, write
from image_fixtures import tiny_vit, write_dataset
from text_fixtures import as_csv, reviews, tiny_bert, tiny_chat, tiny_gpt

PAGES = [*sorted(PROJECT.glob("[CR]*.md")), *sorted(PROJECT.glob("docs/**/*.md"))]
TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}
EVERYTHING = "\n".join(TEXTS.values())
# test_guides.py follows these pages from top to bottom, and checks their results.
FOLLOWED = [PROJECT / f"docs/guides/{name}.md" for name in ("images", "predict", "custom")]


def commands_in(text):
    lines = re.findall(r"^(?:.*&& )?python train\.py\b([^#\n]*)", text, re.MULTILINE)
    return [line.strip() for line in lines]


OTHER_PAGES = [page for page in PAGES if page not in FOLLOWED]
PAGE_OF_COMMAND = {command: page for page in OTHER_PAGES for command in commands_in(TEXTS[page])}
PAGES_WITH_CODE = [page for page in OTHER_PAGES if "\nimport stoker\n" in TEXTS[page]]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """The files and runs that the manual's commands name."""
    folder = tmp_path_factory.mktemp("examples")
    photos = write_dataset(folder / "photos", [("train", 4), ("test", 1)])
    for name in ("cifar10", "new_photos"):
        shutil.copytree(photos, folder / name)
    listed = [(path.relative_to(folder), path.parent.name) for path in photos.glob("train/*/*")]
    write(folder / "labels.csv", as_csv(listed, ("path", "label")))
    visits = [(*row, at % 5, 20 + at, "fm"[at % 2]) for at, row in enumerate(listed)]
    write(folder / "visits.csv", as_csv(visits, ("path", "label", "patient_id", "age", "sex")))
    plants = [(path, at, at % 7) for at, (path, _) in enumerate(listed)]
    write(folder / "plants.csv", as_csv(plants, ("path", "height", "mass")))
    write(folder / "comments.csv", as_csv([(text, f"{label};film") for text, label in reviews(40)]))
    for name in ("reviews", "new_comments", "tickets/train", "banking77/train"):
        write(folder / f"{name}.csv", as_csv(reviews(40, longest=90)))
    lines = (f'{{"text": "{text}", "label": "{label}"}}\n' for text, label in reviews(40))
    write(folder / "logs/1.jsonl", "".join(lines))
    for name in ("a.jpg", "b.jpg"):
        shutil.copy(photos / "train/cat/0.jpg", folder / name)
    np.savez(folder / "spectra.npz", x=np.arange(40.0)[:, None], y=np.arange(40) % 2)
    write(folder / "conf/loader/tuned.yaml", "# Written by task=tune\ndefaults: [auto]")
    tiny_bert(folder / "bert")
    tiny_gpt(folder / "gpt")
    tiny_chat(folder / "chat")
    exchanges = ({"prompt": text, "response": label} for text, label in reviews(20))
    write(folder / "support.jsonl", "\n".join(map(json.dumps, exchanges)))
    for name in ("questions", "prompts", "new"):
        write(folder / f"{name}.txt", "the film was good\n")
    tiny_vit(folder / "vit")
    for name, generate in {
        "camvid": generated.shapes_with_masks,
        "bccd": generated.shapes_with_boxes,
        "wnut17": generated.tagged_sentences,
        "shakespeare": generated.plain_text,
    }.items():
        (folder / name).mkdir()
        generate(folder / name)
    places = (f"run_dir={folder / 'runs/mine'}", f"data.cache_dir={folder / 'cache'}")
    stoker.run(f"data.root={photos}", "model.width=4", "experiment=smoke", *places)
    return folder


@pytest.fixture
def among_examples(examples, monkeypatch):
    shutil.copytree(examples, Path.cwd(), dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("STOKER_COMMAND", "python train.py")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def shortened(words):
    """One job of a sweep, two batches, small images and networks, and nothing to download."""
    words = [word if re.search(r"[\[(]", word) else word.partition(",")[0] for word in words]
    words = [re.sub("n_trials=.*", "n_trials=1", word) for word in words]
    words = [word.replace("facebook/dinov2-small", "vit") for word in words]
    settings = [word for word in words if "=" in word and "(" not in word]
    if not settings or any(word.startswith("resume=") and "auto" not in word for word in words):
        return words
    short = ["trainer.max_epochs=1", "trainer.limit_train_batches=2", "trainer.accelerator=cpu"]
    if any(word.startswith("checkpoint=") for word in words):
        return [*words, *short]
    cfg = compose(settings)
    swept = HydraConfig.get().sweeper.params or {}
    short += [f"{key}={values.partition(',')[0]}" for key, values in swept.items()]
    short += ["task.seconds=0.3"] * ("seconds" in cfg.task)
    short += ["task.steps=20"] * ("steps" in cfg.task)
    short += ["data.image_size=16"] * (cfg.model.get("name") == "vit")
    short += ["data.root=photos"] * ("url" in cfg.data and not cfg.data.root)
    if "pretrained" in cfg.model:
        short += ["model.pretrained=false"]
        short += ["data.image_size=32"] * isinstance(cfg.data.image_size, int)
    if cfg.model.get("name") == "resnet18.a1_in1k" and "model.name" not in "".join(words):
        short += ["model.name=test_resnet"]
    short += ["model.name=bert", "optim.lr=0.01"] * ("train_embeddings" in cfg.model)
    short += ["model.name=chat"] * ("experiment=chat" in words)
    short += ["model.name=bert"] * ("experiment=tagging" in words)
    short += ["model.name=gpt", "data.max_length=32"] * ("experiment=language" in words)
    short += ["trainer.devices=1"]  # Many devices have tests of their own.
    return [*words, *short]


def run_command(command, monkeypatch):
    """Run a shortened command, and return its exit status."""
    words = shlex.split(command)
    if "run_dir=runs/mine" in words:
        shutil.rmtree("runs/mine")
    monkeypatch.setattr(sys, "argv", [str(TRAIN_PY), *shortened(words)])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(TRAIN_PY), run_name="__main__")
    return ended.value.code


def make_runs_for(example, page, monkeypatch):
    """Run the commands of a page that make the runs which a command or some code reads."""
    for folder in set(re.findall(r'(?:checkpoint=|load\(")(runs/[\w-]+)', example)):
        for command in commands_in(TEXTS[page]):
            if f"run_dir={folder}" in command.split():
                make_runs_for(command, page, monkeypatch)
                assert run_command(command, monkeypatch) == 0


@pytest.mark.parametrize("command", sorted(PAGE_OF_COMMAND))
@pytest.mark.slow
def test_a_command_runs(among_examples, monkeypatch, capsys, request, command):
    make_runs_for(command, PAGE_OF_COMMAND[command], monkeypatch)
    if "s3://bucket/photos" in command:
        url = request.getfixturevalue("s3").upload(Path("photos").resolve())
        command = command.replace("s3://bucket/photos", url)
    if "data.root=packed" in command:
        [packing] = re.findall(r"^python scripts/(pack\.py[^#\n]*)", EVERYTHING, re.MULTILINE)
        monkeypatch.setattr(sys, "argv", packing.split())
        runpy.run_path(str(PROJECT / "scripts/pack.py"), run_name="__main__")
    assert run_command(command, monkeypatch) == 0, capsys.readouterr()


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.stem)
@pytest.mark.slow
def test_the_python_examples_run(among_examples, monkeypatch, page):
    run = stoker.run
    monkeypatch.setattr(stoker, "run", lambda *overrides: run(*shortened(overrides)))
    code = "\n".join(re.findall(r"```python\n(.*?)```", TEXTS[page], re.DOTALL))
    make_runs_for(code, page, monkeypatch)
    exec(code, {"__name__": "example"})


def test_the_table_of_compiled_transforms_is_complete():
    text = TEXTS[PROJECT / "docs/reference/transforms.md"]
    listed = re.findall(r"\| ([A-Z]\w*(?:, [A-Z]\w*)+) \|$", text, re.MULTILINE)
    tables = torchvision_rules.TORCHVISION, torchvision_rules.TIMM, albumentations_rules._TABLE
    assert sorted(", ".join(listed).split(", ")) == sorted(name for t in tables for name in t)


@pytest.mark.slow
def test_every_key_and_option_exists():
    groups = sorted({path.parent.name for path in OPTION_FILES})
    configs = [config_of(choice) for choice in CHOICES]
    parents = "|".join({*groups, "monitor", "inputs"} - {"sweep"})
    keys = set(re.findall(rf"[` ]((?:{parents})(?:\.[a-z_]+)+)[`=]", EVERYTHING))
    suffixes = ".py", ".csv", ".json", ".onnx", ".safetensors", ".yaml"
    keys = {key for key in keys if not key.endswith(suffixes)}
    # These are attributes in Python.
    keys -= {"loader.settings", "loader.data.tokenizer", "data.settings", "data.loaders.settings"}
    keys -= {"trainer.fit"}
    # One key is from an example's own config, and the other is from lightning-hydra-template.
    keys -= {"model.hidden", "callbacks.model_checkpoint.monitor"}
    assert len(keys) > 40
    assert not [
        key for key in keys if all(OmegaConf.select(c, key, default=...) is ... for c in configs)
    ]
    named = set(re.findall(rf"[` \"]({'|'.join(groups)})=(\w+)", EVERYTHING))
    existing = {(path.parent.name, path.stem) for path in OPTION_FILES}
    written = set(re.findall(r"conf/(\w+)/(\w+)\.yaml", EVERYTHING))
    assert not named - existing - written


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(PROJECT).as_posix())
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", TEXTS[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", TEXTS.get(target, ""), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
        ]


def test_the_translation_has_the_same_commands_and_figures():
    english, chinese = (TEXTS[PROJECT / name] for name in ("README.md", "README.zh-CN.md"))
    for pattern in (r"^python [^#\n]*[^#\s]", r"\d+(?:\.\d+)?", r"\]\(docs/.*?\)"):
        assert {*re.findall(pattern, english, re.MULTILINE)} == {
            *re.findall(pattern, chinese, re.MULTILINE)
        }
