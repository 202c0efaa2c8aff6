"""A stream's reads and writes, made on the caller's thread.

The library works on threads of its own. Ctrl-C cannot wake one of those from a pipe or a socket
that has stalled, and some streams belong to the thread that made them.
"""

import errno
import io
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import IO, Any, TypeVar

from ._errors import from_native

_Result = TypeVar("_Result")
_ABANDONED = object()


class _Relay:
    """The stream that the library sees. It makes one call at a time."""

    def __init__(self) -> None:
        #: A method's name and its argument, or `None` when the work has ended.
        self.calls: SimpleQueue[tuple[str, Any] | None] = SimpleQueue()
        self.answers: SimpleQueue[Any] = SimpleQueue()

    def read(self, size: int) -> Any:
        return self._ask("read", size)

    def write(self, data: bytes) -> Any:
        return self._ask("write", data)

    def _ask(self, method: str, argument: Any) -> Any:
        self.calls.put((method, argument))
        answer = self.answers.get()
        if answer is _ABANDONED:
            self.answers.put(answer)
            raise InterruptedError
        return answer


def relayed(stream: IO[bytes], work: Callable[[Any], _Result]) -> _Result:
    """Runs `work` on a stand-in for `stream`, and waits for it to end whatever happens."""
    relay = _Relay()
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(relay))
        except BaseException as error:
            outcome.set_exception(error)
        relay.calls.put(None)

    # A daemon, so that an interrupt just as it starts cannot hold up the exit.
    worker = threading.Thread(target=run, daemon=True)
    try:
        worker.start()
    except RuntimeError:
        # Python 3.12 starts no thread from `atexit`, where a last checkpoint may be saved.
        return work(stream)
    try:
        for method, argument in iter(relay.calls.get, None):
            answer = getattr(stream, method)(argument)
            # From a raw stream, `None` means that nothing was moved. Others may just not count.
            if answer is None and (method == "read" or isinstance(stream, io.RawIOBase)):
                message = f"the stream is not ready to {method}; it must be a blocking one"
                raise from_native("Io", message, "python.stream", number=errno.EAGAIN)
            relay.answers.put(answer)
    finally:
        relay.answers.put(_ABANDONED)
        worker.join()
    return outcome.result()
