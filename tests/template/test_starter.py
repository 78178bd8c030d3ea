"""`stoker new`, `stoker add`, and how the engine finds a project and its config files."""

import json
import re
import sys
import tomllib
from pathlib import Path

import hydra
import pytest
import yaml

import stoker
from stoker import UserError
from stoker.core.install import install_command
from stoker.core.project import current_project
from stoker.loading.settings import preset_named
from stoker.runs.config.compose import compose
from stoker.runs.starter import generated
from stoker.runs.starter.commands import run_command
from stoker.runs.starter.parts import files_of, optional_parts

from copy_fixtures import files_in
from fixtures import PLANTED, PROJECT, python, write


@pytest.fixture
def starter(monkeypatch):
    """A new project, which is the current folder."""
    run_command(["new", "my-birds"])
    monkeypatch.chdir("my-birds")
    monkeypatch.delenv("STOKER_PROJECT")
    monkeypatch.setattr(sys, "path", [*sys.path])
    return Path.cwd()


def test_every_file_of_the_project_is_in_a_part():
    found = [*PROJECT.glob("conf/**/*.yaml"), *PROJECT.glob("src/stoker_project/**/*.py")]
    assert {*found} - {*files_of(["base", *optional_parts()]).values()} == set()


def files_named_by(path, text):
    """Yield each path at which a module or a config file that this file names could be."""
    names = re.findall(r"stoker_project\.[\w.]+", text)
    for package, listed in re.findall(r"from (stoker_project[\w.]*) import (.+)", text):
        names += [f"{package}.{name.split()[0]}" for name in listed.split(", ")]
    for name in names:
        yield from (
            f"src/{module.replace('.', '/')}.py" for module in (name, name.rpartition(".")[0])
        )
    for entry in yaml.safe_load(text).get("defaults", ()) if path.endswith(".yaml") else ():
        if isinstance(entry, str):
            yield f"{Path(path).parent.as_posix()}/{entry}.yaml"
        else:
            [(group, option)] = entry.items()
            yield f"conf/{group.split()[-1].lstrip('/')}/{option}.yaml"


@pytest.mark.parametrize("part", ["base", *optional_parts()])
def test_a_part_has_every_module_and_config_file_that_it_names(part):
    files = files_of(["base", part])
    texts = {path: source.read_text("utf-8") for path, source in files.items()}
    named = {other for path, text in texts.items() for other in files_named_by(path, text)}
    assert {"src/stoker_project/module.py", "conf/data/_images.yaml"} <= named
    assert {path for path in named if (PROJECT / path).exists()} - files.keys() == set()


def test_the_default_starter_is_small_and_has_its_own_name(starter):
    files = files_in(starter)
    lines = sum(text.count(b"\n") for path, text in files.items() if path.suffix == ".py")
    assert len(files) < 50 and lines < 1200
    assert not [path for path, text in files.items() if b"stoker_project" in text]
    project = tomllib.loads(files[starter / "pyproject.toml"].decode())["project"]
    assert project["name"] == "my-birds"
    assert project["dependencies"] == [f"stoker @ {PROJECT.as_uri()}"]
    assert compose([]).module._target_ == "my_birds.module.Classifier"


@pytest.mark.parametrize(
    "arguments",
    [
        *([name] for name in ("My Birds", "1st", "class", "json", "torch", "data", "stoker", "鸟")),
        ["birds", "--with", "txt"],
        ["birds", "--engine", "stoker"],
        ["birds", "--engine", "git+https://me:secret@example.invalid/stoker.git"],
        ["full"],
        ["full/notes.txt"],
        ["full/notes.txt/birds"],
    ],
)
def test_a_command_that_is_refused_writes_nothing(arguments):
    write(Path("full/notes.txt"), "mine")
    with pytest.raises(UserError):
        run_command(["new", *arguments])
    assert sorted(map(Path.as_posix, Path().rglob("*"))) == ["full", "full/notes.txt"]


def test_an_empty_git_repository_can_take_a_starter_with_any_git_url(monkeypatch):
    Path("birds/.git").mkdir(parents=True)
    monkeypatch.chdir("birds")
    url = "git+ssh://git@example.invalid:22/stoker.git@abc123"
    run_command(["new", ".", "--engine", url])
    assert f'"stoker @ {url}"' in Path("pyproject.toml").read_text("utf-8")


def test_an_engine_of_unknown_origin_is_never_named_bare(monkeypatch):
    monkeypatch.setattr(generated, "IS_CHECKOUT", False)
    with pytest.raises(UserError, match="Pass --engine"):
        run_command(["new", "birds"])
    assert install_command("hdf5") == 'python -m pip install "h5py>=3.11"'


def test_a_missing_option_names_its_part_and_adding_the_part_keeps_edits(starter):
    with pytest.raises(UserError, match=r"run: stoker add tagging$"):
        compose(["experiment=tagging"])
    mine = write(Path("src/my_birds/recipes/base.py"), "# Mine.")
    run_command(["add", "tagging"])
    assert compose(["experiment=tagging"]).module._target_.startswith("my_birds.recipes.")
    assert mine.read_text("utf-8") == "# Mine."


def test_a_users_file_wins_over_a_built_in_file(starter, monkeypatch, tmp_path):
    write(Path("conf/loader/single.yaml"), "defaults: [auto]\ntimeout: 5")
    monkeypatch.chdir("notebooks")
    assert compose(["loader=single"]).loader.timeout == preset_named("single").timeout == 5
    write(Path("conf/loader/single.yaml"), "defaults: [auto]\ntimeout: 6")
    assert compose(["loader=single"]).loader.timeout == preset_named("single").timeout == 6

    # With a config.yaml, the folder is another Hydra application's. Neither disturbs the other.
    write(Path("conf/config.yaml"), "theirs: 1")
    assert compose(["loader=single"]).loader.timeout == 5
    with hydra.initialize_config_dir(str(Path("conf").resolve()), version_base="1.3"):
        sources = hydra.compose("config", return_hydra_config=True).hydra.runtime.config_sources
    assert "stoker" not in [source.provider for source in sources]


def test_a_wrong_project_variable_is_explained(monkeypatch):
    monkeypatch.setenv("STOKER_PROJECT", "nowhere")
    with pytest.raises(UserError, match="STOKER_PROJECT is nowhere"):
        current_project()


def test_the_changelog_starts_with_this_release():
    newest = re.search(r"^## (\S+)", (PROJECT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert newest[1] == stoker.__version__


@pytest.mark.slow
def test_runs_move_between_the_repository_and_a_starter(starter, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    stoker.run(*PLANTED, "loader=single", "trainer.max_epochs=1", "run_dir=run")
    ran = python(starter / "train.py", "resume=run", "trainer.max_epochs=2")
    assert ran.returncode == 0 and "from step 5 " in ran.stdout, ran.stderr
    assert "my_birds.module" in Path("run/config.yaml").read_text("utf-8")
    starts = json.loads(Path("run/provenance.json").read_bytes())["starts"]
    assert [start["stoker_version"] for start in starts] == [stoker.__version__] * 2

    # Outside the starter, the example code stands in for the starter's code, with a warning.
    stoker.run(
        "task=eval", "checkpoint=run/checkpoints/last.ckpt", "allow_targets=[own_data.Planted]"
    )
    assert capsys.readouterr().err.count("project my_birds, which was not found") == 1


@pytest.mark.parametrize("parts", [[], [*optional_parts()]], ids=["default", "every part"])
@pytest.mark.slow
def test_a_starter_lints_and_passes_its_tests(parts, monkeypatch):
    run_command(["new", "zebra-finch", *(["--with", ",".join(parts)] if parts else [])])
    monkeypatch.chdir("zebra-finch")
    commands = [["ruff", "check"], ["ruff", "format", "--check"]] + [["pytest"]] * (not parts)
    for command in commands:
        ran = python("-m", *command)
        assert ran.returncode == 0, ran.stdout + ran.stderr
