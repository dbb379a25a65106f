"""The differences between executors: concurrency, submission, cancellation and lost workers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class ExecutorAdapter:
    """An executor whose futures can be cancelled without affecting a running task.

    Attributes:
        executor: The user's executor.
        discards_running_tasks: Whether cancelling a future, or leaving the executor's `with` block,
            discards the result of a running task.
    """

    discards_running_tasks = False

    def __init__(self, executor: Executor) -> None:
        self.executor = executor

    @property
    def shares_process(self) -> bool:
        """Whether a crash of a task also ends the calling process."""
        return isinstance(self.executor, ThreadPoolExecutor)

    def get_worker_count(self) -> int:
        """Return the concurrency of a standard-library pool, and 1 for an unknown executor."""
        return getattr(self.executor, "_max_workers", 1)  # There is no public accessor.

    def submit_task(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """Schedule `function(*arguments)`."""
        return self.executor.submit(function, *arguments)

    def is_worker_loss(self, error: BaseException) -> bool:
        """Return whether a future's `error` means that its worker died."""
        return isinstance(error, BrokenExecutor)


class DaskAdapter(ExecutorAdapter):
    """The executor of a Dask client. Its futures never report that they are running."""

    discards_running_tasks = True
    executor: Any

    def get_worker_count(self) -> int:
        """Count the tasks that can run at once under the executor's `resources` and `workers`."""
        client = self.executor._client
        if client.status != "running":
            return 0
        workers = client.scheduler_info(n_workers=-1).get("workers", {})
        return sum(self._count_slots(address, worker) for address, worker in workers.items())

    def submit_task(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """Schedule `function(*arguments)`. By default Dask would merge equal calls."""
        return self.executor.submit(function, *arguments, pure=False)

    def is_worker_loss(self, error: BaseException) -> bool:
        """Return whether Dask has given up on a task whose workers died."""
        return isinstance(error, sys.modules["distributed"].KilledWorker)

    def _count_slots(self, address: str, worker: Mapping[str, Any]) -> int:
        options = self.executor._kwargs
        allowed = options.get("workers")
        if allowed is not None and not options.get("allow_other_workers"):
            identifiers = {address, address.partition("://")[2], worker["name"], worker["host"]}
            if identifiers.isdisjoint([allowed] if isinstance(allowed, str | int) else allowed):
                return 0
        resource_limits = [
            int(worker["resources"].get(name, 0) / amount)
            for name, amount in (options.get("resources") or {}).items()
            if amount > 0
        ]
        return min([worker["nthreads"], *resource_limits])


def adapt_executor(executor: Executor) -> ExecutorAdapter:
    """Wrap a `concurrent.futures` executor or a Dask client."""
    distributed = sys.modules.get("distributed")
    if distributed is not None:
        if isinstance(executor, distributed.Client):
            executor = executor.get_executor()
        if isinstance(executor, distributed.cfexecutor.ClientExecutor):
            return DaskAdapter(executor)
    if isinstance(executor, type) or not hasattr(executor, "submit"):
        raise TypeError(
            f"Expected `executor` to be a concurrent.futures.Executor, got {executor!r}. Pass, for "
            "example, ThreadPoolExecutor(4)."
        )
    return ExecutorAdapter(executor)
