"""The loop of every fuzz test, and damage to JSON."""

import os
import time

ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**63 - 1, 2**64, 1.5, "", "F16", "I32", "F4", "BOOL", [], [0], {}]


def seeds(usual):
    """The usual number of seeds, or as many as SPMUL_FUZZ_SECONDS has time for."""
    seed, end = 0, time.monotonic() + float(os.environ.get("SPMUL_FUZZ_SECONDS", "0"))
    while seed < usual or time.monotonic() < end:
        yield seed
        seed += 1
    print(seed, "trials")


def mutated(value, rng):
    """A JSON value with one part replaced, dropped or renamed."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.05:
        return rng.choice(ODD_VALUES)
    value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.9:
        value[key] = mutated(value[key], rng)
    elif isinstance(value, dict):
        new_key = rng.choice([rng.choice(list(value)).rpartition(".")[0], key + ".shape", key + ".weight", "\ud800"])
        value[new_key] = value.pop(key)
    else:
        value[key : key + 1] = rng.choice([[], [1, value[key]]])
    return value
