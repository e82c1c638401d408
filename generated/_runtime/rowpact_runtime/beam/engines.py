"""Each process loads a model once, when a row first needs it, and its threads share the copies."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from ..core.engine import Engine, Model

_loading = threading.Lock()
_loaded: dict[Model, "_Copies"] = {}


class _Copies:
    def __init__(self, model: Model) -> None:
        self.all = model.load_copies() if hasattr(model, "load_copies") else [model.load()]
        self.free: SimpleQueue[Engine] = SimpleQueue()
        for engine in self.all:
            self.free.put(engine)


@contextmanager
def engine_for(model: Model) -> Iterator[Engine]:
    """Wait for a copy that is free."""
    with _loading:
        if model not in _loaded:
            _loaded[model] = _Copies(model)
    copies = _loaded[model]
    if getattr(copies.all[0], "thread_safe", False):
        yield copies.all[0]
        return
    engine = copies.free.get()
    try:
        yield engine
    finally:
        copies.free.put(engine)
