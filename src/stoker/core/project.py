"""Find the user's project, which is a package and a `conf` folder with a `project.toml` in it."""

import os
import sys
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from stoker.core.errors import UserError
from stoker.core.install import ENGINE, TEMPLATE

BUILT_IN_CONF = ENGINE / "conf"
EXAMPLE_PACKAGE = "stoker_project"
# Child processes inherit this variable, so that they use the same project as their parent.
PROJECT_VARIABLE = "STOKER_PROJECT"
ENTRY_POINTS = "stoker.projects"
_MARKER = "conf/project.toml"

_preferred_package = ""


@dataclass(frozen=True)
class Project:
    """A project in the folder `root`.

    `is_fallback` is True for the engine's example project, if it is used for lack of any other.
    """

    root: Path
    is_fallback: bool = False

    @property
    def conf(self) -> Path:
        """The project's config folder."""
        return self.root / "conf"

    @property
    def package(self) -> str:
        """The name of the project's Python package."""
        path = self.root / _MARKER
        try:
            return str(tomllib.loads(path.read_text("utf-8-sig"))["package"])
        except (OSError, ValueError, KeyError) as error:
            raise UserError(
                f"{path} is missing or does not name the project's package. It needs a line such "
                'as: package = "birdwatch"'
            ) from error

    def make_importable(self) -> None:
        """Put the project's `src` folder on `sys.path`, so that the project needs no install."""
        source = self.root / "src"
        if source.is_dir() and str(source) not in sys.path:
            # Worker processes must import the engine that is running, not another copy of it.
            sys.path.insert(len(sys.path) if (source / "stoker").is_dir() else 0, str(source))


def current_project() -> Project:
    """Return the project to use, which is the first of these that exists.

    1. The folder in `$STOKER_PROJECT`, which `train.py` sets.
    2. The current folder or one of its parents.
    3. An installed starter. Among several, `prefer_project` chooses.
    4. The example project that comes with the engine.
    """
    if named := os.environ.get(PROJECT_VARIABLE):
        root = Path(named).expanduser().resolve()
        if not (root / _MARKER).is_file():
            raise UserError(
                f"{PROJECT_VARIABLE} is {named}, which has no {_MARKER}. Set the variable to your "
                "project's folder, or unset it."
            )
        return Project(root)
    for folder in (Path.cwd(), *Path.cwd().parents):
        if os.path.isfile(folder / _MARKER):
            return Project(folder)
    installed = installed_projects()
    if _preferred_package in installed:
        return installed[_preferred_package]
    if len(installed) == 1:
        return next(iter(installed.values()))
    return Project(TEMPLATE, is_fallback=True)


def prefer_project(package: str) -> None:
    """Choose the project with this package, if several projects are installed.

    A checkpoint can choose only among installed projects. Its location is never searched for a
    project, because opening a downloaded run folder would then run the code beside it.
    """
    global _preferred_package
    _preferred_package = package


def conf_folders() -> list[Path]:
    """Return the config folders. If several have a file of the same name, the first one wins."""
    project, here = current_project().conf, Path("conf").resolve()
    if not here.is_dir() or here in (project, BUILT_IN_CONF):
        return [project, BUILT_IN_CONF]
    # A folder with a `config.yaml` belongs to another Hydra application, so it only adds options.
    if (here / "config.yaml").exists():
        return [project, BUILT_IN_CONF, here]
    return [here, project, BUILT_IN_CONF]


@cache
def installed_projects() -> dict[str, Project]:
    """Return the starters that are installed in this environment, by their package names."""
    from importlib.metadata import entry_points

    projects = {}
    for entry in entry_points(group=ENTRY_POINTS):
        if (spec := find_spec(entry.module)) and spec.origin:
            package = Path(spec.origin).resolve().parent
            # A wheel has `conf` inside the package. An editable install has it beside `src`.
            for root in (package.parent.parent, package):
                if (root / _MARKER).is_file():
                    projects[entry.module] = Project(root)
    return projects
