"""An error names its real cause, and the advice in it works."""

import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import stoker
from stoker import UserError
from stoker.readers.bucket import _refusal

from fixtures import CONF_FILES, PLANTED, PROJECT, noise, write
from image_fixtures import TINY_RUN, write_image


def test_a_missing_import_inside_a_target_is_named(monkeypatch):
    write(Path("my_package/__init__.py"), "")
    write(Path("my_package/network.py"), "import absent_library")
    monkeypatch.syspath_prepend(Path.cwd())
    for key in ("model._target_", "data.collate_fn", "loader.worker_init_fn"):
        with pytest.raises(UserError, match="No module named 'absent_library'"):
            stoker.run(*PLANTED, "loader.num_workers=1", f"{key}=my_package.network.Network")


def test_terminal_escapes_do_not_reach_the_console(capsys):
    rows = "".join(f"text {n},{'a' if n % 2 else chr(27) + '[2Jb'}\n" for n in range(20))
    table = write(Path("texts.csv"), f"text,label\n{rows}")
    stoker.run("data=text", f"data.root={table}", "model=text_scratch", "trainer.max_epochs=1")
    said = "".join(capsys.readouterr())
    assert "\x1b" not in said and "\\x1b[2Jb" in said
    assert str(UserError("a\x1b]0;title\x07\r")) == "a\\x1b]0;title\\x07\\r"


class FillsTheGpu(Callback):
    def on_before_backward(self, *arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 98.00 MiB. GPU 0 has")


def test_running_out_of_gpu_memory_names_the_batch_size():
    with pytest.raises(UserError, match=r"98\.00 MiB\.\nLower loader\.batch_size, which is 8"):
        stoker.run(*PLANTED, f"+callbacks.full._target_={__name__}.FillsTheGpu")


def test_every_key_and_option_that_the_source_names_exists():
    files = CONF_FILES
    keys = {key for path in files for key in re.findall(r"(\w+):", path.read_text("utf-8"))}
    options = {f"{path.parent.name}={path.stem}" for path in files}
    groups = "|".join({path.parent.name for path in files})
    named = set()
    for path in (PROJECT / "src").rglob("*.py"):
        for line in re.findall(r'"[^"\n]* [^"\n]*"', path.read_text("utf-8")):
            named |= {*re.findall(rf"(?<![\w.{{(])((?:{groups})=[a-z]\w+)", line)}
            typed = re.findall(r"(?<![\w.{+])(?:data|loader|augment)\.([a-z_]+)=", line)
            assert keys >= {*typed}, (path, line)
    # `task=tune` writes this option.
    assert len(named) > 20 and named - options <= {"loader=tuned"}


@pytest.mark.parametrize("augment", ["imagenet", "torchvision", "albumentations"])
def test_a_flip_is_noticed_for_mirrored_classes_and_the_advice_works(augment):
    for number in range(8):
        write_image(
            Path(f"arrows/{['left', 'right'][number % 2]}/{number}.png"), noise(20, 20, number)
        )
    command = ("data=image_folder", "data.root=arrows", *TINY_RUN, f"augment={augment}")
    command += ("loader=single", "trainer.max_epochs=1")
    with pytest.raises(UserError, match="would turn 'left' into 'right'") as raised:
        stoker.run(*command)
    for advice in re.findall(r"pass (\S+)\n", str(raised.value)):
        assert stoker.run(*command, advice.strip("'\""))["status"] == "finished"


@pytest.mark.parametrize(
    "error", [OSError("Forbidden: b/o"), type("HttpError", (Exception,), {"code": 401})()]
)
def test_a_refusal_from_google_storage_is_no_network_fault(error):
    assert "may not be read" in str(_refusal("gs://b/o", error))
