"""Each contender runs in a process of its own, so that its threads and memory are its own."""

import multiprocessing
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar, cast

import psutil

Arguments = ParamSpec("Arguments")
T = TypeVar("T")

_hosted: Any = None


def in_new_process(
    function: Callable[Arguments, T], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> T:
    with _process() as process:
        return process.submit(function, *args, **kwargs).result()


@contextmanager
def isolated(
    build: Callable[Arguments, T], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Iterator[T]:
    """A stand-in for an object that is built in a new process. Only its methods can be used."""
    with _process() as process:
        process.submit(_host, build, args, kwargs).result()
        yield cast(T, _Proxy(process))


def resident_megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class _Proxy:
    def __init__(self, process: ProcessPoolExecutor) -> None:
        self._process = process

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args: self._process.submit(_call, method, args).result()


def _host(build: Callable[..., Any], args: Any, kwargs: Any) -> None:
    global _hosted
    _hosted = build(*args, **kwargs)


def _call(method: str, args: Any) -> Any:
    return getattr(_hosted, method)(*args)
