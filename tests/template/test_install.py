"""An engine that is installed from a wheel or a git URL works in any folder, and in a starter."""

import json
import os
import shutil
import site
import subprocess
import tomllib
import venv
from importlib.metadata import distributions
from pathlib import Path

import pytest

import stoker
from stoker.runs.starter.commands import new_project
from stoker.runs.starter.parts import optional_parts

from copy_fixtures import commit_all, copy_project, files_in, needs_git
from fixtures import PLANTED, python, result_of, table, write
from image_fixtures import TINY_RUN

pytestmark = pytest.mark.new_interpreters
# On Python 3.11, `find_spec("pip")` would break a later import of setuptools, and so torch.compile.
needs_pip = pytest.mark.skipif(not list(distributions(name="pip")), reason="needs pip")

PREDICT_AND_EXPORT = """
import sys
import stoker

run, photos = sys.argv[1:]
print(stoker.load(run).classes)
for task in ("eval", "predict"):
    stoker.run(f"task={task}", f"checkpoint={run}", f"input={photos}", f"run_dir={task}")
stoker.run("task=export", f"checkpoint={run}", "run_dir=export")
"""


class Environment:
    """A virtual environment that borrows the current libraries, but not the current Stoker."""

    def __init__(self, folder):
        venv.create(folder, symlinks=os.name != "nt")
        self.programs = folder / ("Scripts" if os.name == "nt" else "bin")
        [self.site] = folder.glob("[Ll]ib/**/site-packages")
        # Python does not follow the `.pth` files in these folders, so it finds no editable install.
        write(self.site / "libraries.pth", "\n".join(site.getsitepackages()))

    def run(self, program, *arguments, cwd="."):
        variables = os.environ.copy()
        for name in ("PYTHONPATH", "STOKER_PROJECT"):
            del variables[name]
        ran = subprocess.run(
            [self.programs / program, *map(str, arguments)],
            cwd=cwd,
            env=variables | {"PYTHONUTF8": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        assert ran.returncode == 0, ran.stdout
        return ran.stdout

    def pip(self, *arguments):
        self.run("python", "-m", "pip", *arguments, "--no-index", "--no-build-isolation")


@pytest.fixture(params=["wheel", pytest.param("git", marks=needs_git)])
def installed(request, tmp_path):
    """An environment with the engine, the engine's URL, and its commit if the URL has one."""
    copy, environment = copy_project(tmp_path / "copy"), Environment(tmp_path / "venv")
    if request.param == "wheel":
        environment.pip("wheel", "--no-deps", copy, "--wheel-dir", tmp_path)
        [wheel] = tmp_path.glob("*.whl")
        environment.pip("install", "--no-deps", "--ignore-installed", wheel)
        url, commit = wheel.as_uri(), None
    else:
        commit = commit_all(copy)
        environment.pip("install", "--no-deps", "--ignore-installed", f"git+{copy.as_uri()}")
        url = f"git+{copy.as_uri()}@{commit}"
        url = url if os.name == "nt" else url.replace("///", "//localhost/")
    # The installed engine must not need the repository.
    copy.rename(tmp_path / "moved")
    return environment, url, commit


@needs_pip
@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
@pytest.mark.slow
def test_the_command_takes_the_users_conf_and_writes_only_here(installed, closed_port, monkeypatch):
    environment, _, _ = installed
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    write(Path("conf/experiment/mine.yaml"), "# @package _global_\ndefaults: [smoke]\nseed: 7")
    before = files_in(environment.site)
    offline = f"data.url=http://127.0.0.1:{closed_port}/cifar.tar.gz"
    environment.run("stoker", "data=cifar", "loader=windows_safe", "experiment=mine", offline)
    [run] = Path("runs").iterdir()
    [start] = json.loads((run / "provenance.json").read_bytes())["starts"]
    assert start["command"].startswith("stoker data=cifar")
    assert "seed: 7" in (run / "config.yaml").read_text(encoding="utf-8")
    assert sorted(os.listdir()) == ["conf", "runs"] and files_in(environment.site) == before

    # The wheel has every file of every part.
    environment.run("stoker", "new", "wheel/birds", "--with", *optional_parts())
    new_project("checkout/birds", [*optional_parts()])
    made = [{p.relative_to(top) for p in files_in(Path(top))} for top in ("wheel", "checkout")]
    assert made[0] == made[1]


@needs_pip
@pytest.mark.slow
def test_a_starter_trains_resumes_sweeps_predicts_and_exports(installed, pets, tmp_path):
    (environment, url, commit), project = installed, tmp_path / "my projects/bird-watch"
    environment.run("stoker", "new", project)
    metadata = tomllib.loads((project / "pyproject.toml").read_text("utf-8"))["project"]
    assert metadata["dependencies"] == [f"stoker @ {url}"]
    # Each step must use the starter's code, so the engine's example code is removed.
    shutil.rmtree(environment.site / "stoker_project")

    # `train.py` needs no install, and can be run from any folder.
    command = ["data=image_folder", f"data.root={pets}", *TINY_RUN, "trainer.max_epochs=1"]
    environment.run("python", project / "train.py", *command, "run_dir=run")
    [start] = json.loads(Path("run/provenance.json").read_bytes())["starts"]
    assert (start["stoker_version"], start["installed_from"]) == (stoker.__version__, commit)

    # The `stoker` command finds the project from a folder inside it.
    resume = (f"resume={Path.cwd() / 'run'}", "trainer.max_epochs=2")
    assert "from step" in environment.run("stoker", *resume, cwd=project / "notebooks")

    environment.run("python", project / "train.py", "-m", *command, "seed=1,2", "run_dir=sweep")
    assert [row["status"] for row in table("sweep/sweep.csv")] == ["finished"] * 2

    # Once the starter is installed, editable or not, Python finds it from any folder.
    # pip also fetches the engine from the URL that the starter names.
    (tmp_path / "moved").rename(tmp_path / "copy")
    environment.pip("install", *["-e"] * (commit is None), project)
    said = environment.run("python", "-c", PREDICT_AND_EXPORT, "run", pets / "test")
    assert "['bird', 'cat', 'dog']" in said and "was not found" not in said
    assert len(table("predict/predictions.csv")) == 9
    assert result_of("eval")["status"] == "finished" and any(Path("export").glob("*.onnx"))


@needs_git
@pytest.mark.slow
def test_train_py_runs_its_own_checkout_and_records_the_commit(tmp_path):
    copy = copy_project(tmp_path / "copy")
    commit = commit_all(copy)
    edits = {
        "conf/config.yaml": ("seed: 0", "seed: 7"),
        "src/stoker_project/train.py": (
            "return run.finish",
            "print('mine ')\n        return run.finish",
        ),
    }
    for name, (old, new) in edits.items():
        write(copy / name, (copy / name).read_text(encoding="utf-8").replace(old, new))
    ran = python(copy / "train.py", *PLANTED, "trainer=debug", "run_dir=run")
    assert "\nmine " in ran.stdout and "seed: 7" in Path("run/config.yaml").read_text("utf-8")
    [start] = json.loads(Path("run/provenance.json").read_bytes())["starts"]
    assert start["git"] == {"commit": commit, "changed_files": [*edits]}
