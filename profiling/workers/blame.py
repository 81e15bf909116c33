"""Failures in words, with the line at fault and without the values of tensors."""

import re
import shutil
import signal
import sysconfig
import traceback
from pathlib import Path

import kernelgrove
from kernelgrove.core.errors import KernelgroveError, Outage
from kernelgrove.profiling.workers.protocol import Report

_MESSAGE_CHARACTERS = 2000
_NUMBER = r"(?:[-+]?\d+\.\d*(?:e[-+]?\d+)?|-?inf|nan)"
_VALUES = re.compile(rf"\b(?:tensor|array)\([-\[\d][^)]*\)?|{_NUMBER}(?:[\s,\[\]]+(?:\.\.\.[\s,]+)?{_NUMBER})+")
# The last two are how torch.save says it.
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|file write failed|unexpected pos \\d")
_AFTERMATH = "due to a previous error during capture"
_CUDA_ADVICE = re.compile(r"\n(?:Search for `|CUDA kernel errors might be).*", re.DOTALL)
_SCARCE_BYTES = 2 << 30
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), str(Path(kernelgrove.__file__).parent))


def describe(error: BaseException) -> str:
    """The error, then the innermost line that is neither a library's nor ours; failing that, the innermost."""
    if isinstance(error, KernelgroveError):
        return without_values(str(error))
    if _AFTERMATH in str(error):
        error = error.__context__ or error
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    frames = [frame for link in chain for frame in traceback.extract_tb(link.__traceback__)]
    text = without_values(f"{type(error).__name__}: {_CUDA_ADVICE.sub('', str(error))}")
    if len(chain) > 1 and str(chain[-1]) not in str(error):
        text += without_values(f"\nCaused by {type(chain[-1]).__name__}: {chain[-1]}")
    at = ([frame for frame in frames if _is_foreign(frame.filename)] or frames)[-1]
    return f"{text} ({Path(at.filename).name}, line {at.lineno}: `{(at.line or '')[:200]}`)"


def describe_end(report: Report, quote: bool) -> str:
    """Why a worker ended before it answered. Untrusted code is never quoted: it may have printed anything."""
    if report.broke:
        return f"The process was stopped because it {report.broke}."
    if report.status is None:
        how = "was lost"
    elif report.status < 0:
        how = f"was ended by a signal ({signal.strsignal(-report.status)})"
    else:
        how = f"exited with status {report.status}"
    stack = re.findall(r'File "(.+)", line (\d+) in ', report.output.rpartition("most recent call first")[2])
    at = next((f" at {Path(file).name}, line {line}," for file, line in stack if _is_foreign(file)), "")
    said = report.output.partition("Fatal Python error")[0].strip()[-500:] if quote else ""
    return f"The process {how}{at} before it gave a result." + (f" It printed: {without_values(said)}" if said else "")


def blame_the_disk(said: str, folder: Path, trusted: bool) -> None:
    """Raises `Outage` if a job failed for want of room. Untrusted code could end any run by merely saying so."""
    if _NO_ROOM.search(said) and (trusted or shutil.disk_usage(folder).free < _SCARCE_BYTES):
        raise Outage("A disk is full: that of the store, of temporary files or of the build caches. Make room.")


def without_values(text: str) -> str:
    return _VALUES.sub("<values>", text[:_MESSAGE_CHARACTERS]).encode(errors="replace").decode()


def _is_foreign(file: str) -> bool:
    return not file.startswith((*_LIBRARIES, "<")) and Path(file).name[:1] != "_"
