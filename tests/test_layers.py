"""Imports point down the layers, so that a part can be dropped and workers stay light."""

import ast
import re

from fixtures import PROJECT

LAYERS = [
    "tasks",
    "config",
    "diagnosis",
    "examples",
    "datamodules",
    "models",
    "training",
    "reports",
    "extras",
    "arrays",
    "images",
    "text",
    "loading",
]


def test_imports_point_down_the_layers():
    for depth, layer in enumerate(LAYERS):
        forbidden = [f"stoker.{above}" for above in ["cli", *LAYERS[:depth]]]
        forbidden += ["hydra", "omegaconf"] * (depth > LAYERS.index("config"))
        forbidden += ["lightning", "transformers"] * (depth >= LAYERS.index("extras"))
        forbidden += ["stoker.text"] * (layer in ("extras", "arrays", "images"))
        for path in (PROJECT / "src/stoker" / layer).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    name = getattr(node, "module", None) or node.names[0].name
                    assert not [f for f in forbidden if f"{name}.".startswith(f"{f}.")], path


def test_every_folder_has_a_layer_and_the_loose_files_are_below_them_all():
    package = PROJECT / "src/stoker"
    assert {path.parent.name for path in package.glob("*/*.py")} <= set(LAYERS)
    for path in package.glob("*.py"):
        if path.stem not in ("__init__", "cli", "job"):
            assert not set(
                re.findall(r"(?:from|import) stoker\.(\w+)", path.read_text("utf-8"))
            ) & set(LAYERS), path
