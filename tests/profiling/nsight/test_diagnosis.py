from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from kernelgrove.core.types import CompiledKernel, Evaluation, Interval, Timing
from kernelgrove.profiling.nsight.diagnosis import diagnose, diagnose_call, from_compiler, from_nsight, relief
from kernelgrove.profiling.nsight.profile import Profile
from kernelgrove.profiling.nsight.report import parse
from kernelgrove.profiling.nsight.samples import SAMPLES, sample_profile

RECORDINGS = Path(__file__).parent / "recordings"
BASE_UNITS = (SAMPLES / "five_kernels.raw.csv").read_text()
SCALED_UNITS = (RECORDINGS / "five_kernels.raw_scaled_units.csv").read_text()
KERNELS = {kernel.name: kernel for kernel in sample_profile().kernels}


def recorded(name):
    return from_nsight((RECORDINGS / f"{name}.stdout.txt").read_text())


def alone(kernel):
    return Profile("nsight", (kernel,), diagnose(kernel))


def timed(wall, busy):
    return Evaluation("timed", "", timing=Timing(Interval(wall, wall, wall), Interval(busy, busy, busy)))


@pytest.mark.parametrize("output", [BASE_UNITS, SCALED_UNITS], ids=["base", "scaled"])
def test_each_recorded_kernel_gets_the_bottleneck_that_it_was_written_to_have(output):
    assert {kernel.name: diagnose(kernel).bottleneck for kernel in from_nsight(output).kernels} == {
        "rms_norm": "bandwidth",
        "matmul": "compute",
        "matmul_spills": "spills",
        "uncoalesced": "uncoalesced",
        "tiny_grid": "small grid",
    }


def test_both_unit_styles_give_the_same_numbers_and_sentences():
    for base, scaled in zip(parse(BASE_UNITS), parse(SCALED_UNITS), strict=True):
        assert scaled.numbers == pytest.approx(base.numbers, rel=0.01, abs=0.005)
    base, scaled = ([diagnose(k).sentence for k in from_nsight(text).kernels] for text in (BASE_UNITS, SCALED_UNITS))
    assert base == scaled


def test_the_counted_work_of_a_matmul_is_what_its_size_implies():
    matmul = KERNELS["matmul"]
    assert matmul.flops == pytest.approx(2 * 4096**3, rel=1e-3)
    of_peak = matmul.flops / (matmul.ms / 1000) / matmul.peak_flops_per_second
    assert of_peak == pytest.approx(matmul.utilization["tensor cores"], abs=0.01)
    assert matmul.limiter == "registers and shared memory"


def test_a_details_page_parses():
    launches = parse((RECORDINGS / "five_kernels.details.csv").read_text())
    assert [launch.name for launch in launches] == list(KERNELS)
    assert launches[2].numbers["Duration"] == pytest.approx(1.94e-3)


def test_the_source_page_points_at_the_scattered_loads():
    hottest = KERNELS["uncoalesced"].hottest[0]
    assert "LDG" in hottest.text and hottest.wasted_sectors == 491520


def test_spills_are_not_taken_for_bandwidth_when_their_counter_is_missing():
    found = [diagnose(kernel).bottleneck for kernel in recorded("ncu_nine_metrics").kernels]
    assert found[:4] == ["bandwidth", "compute", "spills", "unknown"]


def test_a_call_of_many_kernels_is_diagnosed_by_where_its_time_goes():
    profile = recorded("ncu_eager_rms_norm")
    assert len(profile.kernels) == 8
    assert diagnose(profile.kernels[3]).bottleneck == "launch overhead"
    assert profile.diagnosis.bottleneck == "bandwidth"
    assert diagnose_call([KERNELS["rms_norm"]] * 10 + [KERNELS["matmul"]]).bottleneck == "bandwidth"


def test_a_program_that_launches_nothing_has_no_profile():
    assert recorded("ncu_no_kernels") is None


def test_low_occupancy_is_blamed_only_when_no_unit_is_busy():
    starved = replace(KERNELS["matmul"], utilization={"compute": 0.2, "memory": 0.3})
    assert diagnose(starved).bottleneck == "occupancy"
    assert "registers" in diagnose(starved).sentence
    assert diagnose(replace(starved, occupancy_limit=1)).bottleneck == "latency"


def test_without_counters_the_compiler_shows_spills_and_the_timer_shows_launch_overhead():
    spilling = Evaluation("untimed", "", compiled=(CompiledKernel("tile", "sm_90", 255, 900, 0),))
    profile = from_compiler(spilling)
    assert (profile.diagnosis.bottleneck, profile.spills) == ("spills", True)
    assert "without counters" in profile.describe()
    assert from_compiler(timed(1, 0.1)).diagnosis.bottleneck == "launch overhead"
    assert from_compiler(timed(1, 0.9)).diagnosis.bottleneck == "unknown"
    assert from_compiler(Evaluation("timed", "")) is None


def test_only_removing_the_parents_fault_counts_as_relief():
    spilling, clean = alone(KERNELS["matmul_spills"]), alone(KERNELS["matmul"])
    assert (relief(spilling, clean), relief(spilling, spilling), relief(clean, spilling)) == (1, 0, 0)
    assert relief(spilling, from_compiler(timed(1, 0.9))) == 0
    assert relief(from_compiler(timed(1, 0.2)), from_compiler(timed(1, 0.6))) == pytest.approx(0.5)


def test_a_profile_survives_json():
    adapter = TypeAdapter(Profile)
    assert adapter.validate_json(adapter.dump_json(sample_profile())) == sample_profile()


@given(st.integers(0, len(BASE_UNITS)), st.text(max_size=30))
def test_output_that_is_cut_short_or_followed_by_noise_never_breaks_the_parser(cut, noise):
    profile = from_nsight(BASE_UNITS[:cut] + noise)
    assert profile is None or 0 <= profile.diagnosis.severity <= 1
