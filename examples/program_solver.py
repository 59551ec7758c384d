"""A command-line program that reads and writes files, with a time limit and no gradient."""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import oracle_adv as oa

# It stands in for your executable: the range of a throw, from its speed and its angle.
PROGRAM = """
import math, sys
speed, angle = map(float, open(sys.argv[1]))
print(speed**2 * math.sin(2 * angle) / 9.81, file=open(sys.argv[2], "w"))
"""


def forward(x):
    with tempfile.TemporaryDirectory() as folder:  # One for each call, since calls run at once.
        np.savetxt(Path(folder, "in.txt"), x)
        command = [sys.executable, "-IS", "-c", PROGRAM, "in.txt", "out.txt"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=30)
        return np.loadtxt(Path(folder, "out.txt"))


oracle = oa.ExternalOracle(forward, workers=2)


def model(x):
    return x[0] ** 2 * 2 * x[1] / 9.81  # Right for small angles.


xs = np.float32([[10, 0.1], [30, 0.2]])
ball = oa.LpBall(1.0, scale=[2.0, 0.3], lower=0.0)
result = oa.attack(model, oracle, xs, ball, key=jax.random.key(0), max_solves=40)
assert result.ok.all() and (result.inputs[:, 1] > xs[:, 1] + 0.25).all()
print(result.gradient, result.num_solves, result.inputs)
