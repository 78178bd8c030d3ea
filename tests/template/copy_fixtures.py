"""A copy of the template, as a user would have it."""

import shutil
import subprocess

import pytest

from fixtures import PROJECT

FOLDERS = [".ci", ".github", "benchmarks", "conf", "docs", "notebooks", "scripts", "src", "tests"]
FILES = ["LICENSE", "README.md", "README.zh-CN.md", "constraints.txt", "pyproject.toml", "train.py"]
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def copy_project(copy):
    for name in FOLDERS:
        shutil.copytree(PROJECT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in [*FILES, "starter.toml", ".gitignore", ".pre-commit-config.yaml"]:
        shutil.copy(PROJECT / name, copy)
    return copy


def commit_all(copy):
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
