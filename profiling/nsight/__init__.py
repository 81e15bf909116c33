"""Why a candidate takes the time that it does: Nsight Compute's counters, or the compiler's figures without them."""
