"""Times every feature through the interface that users call, beside its peer where it has one.

    python benchmarks/features.py [oracles] [fno] [attacks] [metrics] [training] [bridges] [files]
                                  [cold] [checkpoints] [limits] [--devices N]

Each part runs in a process of its own. Times are medians of interleaved calls. "First" is what the
first call adds, which is mostly compilation. "Peak" is how far the process's memory rose in a call.
It runs on whichever device JAX picks; a PyTorch peer uses CUDA if there is any.
"""

import argparse
import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gradients import exponax_burgers, exponax_flow, plain_cg
from timing import peak_mebibytes, print_header, print_row, race, seconds

import oracle_adv as oa

# A raw key, so that JAX starts only after `--devices` is read.
KEY = np.array([0, 2028], np.uint32)
COLUMNS = ("Work", "ms", "First, s", "Peak, MiB", "Peer", "Peer's time over ours")
DEVICES = None


def report(title, ours, peer=None, name="", rounds=3):
    first, times = race({"ours": ours} | ({"peer": peer} if peer else {}), rounds, patience=2)
    extra = max(first["ours"] - times["ours"], 0)
    ratio = f"{times['peer'] / times['ours']:.2f}" if peer else ""
    print_row(
        title, f"{1e3 * times['ours']:.3g}", f"{extra:.1f}", peak_mebibytes(ours), name, ratio
    )


def fields(shape, count, low=0.0, high=1.0):
    def draw(key):
        return oa.rescale(oa.random_field(key, shape, oa.GaussianSpectrum(0.03)), low, high)

    return jax.jit(jax.vmap(draw))(jax.random.split(KEY, count))


def oracles():
    """Forward, VJP and JVP, against the paper's set-up. The flow's horizon is cut to t = 0.5."""

    def burgers(n):
        return (oa.Burgers(n), exponax_burgers(n, 1000, False), lambda b: fields((n,), b))

    def binary(n, b):
        return jnp.where(fields((n, n), b) > 0.5, 12.0, 3.0)

    def darcy(n):
        return (oa.Darcy(n), plain_cg(oa.Darcy(n)), functools.partial(binary, n))

    def flow(n):
        return (
            oa.NavierStokes(n, time=0.5),
            exponax_flow(n, 0.005, 0.5),
            lambda b: fields((n, n), b, -1),
        )

    for name, make, sizes in (
        ("Burgers", burgers, [(1024, 1), (1024, 8), (1024, 80), (1023, 8)]),
        ("Darcy", darcy, [(85, 1), (85, 20), (85, 200), (128, 20)]),
        ("Navier-Stokes", flow, [(256, 1), (64, 4), (64, 40), (63, 4)]),
    ):
        for points, batch in sizes:
            oracle, peer, draw = make(points)
            xs, title = draw(batch), f"{name} {points}, batch {batch}"
            theirs = {
                "forward": peer,
                "VJP": lambda x, peer=peer: jax.vjp(peer, x)[1](x),
                "JVP": lambda x, peer=peer: jax.jvp(peer, (x,), (x,)),
            }
            ours = {
                "VJP": lambda x, o=oracle: o.vjp(x)[1](x),
                "JVP": lambda x, o=oracle: o.jvp(x, x),
            }
            calls = {
                mode: functools.partial(jax.jit(jax.vmap(fn)), xs) for mode, fn in ours.items()
            }
            calls = {"forward": functools.partial(oa.label, oracle, xs, devices=DEVICES), **calls}
            for mode, call in calls.items():
                baseline = functools.partial(jax.jit(jax.vmap(theirs[mode])), xs)
                report(f"{title}, {mode}", call, baseline, "the paper's set-up")


def torch_fno(dims, modes, width):
    """`neuraloperator`'s FNO with our block, and exactly as many weights."""
    import torch
    from neuralop.models import FNO

    module = FNO(
        n_modes=(2 * modes,) * (dims - 1) + (2 * modes - 2,),
        in_channels=1,
        out_channels=1,
        hidden_channels=width,
        use_channel_mlp=False,
        lifting_channel_ratio=0,
        projection_channel_ratio=2 * dims,
    )
    torch.set_flush_denormal(True)  # As XLA does. Otherwise tiny numbers slow the peer down.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return module.to(device), lambda xs: torch.tensor(np.asarray(xs), device=device)[:, None]


def fno():
    import torch

    def compare(dims, points, modes, width, batch):
        xs, (module, tensor) = fields((points,) * dims, batch), torch_fno(dims, modes, width)
        trainer = oa.Trainer(optax.adamw(1e-3), batch_size=batch, devices=DEVICES)
        state = trainer.init(oa.FNO(dims, modes, width, key=KEY))
        pairs, inputs = oa.Labelled(xs, xs, jnp.zeros(batch, "int32")), tensor(xs)
        optimiser = torch.optim.AdamW(module.parameters())

        def peer():
            optimiser.zero_grad()
            gaps = (module(inputs) - inputs).flatten(1).norm(dim=1)
            loss = (gaps / inputs.flatten(1).norm(dim=1)).mean()
            loss.backward()
            optimiser.step()
            return loss.item()

        title = f"FNO update, {dims}D, {points} points, batch {batch}"
        report(
            title, lambda: oa.train_step(trainer, state, pairs), peer, "neuraloperator", rounds=7
        )

    for batch in (1, 16, 160):
        compare(1, 1024, 16, 64, batch)
    compare(1, 255, 16, 32, 16)
    for batch in (1, 4, 40):
        compare(2, 85, 12, 32, batch)
    compare(2, 256, 12, 20, 2)


def burgers_case(points, batch):
    model = oa.FNO(1, 16, 32, mlp=True, key=KEY)
    return model, oa.Burgers(points, viscosity=4e-3), fields((points,), batch)


def burgers_cases():
    """Batch 1, a usual one, ten times that, and an odd grid."""
    for points, batch in ((256, 1), (256, 16), (256, 160), (255, 16)):
        yield f"{points} points, batch {batch}", burgers_case(points, batch)


BALL = oa.LpBall(0.05, rms=True)


def attacks():
    for size, case in burgers_cases():
        entries = fields(case[2].shape[1:], 200)
        objectives = {
            "L3 Full": oa.Discrepancy(),
            "L3 Stop": oa.Discrepancy(stop_gradient=True),
            "L1": oa.ModelChange(),
            "L2": oa.FixedTarget(),
            "dictionary": oa.NearestTarget(entries, entries),
            "physics": oa.Residual(jnp.subtract),
        }
        for name, objective in objectives.items():
            options = {"key": KEY, "objective": objective, "steps": 20, "devices": DEVICES}
            report(
                f"Attack of 20 steps, {name}, {size}",
                functools.partial(oa.attack, *case, BALL, **options),
            )


def metrics():
    for size, case in burgers_cases():
        for name, fn in {
            "Generalisation error": oa.generalisation_error,
            "Jacobian error": oa.jacobian_error,
            "Spectral norm": functools.partial(oa.spectral_norm, key=KEY),
        }.items():
            report(f"{name}, {size}", functools.partial(fn, *case, devices=DEVICES))


def training():
    for size, (model, oracle, xs) in burgers_cases():
        options = {"key": KEY, "progress": False, "devices": DEVICES}
        report(
            f"Five epochs of hardening, {size}",
            functools.partial(oa.train, model, oracle, xs, BALL, epochs=5, **options),
        )
        report(
            f"Audit, {size}",
            functools.partial(oa.audit, model, oracle, xs, BALL, **options),
            rounds=1,
        )


def bridges():
    import scipy.linalg
    import torch

    def model_bridge(dims, points, modes, width, batch):
        xs, (module, tensor) = fields((points,) * dims, batch), torch_fno(dims, modes, width)
        model = oa.TorchModel(module, add_channel=True)
        ours = jax.jit(jax.vmap(lambda x: jax.vjp(model, x)[1](x)))
        inputs = tensor(xs).requires_grad_()

        def peer():
            return torch.autograd.grad(module(inputs), inputs, inputs.detach())[0].cpu()

        title = f"`TorchModel` gradient, {dims}D, {points} points, batch {batch}"
        report(title, lambda: ours(xs), peer, "PyTorch itself", rounds=15)

    for batch in (1, 16, 160):
        model_bridge(1, 1024, 16, 64, batch)
    model_bridge(2, 85, 12, 32, 4)

    def solver_bridge(size, batch):
        matrix = np.random.default_rng(0).normal(size=(size, size)) + size * np.eye(size)

        def forward(x):
            return scipy.linalg.solve(matrix + np.diag(x), np.ones(size))

        oracle, xs = oa.ExternalOracle(forward, output=size), np.asarray(fields((size,), batch))
        title = f"`ExternalOracle`, {size} unknowns, batch {batch}"
        report(
            title, lambda: oa.label(oracle, xs), lambda: list(map(forward, xs)), "a plain loop", 7
        )

    for size, batch in ((512, 1), (512, 16), (512, 160), (63, 160)):
        solver_bridge(size, batch)


def files():
    import h5py
    import scipy.io
    import torch

    def read_hdf5(path):
        with h5py.File(path) as file:
            return file["a"][:], file["u"][:]

    def write_hdf5(path, arrays):
        with h5py.File(path, "w") as file:
            file.update(arrays)

    formats = {
        "npz": (lambda path, arrays: np.savez(path, **arrays), lambda path: dict(np.load(path))),
        "mat": (scipy.io.savemat, scipy.io.loadmat),
        "pt": (lambda path, a: torch.save(jax.tree.map(torch.tensor, a), path), torch.load),
        "h5": (write_hdf5, read_hdf5),
    }
    with tempfile.TemporaryDirectory() as folder:
        for samples in (1, 200, 2000):
            arrays = dict.fromkeys(
                "au", np.random.default_rng(0).random((samples, 8191), "float32")
            )
            for suffix, (write, read) in formats.items():
                write(path := Path(folder, f"data.{suffix}"), arrays)
                ours, peer = functools.partial(oa.load_dataset, path), functools.partial(read, path)
                report(
                    f"Load .{suffix}, {samples} samples of 8191", ours, peer, "its own library", 5
                )


def cold():
    """Each command runs twice. The second run finds its programs in JAX's cache on disk."""

    def command(*words):
        return functools.partial(
            subprocess.run, [sys.executable, *words], check=True, capture_output=True
        )

    cli = functools.partial(command, "-c", "from oracle_adv.cli import main; main()")
    report(
        "`oracle-adv --help`", cli("--help"), command("-c", "import diffrax"), "importing Diffrax"
    )
    with tempfile.TemporaryDirectory() as folder:
        oa.save_model(model := f"{folder}/start.safetensors", oa.FNO(1, 16, 32, mlp=True, key=KEY))
        shared = ("--oracle", "burgers", "--overwrite", "--samples", "16", "--out")
        for title, words in {
            "generate": ("generate", *shared, f"{folder}/data.npz"),
            "train --epochs 5": ("train", "--model", model, "--epochs", "5", *shared, folder),
            "audit": ("audit", "--model", model, *shared, folder),
        }.items():
            cache = {
                "JAX_COMPILATION_CACHE_DIR": f"{folder}/cache-{words[0]}",
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            }
            for run in ("first run", "second run"):
                taken = seconds(functools.partial(cli(*words), env=os.environ | cache))
                print_row(f"`oracle-adv {title}`, {run}", f"{1e3 * taken:.0f}", "", "", "", "")


def checkpoints():
    """A gradient's time against its memory. `Peak` is XLA's count of temporaries here."""
    x, flow = fields((128, 128), 1, -1)[0], oa.NavierStokes(128, time=10.0, dt=0.02)
    for count in (2, 4, 8, 16, 32, 128):
        oracle = dataclasses.replace(flow, checkpoints=count)
        gradient = jax.jit(lambda x, o=oracle: o.vjp(x)[1](x)).lower(x).compile()
        _, times = race({"ours": functools.partial(gradient, x)}, rounds=3)
        memory = gradient.memory_analysis().temp_size_in_bytes / 2**20
        title = f"Navier-Stokes 128, 500 steps, {count} checkpoints"
        print_row(title, f"{1e3 * times['ours']:.3g}", "", f"{memory:.1f}", "", "")


def limits():
    """Memory against the data set and the chunk, and the time to refuse a hopeless input."""
    for batch, chunk in ((256, 8), (2560, 8), (256, 128)):
        options = {"key": KEY, "steps": 2, "chunk_size": chunk, "devices": DEVICES}
        run = functools.partial(oa.attack, *burgers_case(256, batch), BALL, **options)
        report(f"Attack of 2 steps, batch {batch} in chunks of {chunk}", run, rounds=1)
    _, oracle, xs = burgers_case(256, 1)
    refuse = functools.partial(oa.label, oracle, 1e7 * xs)
    assert refuse().status[0] == oa.Status.MAX_STEPS
    report("Refusing an input that needs 1e9 steps", refuse)


PARTS = {
    fn.__name__: fn
    for fn in (oracles, fno, attacks, metrics, training, bridges, files, cold, checkpoints, limits)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--devices", type=int, default=1, help="a CPU is split into this many")
    args = parser.parse_args()
    if len(args.parts) > 1:
        for part in args.parts:
            subprocess.run(
                [sys.executable, __file__, part, f"--devices={args.devices}"], check=True
            )
    else:
        jax.config.update("jax_num_cpu_devices", args.devices)
        DEVICES = jax.devices()[: args.devices] if args.devices > 1 else None
        print_header(*COLUMNS)
        PARTS[args.parts[0]]()
