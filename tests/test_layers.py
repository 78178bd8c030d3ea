"""Imports point down the layers, so that worker processes import little."""

import ast
import re
from graphlib import TopologicalSorter
from importlib import import_module

import stoker_project

from fixtures import CONF_FILES, PROJECT

PACKAGE = stoker_project.__name__
ENGINE = PROJECT / "src/stoker"
# A package may import only the packages that come before it.
LAYERS = ["core", "cache", "samples", "images", "text", "loading", "readers", "reports"]
LAYERS += ["training", "runs"]


def imports_in(path):
    """The modules that a file imports, and the names in them, some of which are modules too."""
    found = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return found


def test_imports_point_down_the_layers():
    for depth, layer in enumerate(LAYERS):
        forbidden = [f"stoker.{later}" for later in ["cli", *LAYERS[depth + 1 :]]]
        forbidden += ["hydra", "omegaconf"] * (layer != "runs")
        forbidden += ["lightning"] * (layer not in ("training", "runs"))
        forbidden += ["stoker.images"] * (layer == "text")
        for path in (ENGINE / layer).rglob("*.py"):
            # The patches of other libraries import each library only when they are called.
            for name in imports_in(path) if path.name != "patches.py" else ():
                assert not [f for f in forbidden if f"{name}.".startswith(f"{f}.")], (path, name)


def test_every_folder_is_a_layer_and_the_loose_files_are_entry_points():
    assert {path.parent.name for path in ENGINE.glob("*/*.py")} == set(LAYERS)
    with_stubs = {path.stem for path in ENGINE.glob("*.pyi")}
    assert {path.stem for path in ENGINE.glob("*.py")} - with_stubs == {"cli", "upgrade"}


def test_the_engine_imports_nothing_from_the_project():
    for path in ENGINE.rglob("*.py"):
        assert not [name for name in imports_in(path) if name.partition(".")[0] == PACKAGE], path


def is_public(name):
    """Whether `stoker`, or a package directly in it, lists this name."""
    package, _, last = name.rpartition(".")
    return package.count(".") < 2 and last in getattr(import_module(package), "__all__", ())


def test_the_project_and_its_config_use_public_names_only():
    project = [*(PROJECT / "src" / PACKAGE).rglob("*.py")]
    nodes = (node for path in project for node in ast.walk(ast.parse(path.read_bytes())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    names = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    for path in CONF_FILES:
        names.update(re.findall(r"\bstoker\.[\w.]*\w", path.read_text("utf-8")))
    of_engine = [name for name in names if name.startswith("stoker.")]
    assert len(of_engine) > 20 and not is_public("stoker.loading.plan.Shuffle")
    assert not [name for name in of_engine if not is_public(name)]


def test_private_names_of_other_libraries_stand_in_one_file():
    allowed = r"self\._|\._(asdict|replace|exit|target_|one_pass)\b|\.__"  # Documented, or our own.
    for path in ENGINE.rglob("*.py"):
        source = re.sub(allowed, "", path.read_text("utf-8"))
        assert path.name == "patches.py" or not re.findall(r"[\w)\]]\._[a-zA-Z]\w*", source), path


def test_patches_of_other_libraries_stand_in_one_file():
    patches = r"method-assign|__setattr__|sys\.modules\[[^]]*\] =|\bvars\(\w+\)\.update"
    patches += r"|(?<!cfg\.)\btrainer\.\w+ = "
    for path in ENGINE.rglob("*.py"):
        found = set(re.findall(patches, path.read_text("utf-8"))) - {"trainer.should_stop = "}
        assert path.name == "patches.py" or not found, path


def test_no_modules_import_each_other_in_a_circle():
    paths = [path for path in ENGINE.rglob("*.py") if path.stem != "__init__"]
    names = {".".join(p.relative_to(ENGINE.parent).with_suffix("").parts): p for p in paths}
    graph = {name: names.keys() & imports_in(path) for name, path in names.items()}
    assert len([*TopologicalSorter(graph).static_order()]) == len(paths)


def test_every_public_class_and_function_of_the_engine_has_a_docstring():
    bare = [
        f"{path.name}: {node.name}"
        for path in ENGINE.rglob("*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef | ast.FunctionDef)
        and not (node.name.startswith("_") or ast.get_docstring(node))
    ]
    assert not bare
