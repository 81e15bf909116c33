"""Targets made straight from a module and its calls, with no trace."""

from kernelgrove.core.guards import describe_guards
from kernelgrove.core.recording import Recording, save
from kernelgrove.core.types import Device, Target

CPU = Device("cpu", "a processor", 1e12, 1e13)


def target_of(module, calls, file, unseen=(), alike=()):
    """`alike` are the target's other modules."""
    guards = describe_guards([module.eval(), *(other.eval() for other in alike)], calls, unseen)
    save(Recording(module, tuple(calls), tuple(unseen), tuple(guards["indices"])), file)
    return Target("layer", type(module).__name__, ("",), "", "", str(file), guards, 1, 1, 0, 1, 1)
