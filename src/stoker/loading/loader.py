"""The one loader type: a plan, run by an engine."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from stoker.errors import SampleError
from stoker.loading.plan import Schedule, Step
from stoker.loading.processes import ProcessEngine
from stoker.loading.settings import Settings
from stoker.loading.threads import InlineEngine, ThreadEngine
from stoker.loading.worker import Fetcher


class Engine(Protocol):
    """Decides where a fetcher runs, and nothing about what it makes."""

    def run(self, split: str, steps: Iterator[Step]) -> Generator[Any, None, None]:
        """The batches of these steps, in order. Workers start when the first is asked for."""

    def explain(self, error: BaseException) -> None:
        """Add to an error what is known about the workers."""

    def close(self) -> None:
        """Stop the workers. A later `run` starts new ones."""


def make_engine(fetchers: Mapping[str, Fetcher], settings: Settings) -> Engine:
    """The engine that the settings ask for."""
    if not settings.num_workers:
        return InlineEngine(fetchers, settings)
    if settings.engine == "threads":
        return ThreadEngine(fetchers, settings)
    return ProcessEngine(fetchers, settings)


@dataclass
class Loader:
    """Each iteration gives the next epoch. Nothing happens until a batch is asked for."""

    split: str
    plan: Schedule
    engine: Engine
    # While it answers with an epoch and a step, a Trainer's position overrules `epoch`.
    position: Callable[[], tuple[int, int] | None] = lambda: None
    on_sample_error: Callable[[SampleError], None] = lambda error: None
    on_batch: Callable[[Any], None] = lambda batch: None
    # Its consumer may have batches that are already prepared, which another fetcher makes.
    fetcher_name: Callable[[str], str] = lambda split: split
    epoch: int = 0
    last_count: int = 0  # The number of samples in the latest batch.

    def __len__(self) -> int:
        # Lightning refuses an empty loader, though a rank may have no share of a small split.
        return max(1, len(self.plan))

    def __iter__(self) -> Iterator[Any]:
        epoch, step = self.position() or (self.epoch, 0)
        self.epoch, run = epoch + 1, partial(self.engine.run, self.fetcher_name(self.split))
        try:
            with closing(self.plan.batches(run, epoch, step)) as batches:
                for count, batch in batches:
                    self.last_count = count
                    self.on_batch(batch)
                    yield batch
        except Exception as error:
            self.engine.close()
            if isinstance(error, SampleError):
                self.on_sample_error(error)
            raise
