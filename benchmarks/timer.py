"""How far the timer can be trusted, and what an evaluation costs.

    python -P benchmarks/timer.py [--device D] [--trials N] [--workload demo]

False wins: a target's own code is evaluated as a candidate, in a new process each time.
Resolution: candidates do a known share less work than a reference that repeats one product 100 times.
Cost: the playbook's best candidate for the workload's first target, from its source to its evaluation.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.names import resolve
from kernelgrove.core.types import Edit, Evaluation, Settings, Trace
from kernelgrove.profiling.check import Checker
from kernelgrove.profiling.evaluate import Evaluator
from kernelgrove.profiling.workers import Workers

ITSELF = Candidate("def forward(self, *args, **kwargs):\n    return type(self).forward(self, *args, **kwargs)\n")
PERCENTS_SAVED = (1, 3, 5, 10, 20)
REPEATED = """import torch

class {name}(torch.nn.Module):
    def forward(self, x):
        for _ in range({repeats}):
            y = x @ x
        return y

def get_inputs():
    return [torch.randn((1024, 1024) if torch.cuda.is_available() else (192, 192))]
"""


def wins(evaluations: list[Evaluation]) -> str:
    speedups = [each.speedup for each in evaluations if each.speedup]
    assert len(speedups) == len(evaluations), next(each.reason for each in evaluations if not each.speedup)
    values = sorted(each.value for each in speedups)
    spread = f"median {statistics.median(values):.3f}, from {values[0]:.3f} to {values[-1]:.3f}"
    return f"called a win in {sum(each.low > 1 for each in speedups)} of {len(speedups)}; speed-ups: {spread}"


def on_workload(workers: Workers, settings: Settings, trials: int) -> None:
    trace = workers.run("kernelgrove.profiling.trace:trace", Trace, settings, workers.scratch, timeout=600)
    workers.use(trace.snapshot)
    evaluator, target = Evaluator(workers, trace.device, sandbox=True), trace.targets[0]
    print(f"{trace.device.label}; the target {target.name} takes {target.eager_ms:.3g} ms")
    print("Against itself:", wins([evaluator.evaluate(target, ITSELF, trusted=True) for _ in range(trials)]))
    language = "triton" if trace.device.is_gpu else "cpp"
    job = "kernelgrove.search.playbook.rewrite:rewrite_file"
    best = workers.run(job, Edit, target.recording, language, None, timeout=600).candidate
    for trusted, how in ((True, "with a warm build cache"), (False, "confined, and built anew")):
        evaluations = [evaluator.evaluate(target, best, trusted=trusted) for _ in range(7)]
        print(f"The playbook's, {how}: {statistics.median(e.seconds for e in evaluations):.2f} s, {wins(evaluations)}")


def resolution(workers: Workers, device: str, trials: int) -> None:
    (reference := workers.scratch / "repeated.py").write_text(REPEATED.format(name="Model", repeats=100))
    rivals = {percent: workers.scratch / f"saves_{percent}.py" for percent in PERCENTS_SAVED}
    for percent, file in rivals.items():
        file.write_text(REPEATED.format(name="ModelNew", repeats=100 - percent))
    checker = Checker(workers, (reference, *rivals.values()), device, sandbox=False)
    for percent, file in rivals.items():
        print(f"{percent}% less work:", wins([checker.check(reference, file, thorough=False) for _ in range(trials)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workload", default="demo")
    parser.add_argument("--trials", type=int, default=200, help="for false wins; each resolution gets a twentieth")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Workers(Path(scratch)) as workers:
        on_workload(workers, Settings(resolve(options.workload), options.device), options.trials)
        resolution(workers, options.device, max(options.trials // 20, 1))


if __name__ == "__main__":
    main()
