"""How long first calls take, beside later ones.

    python benchmarks/compilation.py runs

The folder holds what `oracle-adv run PROBLEM --out runs/PROBLEM` wrote. Its base models are
attacked and audited on 32 new inputs (8 for Navier-Stokes). Each figure is the median over fresh
processes.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
from timing import print_header, print_row, seconds

import oracle_adv as oa

PROBLEMS = {
    "burgers": oa.burgers_problem,
    "darcy": oa.darcy_problem,
    "navier-stokes": oa.navier_stokes_problem,
}
ROUNDS = int(os.environ.get("ROUNDS", 3))


def time_calls(job, name, model_file):
    """The seconds of a first call in this process, and the median of three later ones."""
    problem, model, key = PROBLEMS[name](), oa.load_model(model_file), jax.random.key(2027)
    xs = jax.device_get(problem.sample(key, problem.num_attacked))

    def call():
        if job == "attack":
            return oa.attack(model, problem.oracle, xs, problem.constraint, key=key)
        return oa.audit(model, problem.oracle, xs, problem.constraint, progress=False).worst_error

    return seconds(call), statistics.median(seconds(call) for _ in range(3))


def in_new_process(*arguments):
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, __file__, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=environment))


def time_commands(name, model_file):
    """The seconds of `oracle-adv audit` with an empty cache on disk, and then with a filled one."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", "from oracle_adv.cli import main; main()", "audit"]
        command += ["--oracle", name, "--model", model_file, "--out", folder, "--overwrite"]
        command += ["--samples", str(PROBLEMS[name]().num_attacked)]
        environment = os.environ | {"XDG_CACHE_HOME": folder}

        def run():
            subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)

        return seconds(run), seconds(run)


def main(runs, *names):
    print_header("Problem", "Work", "First, s", "Later, s", "Difference, s")
    for name in names or PROBLEMS:
        model_file = Path(runs) / name / "base.safetensors"
        for job in ("attack", "audit", "oracle-adv audit"):
            if job == "oracle-adv audit":
                rounds = [time_commands(name, model_file) for _ in range(ROUNDS)]
            else:
                rounds = [in_new_process("--one", job, name, model_file) for _ in range(ROUNDS)]
            first, later = map(statistics.median, zip(*rounds, strict=True))
            print_row(name, f"`{job}`", f"{first:.1f}", f"{later:.2f}", f"{first - later:.1f}")


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        print(json.dumps(time_calls(*sys.argv[2:])))
    else:
        main(*sys.argv[1:])
