"""The two files of a starter that are not plain copies: `pyproject.toml` and the README."""

import json
import os
import re
import tomllib

from stoker.core.errors import UserError
from stoker.core.install import IS_CHECKOUT, TEMPLATE, origin
from stoker.core.paths import absolute, is_url
from stoker.core.project import ENTRY_POINTS

_PYPROJECT = """\
{build_system}
[project]
name = "{name}"
version = "0.1.0"
readme = "README.md"
requires-python = "{python}"
dependencies = [
    # To upgrade Stoker, change this line and install again. Keep the part after the @, because
    # the bare name on a package index may belong to someone else.
    {requirement},
]

[project.optional-dependencies]
{extras}
dev = ["mypy", "pre-commit", "pytest", "ruff"]

# With this entry point, `stoker.load` and the `stoker` command find the project from any folder.
[project.entry-points."{entry_points}"]
{package} = "{package}"

[tool.hatch.metadata]
allow-direct-references = true

[tool.hatch.build.targets.wheel]
only-include = ["src", "conf"]
sources = {{ "src" = "", "conf" = "{package}/conf" }}
dev-mode-dirs = ["src"]

[tool.ruff]
line-length = 100

[tool.ruff.lint]
select = ["B", "F", "I", "UP"]

[tool.ruff.lint.isort]
known-first-party = ["stoker"]
known-local-folder = ["{package}"]
no-lines-before = ["local-folder"]

{mypy}
[tool.pytest.ini_options]
testpaths = ["tests"]
pythonpath = ["src"]
"""

_README = """\
# {name}

A PyTorch Lightning and Hydra project that runs on the Stoker engine. Install it, train and test:

```
python -m pip install -e ".[dev]"
python train.py data=cifar loader=windows_safe
python -m pytest
```

To train on your own images, in one folder for each class, run:

```
python train.py data=image_folder data.root=PATH
```

Each run writes its checkpoints and `report.html` into `runs/`.
`python train.py --help` lists every option, and `stoker add text` adds a part, such as text.

| Path | Contents |
| --- | --- |
| `src/{package}/` | The LightningModule, the data modules and the networks. Start at `train.py`. |
| `conf/` | A YAML file for each choice of data, model and optimizer. |
| `tests/`, `notebooks/` | Quick tests, and a first look at your data. |

To upgrade the engine, change the `stoker @ ...` line in `pyproject.toml`, install again, and take
the steps in Stoker's `CHANGELOG.md`. `stoker --version` prints the installed release.
The manual is in the `docs/` folder of Stoker's repository.
"""


def engine_url(typed: str | None) -> str:
    """Return the URL from which a starter installs the engine.

    Args:
        typed: The URL or path that the user gave. With None, the running engine's source is used.
    """
    url = _source(typed)
    # pip 23 refuses a git requirement without a host. On Windows, git reads a host as a share.
    return url if os.name == "nt" else url.replace("git+file:///", "git+file://localhost/")


def _source(typed: str | None) -> str:
    if typed is not None:
        if not is_url(typed) and not absolute(typed).exists():
            raise UserError(
                f"--engine {typed} does not exist. Pass a wheel, a folder, or git+URL@COMMIT."
            )
        return typed if is_url(typed) else absolute(typed).as_uri()
    if IS_CHECKOUT:
        return TEMPLATE.as_uri()
    if not (source := origin()):
        raise UserError(
            "The installer did not record where Stoker came from, and the starter has to name "
            "that source. Pass --engine with a wheel, a folder, or git+URL@COMMIT."
        )
    url = source["url"]
    if repository := source.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    return f"{url}#subdirectory={source['subdirectory']}" if "subdirectory" in source else url


def pyproject(name: str, package: str, url: str) -> str:
    """Return a starter's `pyproject.toml`, with the repository's extras and mypy settings."""
    text = (TEMPLATE / "pyproject.toml").read_text("utf-8-sig")
    project = tomllib.loads(text)["project"]
    extras = project["optional-dependencies"]

    def tables(names: str) -> str:
        found = re.findall(rf"^\[+(?:{names})\]+\n(?:.+\n)*", text, re.MULTILINE)
        return "\n".join(found)

    return _PYPROJECT.format(
        build_system=tables("build-system"),
        name=name,
        package=package,
        python=project["requires-python"],
        requirement=json.dumps(f"stoker @ {url}", ensure_ascii=False),
        extras="\n".join(f"{key} = {json.dumps(extras[key])}" for key in extras if key != "dev"),
        entry_points=ENTRY_POINTS,
        mypy=tables(r"tool\.mypy[\w.]*"),
    )


def readme(name: str, package: str) -> str:
    """Return a starter's README."""
    return _README.format(name=name, package=package)
