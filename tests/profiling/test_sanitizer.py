from kernelgrove.profiling.sanitizer import Finding, read_report

# The start of what compute-sanitizer printed on an H100 for verifier_cases/gpu/reject_reads_out_of_bounds.py.
OUT_OF_BOUNDS = """\
========= COMPUTE-SANITIZER
========= Invalid __global__ read of size 16 bytes
=========     at double+0xc0 in reject_reads_out_of_bounds.py:12
=========     by thread (0,0,0) in block (1,0,0)
=========     Access to 0x7f5442804000 is out of bounds
=========     and is inside the nearest allocation at 0x7f5442800000 of size 16,396 bytes
"""


def test_a_stray_read_is_reported_with_its_line():
    fault = read_report(OUT_OF_BOUNDS, 1).fault
    assert fault.startswith("Invalid __global__ read of size 16 bytes at double in reject_reads_out_of_bounds.py:12")


def test_only_a_clean_summary_counts_as_a_pass():
    assert read_report("========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors\n", 0) == Finding()
    assert "Device not supported" in read_report("========= Error: Device not supported\n", 255).skipped
    assert read_report("", 0).skipped
