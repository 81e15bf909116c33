"""A system call filter for what Landlock leaves open: the network, and the metadata of files."""

import ctypes
import errno
import platform
import socket
import struct
from dataclasses import dataclass

from kernelgrove.profiling.sandbox.landlock import checked


@dataclass(frozen=True)
class _Numbers:
    architecture: int
    sockets: tuple[int, ...]
    """socket and socketpair."""
    connect: int
    refused: tuple[int, ...]
    """add_key, request_key, keyctl, shmget, shmat and io_uring_setup."""
    ignored: tuple[int, ...]
    """The chmod, chown, utime and xattr families. They report success, because linkers and shutil use them."""


_NEWER = (452, 463, 466, 469)
_MACHINES = {
    "x86_64": _Numbers(
        0xC000003E,
        (41, 53),
        42,
        (248, 249, 250, 29, 30, 425),
        (90, 91, 268, 92, 93, 94, 260, 132, 235, 261, 280, 188, 189, 190, 197, 198, 199, *_NEWER),
    ),
    "aarch64": _Numbers(
        0xC00000B7, (198, 199), 203, (217, 218, 219, 194, 196, 425), (52, 53, 54, 55, 88, 5, 6, 7, 14, 15, 16, *_NEWER)
    ),
}
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_IGNORE, _REFUSE, _ABSENT = _FAIL_WITH | 0, _FAIL_WITH | errno.EPERM, _FAIL_WITH | errno.ENOENT
_X32_CALLS = 0x40000000
_PR_SET_SECCOMP, _FILTER_MODE = 22, 2
_Instruction = tuple[int, int, int, int]


def is_supported() -> bool:
    return platform.machine() in _MACHINES


def install(has_own_network: bool) -> None:
    """In a network namespace of its own a process may connect, as compute-sanitizer does to its target."""
    program = _program(_MACHINES[platform.machine()], has_own_network)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    checked("prctl", _PR_SET_SECCOMP, _FILTER_MODE, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def _program(numbers: _Numbers, has_own_network: bool) -> list[_Instruction]:
    # CUDA listens on a Unix socket, so those may be made. Without `connect`, only a datagram could reach anything.
    unix_streams_only = [
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        *_unless_equal(socket.AF_UNIX, _REFUSE),
        (_LOAD, 0, 0, _SECOND_ARGUMENT),
        (_AND, 0, 0, 0xF),
        *_if_equal(socket.SOCK_STREAM, _ALLOW),
        *_if_equal(socket.SOCK_SEQPACKET, _ALLOW),
        (_RETURN, 0, 0, _REFUSE),
    ]
    program = [(_LOAD, 0, 0, _ARCHITECTURE), *_unless_equal(numbers.architecture, _REFUSE), (_LOAD, 0, 0, _NUMBER)]
    program += [(_IF_AT_LEAST, 0, 1, _X32_CALLS), (_RETURN, 0, 0, _REFUSE)]
    for number in numbers.refused:
        program += _if_equal(number, _REFUSE)
    for number in numbers.ignored:
        program += _if_equal(number, _IGNORE)
    # Namespaces do not cover vsock. CUDA looks for optional daemons, and must find them absent.
    no_vsock = [(_LOAD, 0, 0, _FIRST_ARGUMENT), *_if_equal(socket.AF_VSOCK, _REFUSE), (_RETURN, 0, 0, _ALLOW)]
    sockets = no_vsock if has_own_network else unix_streams_only
    program += _if_equal(numbers.connect, _ALLOW if has_own_network else _ABSENT)
    for number in numbers.sockets:
        program += [(_IF_EQUAL, 0, len(sockets), number), *sockets]
    return [*program, (_RETURN, 0, 0, _ALLOW)]


def _if_equal(value: int, action: int) -> list[_Instruction]:
    return [(_IF_EQUAL, 0, 1, value), (_RETURN, 0, 0, action)]


def _unless_equal(value: int, action: int) -> list[_Instruction]:
    return [(_IF_EQUAL, 1, 0, value), (_RETURN, 0, 0, action)]
