"""A bounded thread pool and progress reporting, for long jobs."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from rich import progress
from rich.console import Console
from rich.markup import escape

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREAD_COUNT = 32
PROGRESS_LINE_COUNT = 5


def get_core_count() -> int:
    """Return OMP_NUM_THREADS if it is set, as torch does, and otherwise the number of cores available."""
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    if thread_limit.isdigit():
        return max(1, int(thread_limit))
    available_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(available_count, MAX_THREAD_COUNT)


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, with one thread per core.

    At most two items per thread are pending, which bounds memory and the delay after Ctrl-C.
    """
    thread_count = get_core_count()
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def track_progress(items: Iterable[Item], title: str, total: int, unit: str = "") -> Iterator[Item]:
    """Yield `items`, and report progress to standard error: a bar on a terminal, otherwise a line every 20%."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    if console.is_terminal:
        yield from progress.track(items, escape(title), total, console=Console(stderr=True))
        return
    interval = max(1, math.ceil(total / PROGRESS_LINE_COUNT))
    for count, item in enumerate(items, 1):
        if count % interval == 0 or count == total:
            console.print(f"{title}: {unit}{count:,} of {total:,}", soft_wrap=True)
        yield item
