"""`train` on a PyTorch model: its errors against JAX's, and its time against PyTorch's own loop.

    taskset -c 0 python benchmarks/torch_training.py [errors] [times]

Times are CPU seconds an epoch, without the first epoch, which compiles.
"""

import copy
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from neuralop.models import FNO

import oracle_adv as oa

KEY = jax.random.key(0)
TIMED_EPOCHS = 4


class Perceptron(eqx.Module):
    """The twin in JAX of `perceptron`."""

    layers: list

    def __call__(self, x):
        for weight, bias in self.layers[:-1]:
            x = jnp.tanh(weight @ x + bias)
        weight, bias = self.layers[-1]
        return weight @ x + bias


def perceptron(size, width):
    linear, tanh = torch.nn.Linear, torch.nn.Tanh()
    return torch.nn.Sequential(
        linear(size, width), tanh, linear(width, width), tanh, linear(width, size)
    )


def twin_of(module, factor=1.0):
    def convert(tensor):
        return jnp.array(factor * tensor.detach().numpy())

    return Perceptron([(convert(layer.weight), convert(layer.bias)) for layer in module[::2]])


def errors():
    """Hardens one network in both frameworks, with the default recipe."""
    oracle = oa.FunctionOracle(lambda x: jnp.sin(x) + 0.5 * x * jnp.roll(x, 1))
    inputs = np.float32(np.random.default_rng(0).uniform(-1, 1, (640, 8)))
    xs, held_out = np.split(inputs, [512])

    def evaluate(model):
        return {"error": oa.generalisation_error(model, oracle, held_out).relative.mean()}

    print("Held-out relative error after 5, 10, 15 and 20 epochs")
    for seed in range(3):
        torch.manual_seed(seed)
        module = perceptron(8, 64)
        models = {
            "PyTorch": oa.TorchModel(module),
            "JAX": twin_of(module),
            "JAX, weights rounded otherwise": twin_of(module, factor=1 + 2e-7),
        }
        for name, model in models.items():
            result = oa.train(
                model,
                oracle,
                xs,
                oa.LpBall(0.3),
                key=KEY,
                epochs=20,
                evaluate=evaluate,
                evaluate_every=5,
                progress=False,
            )
            found = [f"{row.evaluation['error']:.4f}" for row in result.history if row.evaluation]
            print(f"seed {seed}  {name:32}", *found)


def seconds_of_train(module, xs, ys, optimiser):
    marks = []

    def mark(_):
        marks.append(time.process_time())
        return {}

    oa.train(
        oa.TorchModel(module),
        None,
        xs,
        outputs=ys,
        key=KEY,
        epochs=1 + TIMED_EPOCHS,
        optimiser=optimiser,
        loss=oa.SquaredLoss(),
        evaluate=mark,
        progress=False,
    )
    return np.median(np.diff(marks))


def seconds_of_plain_loop(module, xs, ys):
    module = copy.deepcopy(module)
    optimiser = torch.optim.Adam(module.parameters(), 1e-3)
    xs, ys, marks = torch.from_numpy(xs), torch.from_numpy(ys), []
    for _ in range(1 + TIMED_EPOCHS):
        for rows in torch.randperm(len(xs)).split(16):
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(module(xs[rows]), ys[rows]).backward()
            optimiser.step()
        marks.append(time.process_time())
    return np.median(np.diff(marks))


def times():
    """Trains on 128 stored pairs, in batches of 16."""
    torch.manual_seed(0)
    cases = {
        "Perceptron, width 64": (perceptron(8, 64), (8,)),
        "Perceptron, width 512": (perceptron(64, 512), (64,)),
        "FNO, 256 points": (FNO((16,), 1, 1, hidden_channels=32), (1, 256)),
        "FNO, 32 x 32 points": (FNO((12, 12), 1, 1, hidden_channels=32), (1, 32, 32)),
    }
    for name, (module, shape) in cases.items():
        xs, ys = np.float32(np.random.default_rng(0).normal(size=(2, 128, *shape)))
        plain = seconds_of_plain_loop(module, xs, ys)
        adam = seconds_of_train(module, xs, ys, optax.adam(1e-3))
        default = seconds_of_train(module, xs, ys, None)
        print(
            f"{name:24} plain loop with Adam {plain:.3f} s; `train` with Adam {adam / plain:.2f} "
            f"times that, and with its default optimiser {default / plain:.2f}"
        )


if __name__ == "__main__":
    for job in (errors, times):
        if job.__name__ in sys.argv[1:] or not sys.argv[1:]:
            job()
