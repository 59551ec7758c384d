"""A solver that is written in PyTorch, a batch at a time, with autograd as its adjoint."""

import jax
import numpy as np
import torch

import oracle_adv as oa


def pendulum(state):
    """From (angle, speed) to the same one second later."""
    angle, speed = state.unbind(-1)
    for _ in range(50):
        speed = speed - 0.02 * torch.sin(angle)
        angle = angle + 0.02 * speed
    return torch.stack([angle, speed], -1)


def forward(xs):
    inputs = torch.from_numpy(xs).requires_grad_()
    outputs = pendulum(inputs)
    return outputs.detach().numpy(), (inputs, outputs)


def adjoint(xs, ws, state):
    inputs, outputs = state
    return torch.autograd.grad(outputs, inputs, torch.from_numpy(ws), retain_graph=True)[0].numpy()


oracle = oa.ExternalOracle(forward, adjoint, batched=True, has_state=True, dtype=np.float64)
key, xs = jax.random.key(0), np.float32(np.random.default_rng(0).uniform(-0.5, 0.5, (8, 2)))
assert oa.check_oracle(oracle, xs[0], key=key).ok


def model(x):
    return np.float32([[np.cos(1), np.sin(1)], [-np.sin(1), np.cos(1)]]) @ x


result = oa.attack(model, oracle, xs, oa.LpBall(1.0), key=key)
assert result.ok.all() and (result.error > 5 * result.clean_error).all()
print(result.clean_error.mean(), result.error.mean())
