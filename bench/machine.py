"""Worker processes that prepare side by side, and have the machine to themselves to be timed."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from models.program import Failure

Steps = Callable[[], Iterator[Any]]


def _serve(connection: Connection) -> None:
    # A group of its own lets one signal reach the worker and the compilers that it starts.
    os.setpgid(0, 0)
    # What libraries print must stay out of the tables.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    connection.send(None)
    try:
        for result in connection.recv()():
            connection.send(result)
            connection.recv()
    except Failure as failure:
        connection.send(failure)
    except Exception as error:
        traceback.print_exc(limit=-4)
        connection.send(Failure(f"{type(error).__name__}: {str(error)[:300]}"))


class Worker:
    """A generator in a process of its own, so that a crash or a hang costs its results alone."""

    def __init__(self, steps: Steps) -> None:
        context = multiprocessing.get_context("forkserver")
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end,))
        self.process.start()
        far_end.close()
        self.connection.recv()
        self.connection.send(steps)

    def result(self, timeout: float) -> Any:
        """What the step under way yields. Raises Failure."""
        if not wait([self.connection, self.process.sentinel], timeout):
            self.signal(signal.SIGKILL)
            raise Failure(f"no answer in {timeout:g} s")
        result = Failure("its process died")
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll():
                result = self.connection.recv()
        if isinstance(result, Failure):
            raise result
        return result

    def next_result(self, timeout: float) -> Any:
        with contextlib.suppress(OSError):
            self.connection.send(None)
        return self.result(timeout)

    def signal(self, number: int) -> None:
        assert self.process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Machine:
    """All the workers of a run. `preload` names modules that are imported once for them all."""

    def __init__(self, preload: Sequence[str] = ()) -> None:
        multiprocessing.set_forkserver_preload(list(preload))
        self._workers: set[Worker] = set()
        self._turn = threading.Lock()
        self.is_closed = False

    def start(self, steps: Steps) -> Worker:
        with self._turn:
            if self.is_closed:
                raise Failure("the run was stopped")
            worker = Worker(steps)
            self._workers.add(worker)
        return worker

    def end(self, workers: Collection[Worker]) -> None:
        for worker in self._workers.intersection(workers):
            worker.signal(signal.SIGKILL)
            self._workers.discard(worker)

    @contextlib.contextmanager
    def alone(self, workers: Collection[Worker]) -> Iterator[None]:
        """Pauses all other workers. Waiting for them to finish preparing instead would hold every
        row in the GPU's memory at once, and leave no result if the run were cut short."""
        with self._turn:
            others = self._workers.difference(workers)
            for worker in others:
                worker.signal(signal.SIGSTOP)
            try:
                yield
            finally:
                for worker in others:
                    worker.signal(signal.SIGCONT)

    def close(self) -> None:
        self.is_closed = True
        # The first ends a turn that is under way, and the second a worker that was just starting.
        self.end(list(self._workers))
        with self._turn:
            self.end(list(self._workers))
