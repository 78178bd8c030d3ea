import os
import sys
from pathlib import Path

import pytest

from fixtures import write

FILES = {
    "data/blobs": "_target_: own_parts.BlobData",
    "data/masks": "_target_: own_parts.MaskData\npictures: 6\nshuffle: true",
    "data/stream": "_target_: own_parts.StreamData",
    "data/fast": "_target_: own_parts.FastData",
    "module/template": """
        _target_: own_parts.Template
        net: {_target_: torch.nn.Linear, in_features: 4, out_features: 2}
        optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.1}
        scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, _partial_: true}""",
    "module/tutorial": "_target_: own_parts.Tutorial",
    "module/wrapper": "_target_: own_parts.Wrapper",
    "module/segmenter": "_target_: own_parts.Segmenter\nlr: 0.3",
    "module/gan": "_target_: own_parts.Gan\nlr: 0.01",
}


@pytest.fixture(autouse=True)
def own_conf(isolated, monkeypatch):
    """Each file holds a `_target_` and its arguments, and nothing else."""
    for name, text in FILES.items():
        write(Path(f"conf/{name}.yaml"), text)
    # Once another test has imported it, the loader searches all that a Trainer holds for its
    # transforms, which takes a second for each loader.
    monkeypatch.delitem(sys.modules, "albumentations", raising=False)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
