"""Interleaved timing, shared by the benchmarks."""

import ctypes
import re
import statistics
import time
from pathlib import Path

import jax


def seconds(fn):
    start = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - start


def race(contenders, rounds, patience=float("inf")):
    """For each named function: its first call's seconds, and the median of the later ones.

    No new round starts after `patience` seconds of them.
    """
    first, later = {name: seconds(fn) for name, fn in contenders.items()}, []
    while len(later) < rounds and sum(sum(row.values()) for row in later) < patience:
        later.append({name: seconds(fn) for name, fn in contenders.items()})
    return first, {name: statistics.median(row[name] for row in later) for name in first}


def peak_mebibytes(fn):
    """How far one call raises the resident memory, on Linux; or an accelerator's peak so far."""
    if stats := jax.local_devices()[0].memory_stats():
        return round(stats["peak_bytes_in_use"] / 2**20)
    status = Path("/proc/self/status")
    if not status.exists():
        return ""

    def read(field):
        return int(re.search(rf"{field}:\s+(\d+)", status.read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # Memory that an earlier call freed would hide this one's.
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    seconds(fn)
    return round((read("VmHWM") - before) / 1024)


def print_header(*columns):
    print(f"\nJAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
