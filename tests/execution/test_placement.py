"""Arrays that users have put on a device or a mesh. Two devices need a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import conftest, jax
jax.config.update("jax_num_cpu_devices", 2)
import contextlib, jax.numpy as jnp, numpy as np, oracle_adv as oa
from helpers import Linear, gap
from jax.sharding import Mesh, NamedSharding, PartitionSpec

devices, key, ball = jax.devices(), jax.random.key(0), oa.LpBall(0.1, lower=-9.0)
xs, model = np.float32(np.random.default_rng(0).normal(size=(8, 4))), Linear(np.eye(4, dtype="f"))
oracle = oa.FunctionOracle(jnp.sin)

def work(model, xs, key, devices=None):
    options = {"key": key, "devices": devices, "progress": False}
    report = oa.audit(model, oracle, xs, ball, steps=2, outputs=np.sin(xs), **options)
    trained = oa.train(model, oracle, xs, ball, epochs=2, batch_size=4, **options)
    found = report.models["model"]
    return found.attack.error, found.spectral_norm.value, trained.model.matrix

def on(mesh):
    rows, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["data"], []))
    return jax.device_put(model, whole), jax.device_put(xs, rows), jax.device_put(key, whole)

explicit, automatic = jax.make_mesh((2,), ("data",)), Mesh(np.array(devices), ("data",))
apart = jax.device_put(model, devices[0]), jax.device_put(xs, devices[1]), key
expected = work(model, xs, key)
results = [work(*apart), work(*apart, devices), work(*on(explicit))]
results.append(work(*on(automatic), automatic))
with jax.set_mesh(explicit):
    results.append(work(*on(explicit), explicit))
for result in results:
    assert max(map(gap, result, expected)) < 1e-3

calls = []
stateful = oa.ExternalOracle(
    lambda x: calls.append(1) or (np.sin(x), np.cos(x)), lambda x, w, s: s * w, has_state=True
)
result = oa.attack(jnp.tanh, stateful, xs, ball, key=key, steps=10, devices=devices)
assert len(calls) == result.num_solves.sum()
print(len(results))
"""


@pytest.mark.slow
def test_placed_and_sharded_arrays_give_the_results_of_plain_ones():
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=Path(__file__).parents[1]
    )
    assert printed.split() == [b"5"]
