"""How much of each architecture's time the playbook matches, and whether the patched model agrees with the original.

    python -P benchmarks/unseen/matched.py [NAME ...]

It applies each target's first edit on the CPU, with no search and no timing. It needs diffusers for two of the models.
"""

import sys
import tempfile
from pathlib import Path

import torch

from kernelgrove.core import recording

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[2] / "tests" / "support")]
from architectures import ARCHITECTURES  # noqa: E402
from playbook import patched, traced  # noqa: E402

WORKLOAD = """import functools
from architectures import ARCHITECTURES

built = functools.cache(ARCHITECTURES[{name!r}])
get_model, get_inputs = lambda: built()[0], lambda: built()[1]
"""


def measure(name: str, folder: Path) -> str:
    (file := folder / f"unseen_{name.replace('-', '_')}.py").write_text(WORKLOAD.format(name=name))
    trace = traced(file, folder, device="cpu")
    workload = recording.load(trace.snapshot.file)
    for weight in workload.model.parameters():
        if not weight.any():  # A head or a scale that starts at zero would hide every error.
            weight.data.normal_(0, 0.02)

    def results() -> list[torch.Tensor]:
        outputs = recording.tensors(workload(recording.clone(workload.calls[0])))
        return [tensor for _, tensor in outputs if tensor.is_floating_point()]

    expected = results()
    package, _ = patched(workload.model, trace.targets, folder)
    pairs = zip(results(), expected, strict=True)
    error = max((float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs if theirs.any()), default=0)
    stats = package.stats(workload.model)
    share = sum(target.share for target in trace.targets if stats["targets"].get(target.name))
    return f"| {name} | {share:.0%} | {stats['served']} | {stats['fallen_back']} | {error:.1e} |"


if __name__ == "__main__":
    print("| Architecture | Time in matched targets | Served | Fell back | Relative error |\n" + "| --- " * 5 + "|")
    for name in sys.argv[1:] or ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(measure(name, Path(folder)), flush=True)
            except Exception as error:
                print(f"| {name} | failed: {error!r:.200} | | | |", flush=True)
