"""The work of test_devices.py, as a program: `on_devices.py FOLDER DEVICES [PORT PROCESS]`."""

import re
import sys

import conftest  # noqa: F401
import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import Linear

import oracle_adv as oa

XS = np.float32(np.random.default_rng(0).uniform(size=(11, 16)))
BURGERS = oa.Burgers(16, viscosity=0.1, time=0.2, grid_tolerance=0.5)


def work(devices, directory=None, stop_at=None):
    """Eleven samples and batches of five, which no count of devices divides."""
    key, oracle, ball = jax.random.key(0), BURGERS, oa.LpBall(0.3)
    model, cheap, epochs = Linear(np.eye(16, dtype=np.float32)), oa.FunctionOracle(jnp.sin), []

    def evaluate(model):
        epochs.append(model)
        if len(epochs) == stop_at:
            raise KeyboardInterrupt
        return {}

    options = {"key": key, "devices": devices, "progress": False}
    trained = oa.train(
        *(model, cheap, XS, ball),
        **options,
        epochs=4,
        batch_size=5,
        optimiser=optax.sgd(0.1, momentum=0.5),
        directory=directory,
        evaluate=evaluate,
    )
    report = oa.audit(
        trained.model, cheap, XS, ball, **options, steps=3, max_seconds=1e4, check=False
    )
    attacked = oa.attack(
        model, oracle, XS, ball, key=key, rule=oa.Add(0.1), steps=2, devices=devices
    )
    # Large enough for XLA to split a batched SVD over its threads, which hangs on a split CPU.
    wide, method = np.ones((64, 256), np.float32), oa.Lanczos(max_steps=32)
    sums = oa.FunctionOracle(jnp.cumsum)
    top = oa.spectral_norm(jnp.sin, sums, wide, key=key, method=method, devices=devices)
    return {
        "top": top.value,
        "weights": trained.model.matrix,
        "audit": report.models["model"].attack.error,
        "norms": report.models["model"].spectral_norm.value,
        "attacked": attacked.inputs,
        "labels": attacked.labels,
    }, len(epochs)


def collectives(devices):
    """The operations between devices inside the loops of an attack's compiled program."""
    oracle, key = BURGERS, jax.random.key(0)

    def run(xs):
        return oa.attack(jnp.sin, oracle, xs, oa.LpBall(0.3), key=key, steps=3, devices=devices)

    text = jax.jit(run).lower(XS).compile().as_text()
    assert " while(" in text and f"num_partitions={len(devices)}" in text
    inner, _ = re.split(r"^ENTRY", text, flags=re.M)
    return re.findall(r" (all-reduce|all-gather|all-to-all|collective-permute)", inner)


if __name__ == "__main__":
    folder, count, *cluster = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", int(count))
    if cluster:
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(address, 2, int(cluster[1]), coordinator_bind_address=address)
    else:
        assert not collectives(jax.devices())
    results, epochs = work(jax.devices(), f"{folder}/run")
    np.savez(f"{folder}/{jax.process_index()}.npz", epochs=epochs, **results)
