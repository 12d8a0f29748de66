"""`graph`, `jit` and `graph_cache`: short ways to make and keep graphs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from fusewright.cudnn.enums import data_type, heur_mode
from fusewright.cudnn.graphs import pygraph
from fusewright.system import forks
from fusewright.system.bounded import BoundedCache

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


@contextlib.contextmanager
def graph(
    handle: int | None,
    name: str = "cudnn_graph",
    io_data_type: data_type = data_type.HALF,
    intermediate_data_type: data_type = data_type.FLOAT,
    compute_data_type: data_type = data_type.FLOAT,
) -> Iterator[tuple[pygraph, list[Any]]]:
    """Yields a new graph and an empty list, as cuDNN's does."""
    yield pygraph(name, io_data_type, intermediate_data_type, compute_data_type, handle), []


def jit(heur_modes: heur_mode | Sequence[heur_mode] = heur_mode.A, **kwargs: Any) -> _Decorator:
    """Decorates a function that returns a graph and tensors, so that it returns the built graph and their uids."""
    modes = [heur_modes] if isinstance(heur_modes, heur_mode) else heur_modes
    lock = forks.lock()  # under `graph_cache`, several threads get one graph

    def decorate(describe: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(describe)
        def built(*args: Any, **options: Any) -> tuple[pygraph, list[int]]:
            made, tensors = describe(*args, **options)
            if not made._built:
                with lock:
                    if not made.get_execution_plan_count():
                        made.build(modes)
            return made, [item.get_uid() for item in tensors]

        return built

    return decorate


def graph_cache(key_fn: Callable[..., Hashable], maxsize: int = 256) -> _Decorator:
    """Caches a function's results by `key_fn` of its arguments. Beyond `maxsize`, the oldest is dropped."""

    def decorate(make: Callable[..., Any]) -> Callable[..., Any]:
        kept = BoundedCache[Hashable, Any](maxsize)

        @functools.wraps(make)
        def cached(*args: Any, **kwargs: Any) -> Any:
            key = key_fn(*args, **kwargs)
            with contextlib.suppress(KeyError):
                return kept[key]
            made = make(*args, **kwargs)
            return kept.store(key, kept.setdefault(key, made))  # another thread may have been first

        return cached

    return decorate
