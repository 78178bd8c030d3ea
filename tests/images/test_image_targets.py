"""Tags and values of listed images."""

from pathlib import Path

import pytest

import stoker

from fixtures import predict, table, write
from image_fixtures import COLOURS, TINY_RUN

TAGS = {"bird": "flies", "cat": "fur", "dog": "fur barks"}


def listed(pets, split, header, cells):
    rows = (f"{path},{cells(path.parent.name)}\n" for path in sorted(pets.glob(f"{split}/*/*")))
    return write(Path(f"../lists/{split}.csv").resolve(), f"path,{header}\n{''.join(rows)}")


def test_tags_train_with_mixing_and_are_scored_on_a_new_list(pets):
    train, test = (listed(pets, split, "tags", TAGS.get) for split in ("train", "test"))
    command = ("data=image_list", f"data.train={train}", "data.tag_separator= ", *TINY_RUN)
    own = ("augment.mixup=0.2", "augment.color_jitter=0", "optim=adamw", "optim.lr=0.03")
    result = stoker.run(*command, *own, "trainer.max_epochs=5", "run_dir=r")
    assert result["per_class"]["drawn"]["fur"] == 5 * result["data"]["class_counts"][2]
    scored = stoker.run("task=eval", "checkpoint=r", f"input={test}", "run_dir=e")
    assert scored["metrics"]["test_map"] > 0.9
    assert [row["test_count"] for row in table("e/classes.csv")] == ["3", "3", "6"]


@pytest.mark.slow
def test_several_values_keep_the_names_of_their_columns(pets):
    def colour(name):
        return ",".join(map(str, COLOURS[name][:2]))

    train = listed(pets, "train", "red,green", colour)
    test = listed(pets, "test", "label,red,green", lambda name: f"7,{colour(name)}")
    command = ("data=image_list", f"data.train={train}", "data.label_column=[red,green]", *TINY_RUN)
    own = ("data.targets=values", "augment=none", "optim=adamw", "optim.lr=0.03")
    stoker.run(*command, *own, "trainer.max_epochs=10", "run_dir=r")
    scored = stoker.run("task=eval", "checkpoint=r", f"input={test}")
    errors = [
        abs(float(r["red"]) - COLOURS[Path(r["input"]).parent.name][0]) for r in predict("r", test)
    ]
    assert 40 > scored["per_value"]["mae"]["red"] == pytest.approx(sum(errors) / 9, 1e-3)
