"""The threads that decode images. Pillow releases the GIL while it decodes and resizes."""

import collections
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

import threadpoolctl

Task = TypeVar("Task")
Result = TypeVar("Result")


def worker_count(workers: int, cards: int = 1) -> int:
    """`workers`, or for 0 the cores that this process may use, up to 16 for each card it feeds."""
    if workers > 0:
        return workers
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 16 * cards)


def one_thread_each() -> AbstractContextManager[object]:
    """For workers that multiply small matrices. BLAS's own threads would wait on each other, and
    on a busy machine take thirty times as long."""
    return threadpoolctl.threadpool_limits(1, "blas")


def map_ahead(
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int, ahead: int = 0
) -> Generator[Result, None, None]:
    """Results in order, computed a bounded way ahead. Closing the generator ends its threads."""
    workers = worker_count(workers)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="pib-decode")
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > max(ahead, 2 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
