"""The FNO of `neuraloperator` on an odd grid: trained, attacked and hardened."""

import jax
import numpy as np
import torch
from neuralop.models import FNO

import oracle_adv as oa

key, oracle = jax.random.key(0), oa.Burgers(num_points=45, viscosity=0.03, time=0.5)


def sample(key):
    return oa.rescale(oa.random_field(key, (45,), oa.GaussianSpectrum(0.08)))


xs, held_out = np.split(np.array(jax.vmap(sample)(jax.random.split(key, 64))), [48])
ball = oa.LpBall(0.2, rms=True)

torch.manual_seed(0)
network = FNO(n_modes=(16,), in_channels=1, out_channels=1, hidden_channels=16, n_layers=2)
model = oa.TorchModel(network, add_channel=True)

model = oa.train(model, oracle, xs, key=key, epochs=50).model
before = oa.attack(model, oracle, held_out[:8], ball, key=key, steps=15)

model = oa.train(model, oracle, xs, ball, key=key, epochs=30).model
after = oa.attack(model, oracle, held_out[:8], ball, key=key, steps=15)
oa.save_model("hardened.safetensors", model)  # The state dict of `model.module`.

assert before.ok.all() and after.ok.all() and after.error.mean() < 0.7 * before.error.mean()
print(before.clean_error.mean(), before.error.mean(), after.error.mean())
print(oa.jacobian_error(model, oracle, held_out[:8]).value.mean())
