"""The commands `stoker new` and `stoker add`."""

import argparse
import keyword
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from stoker.core.console import as_command
from stoker.core.errors import UserError
from stoker.core.paths import absolute, reason, refuse_secret
from stoker.core.project import EXAMPLE_PACKAGE, current_project, installed_projects
from stoker.runs.starter.generated import engine_url, pyproject, readme
from stoker.runs.starter.parts import chosen_parts, files_of, optional_parts

COMMANDS = ("new", "add")
# A package with one of these names would be confused with a file or a folder of the project.
_PROJECT_NAMES = {"conf", "data", "notebooks", "runs", "scripts", "src", "tests", "train"}


def run_command(arguments: list[str]) -> None:
    """Run `stoker new` or `stoker add`. The first of the `arguments` is the command."""
    parts = "\n".join(f"  {name:<14}{about}" for name, about in optional_parts().items())
    commands = argparse.ArgumentParser("stoker").add_subparsers(dest="command")

    def command(name: str, description: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            description=description,
            epilog=f"parts (image classification and regression are always included):\n{parts}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    new = command("new", "Write a starter project that depends on this Stoker engine.")
    new.add_argument("folder", help="a new or empty folder, whose name the package takes")
    new.add_argument(
        "--with",
        dest="parts",
        action="extend",
        nargs="+",
        default=[],
        metavar="PARTS",
        help="the parts to add, such as text,segmentation",
    )
    new.add_argument(
        "--engine",
        metavar="SOURCE",
        help="a wheel, a folder or git+URL@COMMIT (default: the source of this engine)",
    )
    add = command("add", "Add parts to the current project. Existing files are kept.")
    add.add_argument("parts", nargs="+", help="the parts to add, such as text,segmentation")

    if arguments[0] == "new":
        given = new.parse_args(arguments[1:])
        new_project(given.folder, chosen_parts(given.parts), given.engine)
    else:
        add_parts(chosen_parts(add.parse_args(arguments[1:]).parts))


def new_project(typed_folder: str, parts: list[str], engine: str | None = None) -> None:
    """Write a starter with these parts into a new or empty folder."""
    folder = absolute(typed_folder)
    # An empty git repository is a usual place to start a project.
    if folder.is_file() or any(path.name != ".git" for path in folder.glob("*")):
        raise UserError(f"{folder} exists and is not an empty folder. Choose another name.")
    name, package = folder.name, _package_for(folder.name)
    # The user name in git+ssh://git@host is no secret.
    refuse_secret("--engine", re.sub(r"(://[^/]*/[^@]*)@.*", r"\1", engine or ""))
    url = engine_url(engine)
    files = _renamed(files_of(["base", *parts]), package)
    files |= {"pyproject.toml": pyproject(name, package, url), "README.md": readme(name, package)}
    _write(folder, files)
    print(
        f"Wrote {len(files)} files into {folder}. The project depends on: stoker @ {url}\n\n"
        "Next, run:\n\n"
        f"    cd {as_command([typed_folder])}\n"
        '    python -m pip install -e ".[dev]"\n'
        "    python train.py data=cifar loader=windows_safe"
    )


def add_parts(parts: list[str]) -> None:
    """Write the files of these parts that the current project does not have yet."""
    project = current_project()
    if project.is_fallback or not (project.root / "src" / project.package).is_dir():
        raise UserError(
            "The current folder is not in a project. Change to your project's folder, or start a "
            f"project with: stoker new NAME --with {','.join(parts)}"
        )
    files = _renamed(files_of(parts), project.package)
    missing = {path: text for path, text in files.items() if not (project.root / path).exists()}
    _write(project.root, missing)
    for path in files:
        print(f"{'added' if path in missing else 'kept':<6}{project.root / path}")


def _package_for(name: str) -> str:
    """Return the package name for a project's name, or raise a `UserError` if there is none."""
    package = name.replace("-", "_").lower()
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", package) or keyword.iskeyword(package):
        raise UserError(
            f"{name!r} cannot be the name of a Python package. Use ASCII letters, digits, - and _, "
            "start with a letter, and avoid Python's keywords. An example is bird-watch."
        )
    is_taken = package in _PROJECT_NAMES | sys.stdlib_module_names
    # A folder of this name, which has no `origin`, or an earlier starter is not a conflict.
    if not is_taken and package not in installed_projects():
        is_taken = getattr(find_spec(package), "origin", None) is not None
    if is_taken:
        raise UserError(
            f"A package named {package} would conflict with a module or a folder of that name. "
            f"Choose another name, such as my-{name}."
        )
    return package


def _renamed(files: dict[str, Path], package: str) -> dict[str, str]:
    """Return each file's text, with the example package's name replaced in paths and texts."""
    renamed = {}
    for path, source in files.items():
        text = source.read_text("utf-8").replace(EXAMPLE_PACKAGE, package)
        renamed[path.replace(EXAMPLE_PACKAGE, package)] = text
    return renamed


def _write(folder: Path, files: dict[str, str]) -> None:
    """Write new files into `folder`. After an error, remove them, so that a retry can work."""
    paths = {folder / path: text for path, text in files.items()}
    folders = {parent for path in paths for parent in path.parents if not parent.exists()}
    try:
        for path, text in paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
    except OSError as error:
        for path in [*paths, *sorted(folders, reverse=True)]:
            with suppress(OSError):
                path.rmdir() if path in folders else path.unlink()
        raise UserError(
            f"The project cannot be written into {folder}: {reason(error)}. Check the folder's "
            "permissions and the free space on its disk."
        ) from error
