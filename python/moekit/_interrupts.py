"""Runs Python's signal handlers during a long C call, so that Ctrl-C does not wait for its end.

C calls back into Python between chunks of work, and any Python code on the main thread runs the
pending handlers. An exception from a handler cannot pass through C, so it is kept here, C is told
to stop, and the exception is raised again once C has returned.
"""

from collections.abc import Generator
from ctypes import CFUNCTYPE, c_bool, c_void_p

Check = CFUNCTYPE(c_bool, c_void_p)

_raised: list[BaseException] = []


def _answers() -> Generator[bool, None, None]:
    """Yields whether to stop.

    A function would not do, because handlers run as it is entered, before its `try`. A generator
    is resumed inside its `try`.
    """
    stop = False
    while True:
        try:
            yield stop
            while True:
                yield False
        except GeneratorExit:
            return
        except BaseException as exception:
            _raised[:] = [exception]
            stop = True


_generator = _answers()
next(_generator)
check = Check(_generator.send)


def in_handler() -> bool:
    """Whether a signal handler is running in the middle of a C call."""
    return bool(_generator.gi_running)  # type: ignore[attr-defined]


def take_exception() -> BaseException:
    """What a handler raised to stop the call that has just failed."""
    return _raised.pop() if _raised else KeyboardInterrupt()
