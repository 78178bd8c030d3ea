"""A run or a loader that is interrupted goes on exactly, whatever its data and its workers."""

from itertools import chain, islice
from pathlib import Path

import pytest
import torch

import stoker

from fixtures import (
    PLANTED,
    assert_ends_alike,
    assert_resumes_exactly,
    points,
    result_of,
    same_batches,
    stop,
    stopping_at,
    write,
    write_recordings,
)
from image_fixtures import TINY_RUN, write_dataset
from text_fixtures import as_csv, reviews

pytestmark = pytest.mark.slow

DATASET = (*PLANTED, "+data.train.suits_threads=true", "model.dropout=0.3", "model.width=8")
EXECUTORS = {
    "no workers": ("loader.engine=auto", "loader.num_workers=0"),
    "threads": ("loader.engine=threads", "loader.num_workers=3"),
    "processes": ("loader.engine=processes", "loader.num_workers=2"),
}
# A run has two epochs of three batches, so between them the executors stop after every batch.
STOPS = {"no workers": (1, 4), "threads": (2, 6), "processes": (3, 5)}


def images(home):
    small = (*TINY_RUN, "loader.batch_size=12", "model.dropout=0.3")
    return "data=image_folder", f"data.root={write_dataset(home / 'pets')}", *small


def text(home):
    root = write(home / "a.csv", as_csv(reviews(80)))
    small = ("model=text_scratch", "model.width=8", "loader.batch_size=4")
    return "data=text", f"data.root={root}", *small, "trainer.limit_train_batches=3"


def text_stream(home):
    return "data=text_stream", *text(home)[1:], "data.steps_per_epoch=4"


def arrays(home):
    return *points(home / "a.npz", "values", count=80)[0], "callbacks=ema"


def dataset(home):
    return *DATASET, "sampler=weighted", "loader.batch_size=12"


def user_fields(home):
    given = (f"+data.train.folder={write_recordings(home)}", "+data.train.length=16")
    small = ("model.width=8", "loader.batch_size=12")
    return "data=custom", "data.train._target_=own_fields.sounds", *given, *small


@pytest.fixture(scope="module", params=[images, text, text_stream, arrays, dataset, user_fields])
def unbroken(request, tmp_path_factory):
    """The command for a kind of data, and the folder of its run that never stopped."""
    home = tmp_path_factory.mktemp("unbroken")
    command = (*request.param(home), "trainer.max_epochs=2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_CACHE", str(home / "cache"))
        stoker.run(*command, "loader.num_workers=0", f"run_dir={home / 'run'}")
    assert torch.load(home / "run/checkpoints/last.ckpt")["global_step"] == 6
    return command, home / "run"


def assert_loader_resumes(command, stopped_with, resumed_with, batches):
    made = [stoker.datamodule(*command, *workers) for workers in (stopped_with, resumed_with)]
    first, second = (data.train_dataloader() for data in made)
    epochs = chain.from_iterable([first] * 9)
    for _ in islice(epochs, batches):
        pass
    torch.save(first.state_dict(), "state.pt")
    second.load_state_dict(torch.load("state.pt", weights_only=True))
    resumed = chain.from_iterable([second] * 9)
    assert same_batches([*islice(resumed, 7)], [*islice(epochs, 7)])
    for data in made:
        data.close()


@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_interrupted_run_or_loader_resumes_exactly(unbroken, executor):
    """The last part of each is left to another executor, as that may change at a resume."""
    (command, whole), names = unbroken, [*EXECUTORS]
    workers, others = EXECUTORS[executor], EXECUTORS[names[names.index(executor) - 1]]
    early, late = STOPS[executor]
    assert_loader_resumes(command, workers, others, late)

    stop(*command, *workers, "run_dir=cut", stopping_at(early))
    stop("resume=cut", stopping_at(late))
    assert result_of("cut")["status"] == "stopped"
    stoker.run("resume=cut", *others)
    assert_ends_alike(whole, Path("cut"))


@pytest.mark.parametrize(
    ("overrides", "stops"),
    [
        (["trainer.accumulate_grad_batches=2", "loader.batch_size=5"], [1, 4, 7, 9]),
        (["trainer.max_steps=5", "sampler=deferred", "loader.batch_size=12"], [2, 3, 4]),
    ],
    ids=str,
)
def test_so_does_a_run_whose_steps_are_counted_otherwise(overrides, stops):
    assert_resumes_exactly([*DATASET, *overrides], stops)


def test_so_do_the_thresholds_of_tags():
    assert_resumes_exactly([*points(kind="tags")[0], "callbacks=ema"], [2, 4])
