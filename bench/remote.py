"""A generator that runs in a process of its own, one step at a time."""

import contextlib
import multiprocessing
import os
import pkgutil
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from models.program import Failure


def _serve(connection: Connection, generator: str, case: object) -> None:
    # What libraries print must stay out of the table.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        for result in pkgutil.resolve_name(generator)(case):
            connection.send(result)
            if not connection.recv():
                break
    except Exception as error:
        traceback.print_exc(limit=-4)
        connection.send(Failure(f"{type(error).__name__}: {str(error)[:300]}"))


class Remote:
    """The first step starts at once. A crash or a hang there costs this Remote's results alone."""

    def __init__(self, generator: str, case: object, timeout: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.timeout = timeout
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, generator, case))
        self.process.start()
        far_end.close()

    def result(self) -> Any:
        """What the step under way yields. Raises Failure."""
        try:
            if not self.connection.poll(self.timeout):
                self.process.kill()
                raise Failure(f"no answer in {self.timeout:g} s")
            result = self.connection.recv()
        except (EOFError, OSError) as error:
            raise Failure("its process died") from error
        if isinstance(result, Failure):
            raise result
        return result

    def next_result(self) -> Any:
        with contextlib.suppress(OSError):
            self.connection.send(True)
        return self.result()

    def stop(self) -> None:
        """Lets the process end, without waiting for it."""
        with contextlib.suppress(OSError):
            self.connection.send(False)

    def close(self) -> None:
        self.stop()
        self.process.join(10)
        self.process.kill()
        self.process.join()
