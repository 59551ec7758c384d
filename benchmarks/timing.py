"""Interleaved timing, shared by the benchmarks."""

import statistics
import time

import jax


def seconds(fn):
    start = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - start


def race(contenders, rounds):
    """For each named function: its first call's seconds, and the median of the later ones."""
    first = {name: seconds(fn) for name, fn in contenders.items()}
    later = [{name: seconds(fn) for name, fn in contenders.items()} for _ in range(rounds)]
    return first, {name: statistics.median(row[name] for row in later) for name in contenders}


def print_header(*columns):
    print(f"\nJAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
