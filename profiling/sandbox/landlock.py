"""Landlock's three system calls, as linux/landlock.h defines them."""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Mapping

TRUNCATION, SCOPES = 3, 6
"""The versions that added a right for truncating files, and limits on signals and abstract sockets."""
EXECUTE, WRITE_FILE, READ_FILE, LIST, TRUNCATE = 1 << 0, 1 << 1, 1 << 2, 1 << 3, 1 << 14
READ = EXECUTE | READ_FILE | LIST
EVERYTHING = (1 << 15) - 1
_OF_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PATH_BENEATH, _ASK_VERSION, _SIGNALS_AND_ABSTRACT_SOCKETS = 1, 1, 0b11


def version() -> int:
    """Zero where there is no Landlock."""
    try:
        return _system_call(_CREATE_RULESET, 0, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0


def allow_only(rights: Mapping[str, int]) -> None:
    """From now on this thread and its descendants have these rights beneath these paths, and no others."""
    handled = struct.pack("QQQ", EVERYTHING, 0, _SIGNALS_AND_ABSTRACT_SOCKETS if version() >= SCOPES else 0)
    ruleset = _system_call(_CREATE_RULESET, handled, len(handled), 0)
    for path, allowed in rights.items():
        try:
            descriptor = os.open(path, os.O_PATH)
        except OSError:  # What cannot be opened stays forbidden.
            continue
        if fitting := allowed if stat.S_ISDIR(os.fstat(descriptor).st_mode) else allowed & _OF_FILES:
            _system_call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", fitting, descriptor), 0)
        os.close(descriptor)
    _system_call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _system_call(*args: int | bytes) -> int:
    return checked("syscall", *args)


def checked(function: str, *args: int | bytes) -> int:
    """Calls the C library, and raises if that fails."""
    words = (ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)
    if (result := getattr(ctypes.CDLL(None, use_errno=True), function)(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)
