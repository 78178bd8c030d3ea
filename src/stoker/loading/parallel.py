"""Do a long job on threads, in order, with a progress bar."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from stoker.console import progress_bar
from stoker.loading.host import spread_over_node


def in_parallel(
    make: Callable[[int], Any],
    count: int,
    *,
    threads: int,
    chunk: int,
    label: str,
    on_end: Callable[[], object] = lambda: None,
) -> Iterator[Any]:
    """`make(0)`, `make(1)` and so on in order, with a progress bar and few results held at once.

    `on_end` is called before the threads are waited for, also after an error or Ctrl-C.
    """
    pending: deque[Future[list[Any]]] = deque()
    starts = deque(range(0, count, chunk))

    def make_chunk(start: int) -> list[Any]:
        return [make(row) for row in range(start, min(start + chunk, count))]

    pool = ThreadPoolExecutor(threads, initializer=spread_over_node)
    with pool, progress_bar(label, count) as bar, ExitStack() as ending:
        ending.callback(on_end)
        while starts or pending:
            while starts and len(pending) < 2 * threads:
                pending.append(pool.submit(make_chunk, starts.popleft()))
            results = pending.popleft().result()
            bar.update(len(results))
            yield from results
