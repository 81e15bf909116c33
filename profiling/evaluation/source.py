"""What a worker needs in order to load a target, and what it says back. Nothing here imports torch."""

from dataclasses import dataclass

from kernelgrove.core.types import CompiledKernel

PACKAGE = "kernelgrove_candidate"
RESULT = "result.safetensors"
NO_MODEL_NEW = "does not define ModelNew."


@dataclass(frozen=True)
class Source:
    recording: str
    device: str
    reference: str = ""
    """For `check`: the file that defines `Model`."""
    rival: str = ""
    """For `check`: the file that defines `ModelNew`."""
    package: str = ""
    """For a search: the folder that holds the package, which is named `PACKAGE`."""
    module: str = ""
    """The candidate's module in that package."""


@dataclass(frozen=True)
class Outline:
    """A recording, as far as planning its trials needs."""

    timed: int
    sizes: tuple[str, ...]
    """For each call, timed or unseen, the shapes of its tensors."""
    call_bytes: tuple[int, ...]
    weight_bytes: int


@dataclass(frozen=True)
class Expected:
    """What the candidate's process may know of the reference's answer: names, and no values."""

    names: tuple[str, ...] = ()
    random: tuple[str, ...] = ()
    is_stateful: bool = False
    """Whether a call changes the module."""


@dataclass(frozen=True)
class Conduct:
    """How the candidate has run so far."""

    declined: str = ""
    """Why the runtime fell back on the last call, if it did."""
    fault: str = ""
    """A memory fault that the interpreter found."""
    is_interpreted: bool = False
    unmatched: tuple[str, ...] = ()
    """The reference's weights that were not found in `ModelNew`."""


@dataclass(frozen=True)
class Resources:
    peak_bytes: int | None = None
    compiled: tuple[CompiledKernel, ...] = ()
