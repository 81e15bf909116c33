import re

import torch
from playbook import functions
from samples import CPU, GPU, Planted

from kernelgrove.search.proposers.base import Brief
from kernelgrove.search.proposers.claude.prompts import describe
from kernelgrove.search.submit import assemble
from kernelgrove.storage.store import Store


def rules(planted, device):
    return describe(Brief(planted.trace.targets[0], device, (planted.root,)), None, []).system


def test_the_example_kernel_in_the_rules_builds_and_is_right(tmp_path):
    planted = Planted(Store())
    files = dict(re.findall(r"```\w+\n(?:#|//) (scale\.\w+)\n(.*?)```", rules(planted, CPU), re.DOTALL))
    scale = functions(assemble("from .kernels.scale import scale", files, planted.root), tmp_path).scale
    x, weight = torch.randn(700, 37), torch.randn(37)
    torch.testing.assert_close(scale(x, weight), x * weight * 0.5)


def test_each_device_is_told_only_of_kernels_that_it_can_time():
    planted = Planted(Store())
    on_cpu, on_gpu = rules(planted, CPU), rules(planted, GPU)
    assert (".kernels.rms_norm_cpu import" in on_cpu, ".kernels.rms_norm import" in on_cpu) == (True, False)
    assert ("_cpu import" in on_gpu, ".kernels.rms_norm import" in on_gpu) == (False, True)
