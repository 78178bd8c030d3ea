"""The one loader type: a plan, run by an engine."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

from stoker.errors import SampleError
from stoker.loading.plan import Schedule, Step
from stoker.loading.processes import ProcessEngine
from stoker.loading.settings import Settings
from stoker.loading.threads import InlineEngine, ThreadEngine
from stoker.loading.worker import Fetcher, raising


class Engine(Protocol):
    """Decides where a fetcher runs, and nothing about what it makes."""

    def run(
        self, split: str, steps: Iterator[Step], worker_seed: int | None = None
    ) -> Generator[Any, None, None]:
        """Yield the batch of each step, or `Failed` in its place.

        Workers start when the first batch is asked for. `worker_seed` is the base of the seeds
        that worker processes start with.
        """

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
    # If set, a batch that cannot be made is yielded as `Failed`, and the epoch goes on.
    yields_failures: bool = False

    def __len__(self) -> int:
        # Lightning refuses an empty loader, though a rank may have no share of a small split.
        return max(1, len(self.plan))

    def __iter__(self) -> Iterator[Any]:
        epoch, step = self.position() or (self.epoch, 0)
        self.epoch, name = epoch + 1, self.fetcher_name(self.split)

        def run(steps: Iterator[Step]) -> Generator[Any, None, None]:
            outcomes = self.engine.run(name, steps)
            return outcomes if self.yields_failures else raising(outcomes)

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
