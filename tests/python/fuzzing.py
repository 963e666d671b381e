"""The loop of every fuzz test."""

import os
import time


def seeds(usual):
    """The usual number of seeds, or as many as SPMUL_FUZZ_SECONDS has time for."""
    seed, end = 0, time.monotonic() + float(os.environ.get("SPMUL_FUZZ_SECONDS", "0"))
    while seed < usual or time.monotonic() < end:
        yield seed
        seed += 1
    print(seed, "trials")
