from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import UserError
from stoker.core.annotations import class_made_by
from stoker.runs.build import target_of
from stoker.runs.config.check import check_config, mode_of
from stoker.runs.config.compose import compose
from stoker.runs.config.overrides import quote_override

from fixtures import CHOICES, slow

PATHS = [
    "数据/猫",
    "my pets (1)",
    "[old]/a=b",
    "~/pets",
    "PROGRA~1",
    "C:\\Users\\me\\",
    "\\\\nas\\share",
]
PATHS += ["2024_01", "007", "1e5", "true", "a,b", "it's", "{x}", "range(3)", "100%"]


@pytest.mark.parametrize("path", PATHS)
def test_paths_need_no_quoting(path):
    cfg = compose(["data=arrays", f"data.root={path}", f"run_dir={path}"])
    assert cfg.data.root == cfg.run_dir == path


@settings(max_examples=25)
@given(st.text("aé猫1 \\/'\"=,:()[]{}~#*@+-_.", min_size=1, max_size=12))
@pytest.mark.slow
def test_any_path_survives(path):
    assert compose(["data=arrays", f"data.root=x{path}"]).data.root == f"x{path}"


def test_quotes_null_and_interpolations_still_work(tmp_path):
    cfg = compose(
        ["data=arrays", "data.root='a b'", "data.val=null", "run_dir=runs/${seed}", "run_id=网络"]
    )
    assert (cfg.data.root, cfg.data.val, cfg.run_dir, cfg.run_id) == (
        "a b",
        None,
        "runs/0",
        "网络",
    )
    (tmp_path / "${seed}").mkdir()
    assert compose(["data=arrays", f"data.root={tmp_path / '${seed}'}"]).data.root == str(
        tmp_path / "${seed}"
    )


def test_commas_sweep_unless_the_whole_is_a_path(tmp_path):
    assert quote_override("data.root=猫,2024_01", sweeping=True) == "data.root='猫','2024_01'"
    assert quote_override("loader.num_workers=0,2", sweeping=True) == "loader.num_workers=0,2"
    (tmp_path / "cwd" / "a,b").mkdir()
    assert quote_override("data.root=a,b", sweeping=True) == "data.root='a,b'"


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.slow
def test_every_option_composes_and_passes_the_check(choice):
    needed = {"data=custom": "data.train._target_=builtins.list"}
    cfg = compose([choice, needed.get(choice, "data.root=folder")])
    check_config(cfg)
    assert issubclass(class_made_by(target_of(cfg, "data")), stoker.DataModule)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loader=windows_save", "Did you mean loader=windows_safe?"),
        ("loadr=single", "Did you mean loader?"),
        ("loader.num_worker=2", "Did you mean loader.num_workers?"),
        ("data.batch_size=2", "Did you mean loader.batch_size?"),
        ("+loader.workers=2", "Did you mean loader.num_workers?"),
        ("+data.val_shore=2", "Did you mean data.val_share?"),
        ("loader.num_workers=0,2", "add -m"),
        ("cifar", "Write key=value"),
        ("loader.num_workers=-1", "loader.num_workers=-1 is not valid"),
        ("loader.batch_size=0", "loader.batch_size=0 is not valid"),
        ("loader.engine=thread", "'threads' or 'processes'"),
        ("data.val_share=1", "less than 1"),
        ("model.width=big", "model.width=big is not valid"),
        ("data.cache=ram", "'memory'"),
        ("optim.lr=fast", "optim.lr=fast is not valid"),
        ("seed=null", "seed=null is not valid"),
        ("trainer.max_epochs=1.5", "trainer.max_epochs=1.5 is not valid"),
        ("trainer.limit_val_batches=x", "trainer.limit_val_batches=x is not valid"),
        ("model._target_=no.such.Net", "model._target_=no.such.Net cannot be imported"),
        ("run_dir=${nothing}", "run_dir cannot be resolved"),
    ],
)
def test_mistakes_are_explained(override, message):
    with pytest.raises(UserError) as raised:
        check_config(compose(["data=arrays", override]))
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("metric", "mode"),
    [
        *((name, "min") for name in ("val_loss", "val/mae", "val_dice_loss", "val_top5_error")),
        *(
            (name, "max")
            for name in ("val_accuracy", "val/acc", "val_macro_f1", "val_acc5", "mIoU")
        ),
        *((name, None) for name in ("val_score", "val_neg_loss", "val_glossary")),
    ],
)
def test_a_metrics_name_gives_its_direction(metric, mode):
    assert mode_of(metric) == mode


def test_an_unknown_direction_is_asked_for_and_a_typed_one_is_obeyed(capsys):
    with pytest.raises(UserError, match=r"val_score does not say.*monitor\.mode=min or"):
        stoker.datamodule("data=projectiles", "monitor.metric=val_score")
    typed = compose(["data=projectiles", "monitor.mode=max"])
    check_config(typed)
    assert typed.monitor.mode == "max" and "the worst val_mae" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["d${seed}", slow("${oops}")])
def test_a_path_that_looks_like_an_interpolation_is_the_one_trained_on(name):
    for folder, labels in {name: ["right", "too"], "d0": ["other", "data"]}.items():
        Path(folder).mkdir()
        np.savez(f"{folder}/a.npz", x=np.arange(20.0)[:, None], y=labels * 10)
    command = ("data=arrays", f"data.root={name}", "model.width=4", "trainer.max_epochs=1")
    assert stoker.run(*command, "run_dir=r")["data"]["classes"] == ["right", "too"]
    for again in (["resume=r", "trainer.max_epochs=2"], ["task=eval", "checkpoint=r"]):
        assert stoker.run(*again)["data"]["classes"] == ["right", "too"]
