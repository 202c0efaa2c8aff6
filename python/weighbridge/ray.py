"""`convert` on a Ray cluster: a task for each shard, and one that publishes them.

Ray schedules and retries. Every node needs this package, and must see the source and the
destination under the same paths. Only reports pass through Ray, never weights.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, Unpack

from . import _jobs
from ._errors import Error, IoError, fault, require
from ._options import ConvertOptions
from ._progress import listening
from ._reports import Report
from ._types import Path, Progress

__all__ = ["convert"]


def convert(
    source: Path,
    destination: Path,
    *,
    threads: int | None = None,
    task_options: Mapping[str, Any] | None = None,
    progress: Progress = None,
    **options: Unpack[ConvertOptions],
) -> Report:
    """Writes the same files as `weighbridge.convert`, whose `options` it takes.

    `max_shard_size` decides how many tasks there are. Shards that an earlier attempt finished are
    kept. Each task reserves `threads` cores: by default its share of the cluster's, but no more
    than the smallest node has. `task_options`, such as `max_retries`, go to Ray for every task.
    """
    _check(source, options)
    ray = require("ray", "weighbridge.ray")
    settings = {"retry_exceptions": [IoError], **(task_options or {})}
    paths = os.getcwd(), os.fspath(source), os.fspath(destination)
    run, started = ray.remote(_run), []

    def start(cores: int, **flags: Any) -> Any:
        task = run.options(**{"num_cpus": cores, **settings})
        started.append(task.remote(*paths, {**options, "threads": cores, **flags}))
        return started[-1]

    with _tasks(ray, started), listening(progress) as listener:
        plan: Report = ray.get(start(1, dry_run=True))
        if options.get("dry_run"):
            return plan
        # A side file or an index is no shard, so a few of the tasks find nothing to do.
        count, cores = len(plan.files), _cores(ray)
        share = threads or max(1, min(*cores, sum(cores) // count))
        waiting = [start(share, worker=f"{n}/{count}", resume=True) for n in range(1, count + 1)]
        notes, done = [], 0
        while waiting:
            [ended], waiting = ray.wait(waiting)
            part: Report = ray.get(ended)
            notes += part.notes if part.files else []
            done += part.bytes
            if listener:
                listener(done, plan.bytes)
        report: Report = ray.get(start(threads or min(cores), finish=True, resume=False))
        if listener:
            listener(report.bytes, report.bytes)
    return dataclasses.replace(report, notes=list(dict.fromkeys([*report.notes, *notes])))


def _check(source: object, options: Mapping[str, Any]) -> None:
    for name in ("worker", "finish"):
        if name in options:
            raise fault("python.option", f"weighbridge.ray.convert sets {name} itself")
    if not options.get("resume", True):
        raise fault("python.option", "weighbridge.ray.convert always resumes")
    adapters = options.get("lora")
    inputs = [source, options.get("base")]
    inputs += adapters if isinstance(adapters, list | tuple) else [adapters]
    if any(isinstance(model, Mapping) for model in inputs) or source == "-":
        raise fault("python.option", "each task opens the inputs itself, so they must be paths")


def _cores(ray: ModuleType) -> list[int]:
    """The cores of each node that has any. A cluster that scales up from none counts as one."""
    counts = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    return [count for count in counts if count] or [1]


@contextlib.contextmanager
def _tasks(ray: ModuleType, started: list[Any]) -> Iterator[None]:
    """On a failure, stops the tasks, and raises an error of ours as if it had happened here."""
    try:
        yield
    except BaseException as failure:
        for task in started:
            # Ray can abort this process if a task is cancelled just as its result arrives.
            ended, _ = ray.wait([task], timeout=0)
            if not ended:
                ray.cancel(task)
        if isinstance(failure, ray.exceptions.RayTaskError) and isinstance(failure.cause, Error):
            raise failure.cause from None
        raise


def _run(folder: str, source: str, destination: str, options: dict[str, Any]) -> Report:
    """One task. Paths stay as they were given, since an importance matrix's is in the output."""
    if not os.path.isdir(folder):
        if not all(os.path.isabs(path) or "://" in path for path in (source, destination)):
            raise fault("python.option", f"a node has no folder {folder!r}: give absolute paths")
        folder = os.curdir
    with contextlib.chdir(folder):
        report = _jobs.convert(source, destination, **options)
    # Every worker would send the whole model's list.
    return dataclasses.replace(report, tensors=[], fallbacks=[]) if "worker" in options else report
