"""The notebook, the docs and the layers stay true."""

import ast
import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
from omegaconf import OmegaConf

import stoker
from fixtures import PROJECT, TINY_RUN
from stoker.config.compose import CONF, compose, options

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


def test_the_notebook_runs(pets):
    plt.switch_backend("agg")
    cells = json.loads((PROJECT / "notebooks/first_look.ipynb").read_bytes())["cells"]
    first, *others = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    names = {}
    exec(first, names)
    names["overrides"] += [f"data.root={pets}", *TINY_RUN]
    for code in others:
        exec(code, names)
    plt.close("all")
    assert names["result"]["status"] == "finished"


def test_a_new_network_takes_one_python_file_and_one_target(pets, monkeypatch):
    Path("my_networks.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self, num_classes):\n"
        "        super().__init__(3 * 32 * 32, num_classes)\n"
        "    def forward(self, images):\n"
        "        return super().forward(images.view(len(images), -1))\n",
        encoding="utf-8",
    )
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/mine.yaml").write_text("_target_: my_networks.Net", encoding="utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    result = stoker.run(f"data.root={pets}", "model=mine")
    assert result["metrics"]["test_accuracy"] == 1


def test_every_key_in_the_docs_exists():
    pages = [PROJECT / "README.md", *PROJECT.glob("docs/*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    keys = set(
        re.findall(
            r"`((?:data|loader|model|module|optim|trainer|augment|sampler|task)\.[a-z_]+)[`=]", text
        )
    )
    choices = [
        f"{group}={path.stem}"
        for group in ("data", "model", "sampler", "task")
        for path in options(CONF)[group]
    ]
    configs = [compose([choice]) for choice in choices]
    assert len(keys) > 20
    assert not [
        key for key in keys if all(OmegaConf.select(c, key, default=...) is ... for c in configs)
    ]


def test_imports_point_down_the_layers():
    for depth, layer in enumerate(LAYERS):
        forbidden = [f"stoker.{above}" for above in ["cli", *LAYERS[:depth]]]
        forbidden += ["hydra", "omegaconf"] * (depth > LAYERS.index("config"))
        forbidden += ["lightning", "transformers"] * (depth >= LAYERS.index("extras"))
        for path in (PROJECT / "src/stoker" / layer).glob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    name = getattr(node, "module", None) or node.names[0].name
                    assert not name.startswith(tuple(forbidden)), f"{path} imports {name}"
