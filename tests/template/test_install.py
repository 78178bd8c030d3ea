"""Installed from a wheel or a git URL, the command works in any folder."""

import json
import os
import subprocess
from importlib.metadata import distributions
from pathlib import Path

import pytest

from copy_fixtures import commit_all, copy_project, files_in, needs_git
from fixtures import PLANTED, python, write

pytestmark = pytest.mark.new_interpreters


def pip(*arguments):
    ran = python("-m", "pip", *arguments, "--no-deps", "--no-index", "--no-build-isolation")
    assert ran.returncode == 0, ran.stderr


# On Python 3.11, `find_spec("pip")` would break a later import of setuptools, and so torch.compile.
@pytest.mark.skipif(not list(distributions(name="pip")), reason="needs pip")
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=needs_git)])
@pytest.mark.slow
def test_the_command_takes_the_users_conf_and_writes_only_here(tmp_path, closed_port, source):
    copy, site, commit = copy_project(tmp_path / "copy"), tmp_path / "site", None
    if source == "wheel":
        pip("wheel", copy, "--wheel-dir", tmp_path)
        pip("install", *tmp_path.glob("*.whl"), "--target", site)
    else:
        commit = commit_all(copy)
        pip("install", f"git+{copy.as_uri()}", "--target", site)
    write(Path("conf/experiment/mine.yaml"), "# @package _global_\ndefaults: [smoke]\nseed: 7")
    [command], before = site.glob("bin/stoker*"), files_in(site)
    offline = f"data.url=http://127.0.0.1:{closed_port}/cifar.tar.gz"
    subprocess.run(
        [command, "data=cifar", "loader=windows_safe", "experiment=mine", offline],
        env=os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"},
        check=True,
    )
    [run] = Path("runs").iterdir()
    [start] = json.loads((run / "provenance.json").read_bytes())["starts"]
    assert start["command"].startswith("stoker data=cifar") and start["installed_from"] == commit
    assert "seed: 7" in (run / "config.yaml").read_text(encoding="utf-8")
    assert sorted(os.listdir()) == ["conf", "runs"] and files_in(site) == before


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
