"""Turns a C status into an exception."""

import errno
import os

from . import _interrupts, _structs


class UnsupportedError(ValueError):
    """A model, format or device that moekit does not know."""

    __module__ = "moekit"


class DeviceError(RuntimeError):
    """A device is missing, or its driver failed."""

    __module__ = "moekit"


def exception_for(error: _structs.Error) -> BaseException:
    message = error.message.decode(errors="replace")
    status = _structs.name_of(_structs.Status, error.status)
    if status == "interrupted":
        return _interrupts.take_exception()
    if status == "io":
        # Given an errno, OSError becomes FileNotFoundError and the like.
        for number in errno.errorcode:
            if message.endswith(": " + os.strerror(number)):
                return OSError(number, message)
        return OSError(message)
    kinds = {"unsupported": UnsupportedError, "memory": MemoryError, "device": DeviceError}
    return kinds.get(status, ValueError)(message)
