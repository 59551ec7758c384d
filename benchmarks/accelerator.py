"""Checks the library on a GPU against the CPU, times it beside the paper's set-up, and writes JSON.

    python benchmarks/accelerator.py --out accelerator.json

It exits with status 1 if any result differs from the CPU's by more than rounding explains. With
`--toy` it runs one small case of each part, which suits a machine with no accelerator.

Programs are compiled side by side while the results are compared, so their compile times are
longer than a user's. Nothing else runs while they are timed.
"""

import argparse
import functools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import agreement
import gradients
import jax
from timing import print_header, print_row, race, seconds

import oracle_adv as oa

FORMAT_VERSION = 1
ATTACK_STEPS = 10


def attack_of(problem, batch):
    """A call that attacks an untrained model of a benchmark. It has been compiled."""
    key = jax.random.key(gradients.SEED)
    xs = problem.sample(key, batch)
    model = problem.make_model(key, oa.label(problem.oracle, xs))
    attack = functools.partial(
        oa.attack, model, problem.oracle, xs, problem.constraint, key=key, steps=ATTACK_STEPS
    )
    seconds(attack)
    return attack


def attacks(toy):
    """The benchmarks and the batch sizes at which the paper times a step of its attack."""
    if toy:
        return {"Darcy 33, batch 1": (oa.darcy_problem(), 1)}
    return {
        "Burgers 1024, batch 1": (oa.burgers_problem("paper"), 1),
        "Burgers 1024, batch 50": (oa.burgers_problem("paper"), 50),
        "Darcy 85, batch 20": (oa.darcy_problem("paper"), 20),
        "Navier-Stokes 256, batch 1": (oa.navier_stokes_problem("paper"), 1),
    }


def contests(toy):
    if toy:
        return [gradients.darcy(batch=2, points=9)]
    names = ("navier-stokes", "burgers", "darcy")  # The slowest to compile start first.
    return [contest for name in names for contest in gradients.contests(name)]


def report_agreement(records):
    print_header("Case", "Quantity", "Difference from the CPU", "Agrees")
    for record in records:
        difference = record.get("error") or f"{record['difference']:.0e}"
        print_row(record["case"], record.get("quantity", ""), difference, record["agrees"])


def time_gradients(contests, prepared):
    gradients.print_columns()
    for contest, (programs, exact) in zip(contests, prepared, strict=True):
        for record in gradients.measure(contest, programs, exact):
            gradients.print_record(record)
            yield record


def time_attacks(calls):
    print_header("Attack", "ms a step")
    for title, call in calls.items():
        _, times = race({title: call}, rounds=3, patience=5)
        per_step = times[title] / ATTACK_STEPS
        print_row(title, f"{1e3 * per_step:.1f}")
        yield {"work": title, "seconds_per_step": per_step}


def main(out, toy):
    start = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        comparison = pool.submit(agreement.compare, agreement.TOY_CASES if toy else agreement.CASES)
        races = contests(toy)
        prepared = pool.map(gradients.prepare, races)
        calls = {title: attack_of(*settings) for title, settings in attacks(toy).items()}

    report_agreement(comparison.result())
    results = {
        "format_version": FORMAT_VERSION,
        "jax": jax.__version__,
        "device": jax.devices()[0].device_kind,
        "agreement": comparison.result(),
        "gradients": list(time_gradients(races, prepared)),
        "attacks": list(time_attacks(calls)),
    }
    results["seconds"] = time.perf_counter() - start
    out.write_text(json.dumps(results, indent=2))
    return all(record["agrees"] for record in results["agreement"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Checks and times the library on an accelerator.")
    parser.add_argument("--out", type=Path, required=True, help="The JSON file to write.")
    parser.add_argument("--toy", action="store_true", help="Run one small case of each part.")
    # Several processes share the accelerator, so none may claim most of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    sys.exit(0 if main(**vars(parser.parse_args())) else 1)
