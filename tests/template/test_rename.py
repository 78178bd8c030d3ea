"""`scripts/rename.py`: a copy is renamed, loses a part, and still lints, tests and trains."""

import ast
import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest

import stoker

from copy_fixtures import copy_project, files_in
from fixtures import PLANTED, python, write
from image_fixtures import TINY_RUN, write_dataset
from text_fixtures import as_csv, reviews

TESTS = Path(__file__).parents[1]
NAME, PACKAGE = "my-long-running-study", "my_long_running_study"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.setenv(f"{PACKAGE.upper()}_CACHE", str(tmp_path / "cache"))
    return copy_project(tmp_path / "我的 copy")


def succeed(*arguments):
    ran = python(*arguments, PYTHONPATH="")
    assert ran.returncode == 0, ran.stdout + ran.stderr


def engine_of(copy):
    return {path: path.read_bytes() for path in (copy / "src/stoker").rglob("*.py")}


def own_imports(path):
    nodes = ast.walk(ast.parse(path.read_bytes()))
    modules = (node.module for node in nodes if isinstance(node, ast.ImportFrom))
    return [module for module in modules if module.startswith((PACKAGE, "stoker"))]


@pytest.mark.parametrize("dropped", ["", "text", "images", "stores", "recipes", "text images"])
@pytest.mark.slow
def test_what_is_left_lints_and_names_nothing_that_is_gone(copy, monkeypatch, dropped):
    data = write(copy / "data/notes.txt", "stoker_project")
    engine = engine_of(copy)
    succeed(copy / "scripts/rename.py", NAME, *[f"--drop={part}" for part in dropped.split()])
    monkeypatch.chdir(copy)
    succeed("-m", "ruff", "check", "--no-cache")
    succeed("-m", "ruff", "format", "--check", "--no-cache")
    succeed("train.py", "--cfg", "job", "--resolve")

    texts = {
        path: text.decode(errors="replace")
        for path, text in files_in(copy).items()
        if path.suffix not in (".pyc", ".png") and ".ruff_cache" not in path.parts
    }
    outside = {
        path: text for path, text in texts.items() if copy / "src/stoker" not in path.parents
    }
    assert [p for p, text in outside.items() if re.search("stoker_project|STOKER_CACHE", text)] == [
        data
    ]
    assert engine == engine_of(copy)
    modules = [m for path in texts if path.suffix == ".py" for m in own_imports(path)]
    targets = " ".join(text for path, text in texts.items() if path.suffix == ".yaml")
    for module in {*modules, *re.findall(rf"((?:{PACKAGE}|stoker)[\w.]*)\.\w+", targets)}:
        path = Path("src", *module.split("."))
        assert (path / "__init__.py").exists() or path.with_suffix(".py").exists(), module

    project = tomllib.loads(texts[copy / "pyproject.toml"])["project"]
    assert (project["name"], project["scripts"]) == (NAME, {NAME: "stoker.cli:main"})
    for part, package in {"images": "timm", "stores|images": "lmdb"}.items():
        assert (package in str(project)) != bool(re.search(part, dropped))
    assert Path("src", PACKAGE, "recipes").exists() == (dropped not in ("recipes", "text images"))
    assert texts[copy / "README.md"].startswith(f"# {NAME}\n")


@pytest.mark.parametrize("dropped", ["text", "images"])
@pytest.mark.slow
def test_the_result_passes_its_tests_and_trains(copy, monkeypatch, tmp_path, dropped):
    kept = {
        "text": ["data=image_folder", f"data.root={write_dataset(tmp_path / 'pets')}", *TINY_RUN],
        "images": [
            "model=text_scratch",
            f"data.root={write(tmp_path / 'a.csv', as_csv(reviews(60)))}",
        ],
    }[dropped]
    succeed(copy / "scripts/rename.py", NAME, "--drop", dropped)
    monkeypatch.chdir(copy)
    # Every test file is imported. These few are run, since the whole would take minutes.
    chosen = "test_layers or every_option or test_eval_lists or in_order"
    succeed("-m", "pytest", "-n0", "-m", "slow or not slow", "-k", chosen)
    succeed("train.py", *kept, "trainer.max_epochs=1", "run_dir=run")
    assert json.loads(Path("run/result.json").read_bytes())["status"] == "finished"


@pytest.mark.slow
def test_a_run_from_before_the_rename_resumes(copy):
    stoker.run(*PLANTED, "loader=single", "trainer.max_epochs=1", "run_dir=run")
    succeed(copy / "scripts/rename.py", NAME, "--drop", "text", "images")
    ran = python(copy / "train.py", "resume=run", "trainer.max_epochs=2", PYTHONPATH=str(TESTS))
    assert ran.returncode == 0 and "from step 5 " in ran.stdout, ran.stderr


@pytest.mark.parametrize(
    "name", ["My Birds", "1st", "class", "json", "torch", "cv2", "data", "stoker", "鸟"]
)
@pytest.mark.slow
def test_a_name_that_would_not_work_changes_nothing(copy, name):
    before = files_in(copy)
    ran = python(copy / "scripts/rename.py", name, "--drop", "text")
    assert ran.returncode == 2 and "Nothing was changed" in ran.stderr
    assert files_in(copy) == before


@pytest.mark.slow
def test_a_later_engine_replaces_one_folder_and_the_cache_keeps_the_new_name(copy, tmp_path):
    succeed(copy / "scripts/rename.py", NAME, "--drop", "text")
    shutil.rmtree(copy / "src/stoker")
    shutil.copytree(TESTS.parent / "src/stoker", copy / "src/stoker")
    images = ("data=image_folder", f"data.root={write_dataset(tmp_path / 'pets')}", *TINY_RUN)
    command = (copy / "train.py", *images, "experiment=smoke", "run_dir=run")
    ran = python(*command, PYTHONPATH="", STOKER_CACHE=str(tmp_path / "unused"))
    assert ran.returncode == 0, ran.stderr
    assert any((tmp_path / "cache").iterdir()) and not (tmp_path / "unused").exists()
