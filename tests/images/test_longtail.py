import numpy as np
import pytest
from PIL import Image

import stoker
from stoker_project.data.longtail import EffectiveNumber

from fixtures import table
from image_fixtures import TINY_RUN, write_dataset


def test_only_training_is_cut_and_a_folder_keeps_its_counts_unless_asked(load, pets):
    whole, cut = load(pets, "data=longtail"), load(pets, "data=longtail", "data.imbalance=100")
    assert (whole.summary.class_counts, cut.summary.class_counts) == ([11, 11, 11], [11, 1, 1])
    for split in ("val", "test"):
        assert whole.splits[split].digest() == cut.splits[split].digest()


@pytest.mark.slow
def test_with_no_root_it_follows_the_sample_rule_of_cifar(load, closed_port):
    data = load(None, "data=longtail", f"data.url=http://127.0.0.1:{closed_port}/cifar.tar.gz")
    assert data.summary.is_sample and data.summary.class_counts[::9] == [450, 4]


def run(root, *overrides):
    return stoker.run(
        "data=longtail", f"data.root={root}", "data.imbalance=11", *TINY_RUN, *overrides
    )


@pytest.mark.plots
@pytest.mark.slow
def test_a_run_reports_each_class_and_what_was_drawn(tmp_path, capsys):
    root = write_dataset(tmp_path / "pets")
    for split in ("train", "test"):
        (root / split / "bird").rename(root / split / "=1+1")
        (root / split / "cat").rename(root / split / "猫 $x$")
    result = run(root, "sampler.num_samples=300", "trainer.max_epochs=2", "run_dir=run")
    rows = table("run/classes.csv")
    assert [(r["class"], r["group"], r["train_count"], r["test_count"]) for r in rows] == [
        ("'=1+1", "head", "11", "3"),
        ("dog", "middle", "3", "3"),
        ("猫 $x$", "tail", "1", "3"),
    ]
    assert sum(int(row["drawn"]) for row in rows) == 600 and int(rows[2]["drawn"]) > 150
    recalls = result["per_class"]["recall"]
    assert result["metrics"]["test_balanced_accuracy"] == pytest.approx(
        np.mean([*recalls.values()])
    )
    assert result["metrics"]["test_tail_accuracy"] == pytest.approx(recalls["猫 $x$"])
    assert int(table("run/confusion.csv")[1]["dog"]) == round(3 * recalls["dog"])
    assert all(Image.open(f"run/{name}.png").width > 500 for name in ("confusion", "class_counts"))
    assert "val_balanced_accuracy" in capsys.readouterr().out


@pytest.mark.slow
def test_deferred_balancing_comes_even_if_max_steps_ends_the_run(pets):
    result = run(pets, "sampler=deferred", "sampler.num_samples=80", "trainer.max_steps=20")
    assert result["per_class"]["drawn"]["dog"] > 20  # Two shuffled epochs would give about 11.


@pytest.mark.slow
def test_no_correction_and_two_corrections_are_pointed_out(pets, capsys):
    run(pets, "correction=none", "trainer.max_epochs=1")
    assert "from 11 samples to 1, with no correction" in capsys.readouterr().out
    run(pets, "module.logit_adjustment=1", "trainer.max_epochs=1")
    assert "the sampler and module.logit_adjustment each" in capsys.readouterr().err


def test_the_projects_own_weights_are_what_is_drawn_by():
    labels, rng = np.repeat([0, 1], [900, 100]), np.random.default_rng(0)
    for beta, rare_share in ((1e-9, 0.1), (1 - 1e-9, 0.5)):
        rows = EffectiveNumber(beta=beta, num_samples=20_000).order(labels, 0, rng)
        assert labels[rows].mean() == pytest.approx(rare_share, abs=0.02)
