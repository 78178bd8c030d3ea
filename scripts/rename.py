"""Turn this copy of the template into your own project. Run it once, before you install.

    python scripts/rename.py birdwatch
    python scripts/rename.py birdwatch --drop text stores

It renames the project's package, the command, the config's targets and the cache, and starts a
short README. The engine keeps its name. A dropped part takes its code, configs, tests and
dependencies with it.
"""

import argparse
import ast
import keyword
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
OLD_NAME, OLD_PACKAGE = "stoker", "stoker_project"
ENGINE = ROOT / "src/stoker"
FOLDERS = ("src", "conf", "tests", "docs", "notebooks", "benchmarks", "scripts", ".ci", ".github")
FILES = ("train.py", "pyproject.toml", "constraints.txt", ".gitignore")
TEXT = {".py", ".yaml", ".yml", ".md", ".ipynb", ".toml", ".txt", ".sbatch", ""}
TEMPLATE_ONLY = """README.zh-CN.md docs/run.png docs/report.png scripts/rename.py
    CHANGELOG.md tests/template"""


class Part(NamedTuple):
    paths: str  # Patterns. `%` is the project's folder. The engine always stays whole.
    packages: str
    options: str = ""  # Of `data=`.
    sections: tuple[str, ...] = ()  # Of the manual.


ALL_RECIPES = " %/recipes conf/data/_recipe.yaml tests/recipes tests/gpu docs/recipes*"
TEXT_RECIPES = """ %/recipes/tagging.py %/recipes/language.py
    conf/*/recipe_tagging.yaml conf/*/recipe_language.yaml
    conf/experiment/tagging.yaml conf/experiment/language.yaml tests/recipes/test_text_recipes.py"""
IMAGE_RECIPES = """ %/recipes/segmentation.py %/recipes/detection.py %/recipes/contrastive.py
    %/recipes/images.py %/recipes/pyramid.py
    conf/*/recipe_segmentation.yaml conf/*/recipe_detection.yaml
    conf/*/recipe_contrastive.yaml conf/augment/recipe_* conf/data/_recipe_images.yaml
    conf/experiment/segmentation.yaml conf/experiment/detection.yaml
    conf/experiment/contrastive.yaml tests/recipes/test_image_recipes.py
    tests/recipes/test_annotations.py"""
PARTS = {
    "text": Part(
        """
        %/data/text.py %/networks/text.py conf/data/_text.yaml conf/model/text_scratch.yaml
        conf/model/transformer.yaml conf/optim/finetune.yaml conf/optim/quick.yaml
        conf/experiment/banking77.yaml tests/text tests/gpu tests/test_messages.py
        docs/text.md benchmarks/texts.py
        notebooks/sampling_and_padding.ipynb"""
        + TEXT_RECIPES,
        "",
        "text text_stream",
        ("Tagging", "Language"),
    ),
    "images": Part(
        """

        %/data/images.py %/data/longtail.py %/networks/images.py
        %/networks/airbench.py conf/model/airbench.yaml conf/optim/muon.yaml docs/tutorial.md
        conf/experiment/cifar_quick.yaml conf/augment conf/data/_images.yaml
        conf/model/cifar_resnet.yaml conf/model/timm.yaml conf/model/torchvision.yaml
        conf/model/huggingface.yaml conf/experiment/cifar94.yaml conf/experiment/photos.yaml
        conf/experiment/longtail.yaml conf/sampler/effective.yaml
        tests/images tests/gpu tests/test_messages.py docs/images.md benchmarks/[!st]*.py
        conf/callbacks/progressive_resizing.yaml benchmarks/scaling.py
        benchmarks/start.py benchmarks/tables.py benchmarks/tuning.py notebooks/first_look.ipynb
        notebooks/sampling_and_padding.ipynb"""
        + IMAGE_RECIPES,
        "imagecodecs pillow-heif timm",
        "cifar image_folder image_list longtail",
        ("Segmentation", "Detection", "Contrastive"),
    ),
    "recipes": Part(ALL_RECIPES + IMAGE_RECIPES + TEXT_RECIPES, "pycocotools"),
    "stores": Part(
        """conf/loader/dali.yaml scripts/pack.py
        benchmarks/stores.py tests/images/stores tests/gpu""",
        "braceexpand h5py lmdb nvidia-dali-cuda130 webdataset",
        "hdf5 lmdb webdataset",
        ("Stores", "NVIDIA DALI"),
    ),
}
SHARED = Part(  # By text and images.
    "conf/data/_table.yaml" + ALL_RECIPES,
    "pyarrow python-calamine transformers xlsxwriter",
)

README = """\
# {name}

With Python 3.11 to 3.13 and preferably a virtual environment, install and train:

```
python -m pip install -c constraints.txt -e .
{examples}
python train.py --help
```

Results go to `runs/`. Once installed, `{name}` does what `python train.py` does, from any folder.

Your code is in `src/{package}`; start at `train.py`. `src/stoker` is the engine, which you need
not read, and [can replace](docs/architecture.md#taking-a-later-engine) with a later one.

Install and test:

```
python -m pip install -c constraints.txt -e ".[dev]" && python -m pytest
```

## Manual

{pages}

This project began as a copy of the Stoker template, under the [MIT licence](LICENSE).
"""
EXAMPLES = {
    "images": "python train.py data=image_folder data.root=photos  # photos/cat/1.jpg, ...",
    "text": "python train.py data=text data.root=reviews.csv     # text,label",
    "arrays": "python train.py data=arrays data.root=arrays.npz    # x and y",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", help="such as birdwatch or bird-watch")
    parser.add_argument(
        "--drop", nargs="+", action="extend", default=[], choices=PARTS, help="images takes stores"
    )
    arguments = parser.parse_args()
    name, package = arguments.name, arguments.name.replace("-", "_")
    if fault := fault_of(name, package):
        parser.error(f"{name!a} {fault}. Nothing was changed.")

    dropped = {*arguments.drop, *["stores"] * ("images" in arguments.drop)}
    remove(TEMPLATE_ONLY)
    remove_section("Make it your own project")
    drop(dropped)
    rename(name, package)
    start_readme(name, dropped)
    print(f"Renamed to {name}" + f", without {', '.join(sorted(dropped))}" * bool(dropped) + ".")
    print("Next:\n\n    python -m pip install -c constraints.txt -e .\n")
    if find_spec("ruff"):
        for tidy in (["check", "--select=I", "--fix"], ["format"]):
            subprocess.run([sys.executable, "-m", "ruff", *tidy, "--quiet"], cwd=ROOT)
    elif len(package) != len(OLD_PACKAGE):
        print("The name moved some line ends. With the dev extra, `ruff format` wraps them again.")


def fault_of(name: str, package: str) -> str | None:
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name) or len(name) > 40:
        return "is no package name. Use up to 40 lower-case letters, digits, _ and -"
    if package in (OLD_NAME, OLD_PACKAGE):
        return "is a name that the template has. Choose another"
    taken = {
        *keyword.kwlist,
        *sys.stdlib_module_names,
        *FOLDERS,
        "train",
        "data",
        "runs",
        "con",
        "prn",
        "aux",
        "nul",
    }
    pins = re.findall(r"^([\w-]+)==", read(ROOT / "constraints.txt"), re.MULTILINE)
    taken |= {pin.lower().replace("-", "_") for pin in pins}
    for path in own_files():
        if path.suffix == ".py":
            taken |= modules_in(path)
    installed = find_spec(package) if package not in taken else None
    if package in taken or (installed and installed.origin):
        return f"would clash with a module or a folder of that name. Try {package}_project"
    return None


def modules_in(path: Path) -> set[str]:
    """The modules that a file imports."""
    nodes = ast.walk(ast.parse(path.read_bytes()))
    imports = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    return {(getattr(n, "module", None) or n.names[0].name).partition(".")[0] for n in imports}


def drop(names: set[str]) -> None:
    parts = [PARTS[name] for name in names] + [SHARED] * ({"text", "images"} <= names)
    for part in parts:
        remove(part.paths + "".join(f" conf/data/{data}.yaml" for data in part.options.split()))
        for title in part.sections:
            remove_section(title)
        for package in part.packages.split():
            spelt = package.replace("-", "[-_]")
            edit("pyproject.toml", rf'^(    |\w+ = \[)"{spelt}["<>=].*\n', "")
            edit("constraints.txt", rf"^{spelt}==.*\n", "")
    if names:
        edit(".ci/run", r"^.*--simulate-gpu\n", "")
    if "stores" in names:
        edit(".ci/run", ",dali", "")
    if "images" in names:
        data = "projectiles" if "text" in names else "text"
        for group, option in {"model": "mlp", "augment": "null", "data": data}.items():
            edit("conf/config.yaml", rf"^  - {group}: cifar\w*", f"  - {group}: {option}")
    for page in (ROOT / "docs").glob("*.md"):  # A link to what is gone becomes its words.
        edit(
            page,
            r"\[([^]]*)\]\(([\w./-]+)(#[\w-]*)?\)",
            lambda link: link[0] if (ROOT / "docs" / link[2]).exists() else link[1],
        )


def rename(name: str, package: str) -> None:
    edit("pyproject.toml", rf'^(name = "|){OLD_NAME}(?="| =)', rf"\g<1>{name}")
    edit("pyproject.toml", r"^description = .*\n", "")
    edit("conf/project.toml", rf'^name = "{OLD_NAME}"', f'name = "{package}"')
    # Comments and strings that hold the name grow with it, and no formatter wraps those.
    longer = max(0, len(name) - len(OLD_NAME))
    edit("pyproject.toml", r"(?<=^max-line-length = )100", str(100 + longer))
    for path in own_files():
        if ENGINE not in path.parents:
            edit(path, rf"\b{OLD_PACKAGE}\b", package)
            edit(path, rf"\b{OLD_NAME.upper()}_CACHE\b", f"{package.upper()}_CACHE")
            if path.suffix == ".md":  # The command, on a line of its own or in a sentence.
                edit(path, rf"^{OLD_NAME}(?= )|(?<=`){OLD_NAME}(?=[` ])", name)
    (ROOT / "src" / OLD_PACKAGE).rename(ROOT / "src" / package)


def start_readme(name: str, dropped: set[str]) -> None:
    path = ROOT / "README.md"
    if path.exists() and not read(path).startswith("# Stoker"):
        return  # The user has written their own.
    titles = {p.name: read(p).splitlines()[0].lstrip("# ") for p in (ROOT / "docs").glob("*.md")}
    pages = "\n".join(f"- [{titles[page]}](docs/{page})" for page in sorted(titles, key=titles.get))
    examples = "\n".join(line for part, line in EXAMPLES.items() if part not in dropped)
    path.write_bytes(
        README.format(
            name=name, package=name.replace("-", "_"), examples=examples, pages=pages
        ).encode()
    )


def own_files() -> list[Path]:
    """Never the user's data, runs or virtual environment."""
    paths = [ROOT / name for name in FILES]
    paths += [path for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
    return [path for path in paths if path.suffix in TEXT and path.is_file()]


def remove(patterns: str) -> None:
    for pattern in patterns.split():
        for path in list(ROOT.glob(pattern.replace("%", f"src/{OLD_PACKAGE}"))):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove_section(title: str) -> None:
    """Take it out of the manual and its page's contents. Any other link to it becomes its words."""
    anchor = title.lower().replace(" ", "-")
    for page in (ROOT / "docs").glob("*.md"):
        edit(page, rf"^## {title}\r?\n(?:(?!## ).*\n)*", "")
        edit(page, rf"^\[{title}\]\(#{anchor}\) ·\r?\n| ·\r?\n\[{title}\]\(#{anchor}\)(?! ·)", "")
        edit(page, rf"\[([^]]*)\]\([\w.]*#{anchor}\)", r"\1")


def read(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")


def edit(file: Path | str, pattern: str, new: str | Callable[[re.Match[str]], str]) -> None:
    """Leaves the file's encoding and line endings as they are."""
    if (path := ROOT / file).exists():
        before = read(path)
        if (after := re.sub(pattern, new, before, flags=re.MULTILINE)) != before:
            path.write_bytes(after.encode(errors="surrogateescape"))


if __name__ == "__main__":
    main()
