"""The FNO of `neuraloperator` on an odd grid: trained, attacked and hardened in PyTorch."""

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
optimiser = torch.optim.Adam(network.parameters(), 3e-3)
model = oa.TorchModel(network, add_channel=True)  # It sees the weights as they change.


def update(inputs, labels):
    inputs, labels = (torch.from_numpy(np.array(a))[:, None] for a in (inputs, labels))
    optimiser.zero_grad()
    torch.nn.functional.mse_loss(network(inputs), labels).backward()
    optimiser.step()


clean = oa.label(oracle, xs)
for _ in range(150):
    update(clean.model_inputs, clean.labels)
before = oa.attack(model, oracle, held_out[:8], ball, key=key, steps=15)

for inputs, labels in oa.attacked_batches(model, oracle, xs, ball, key=key, epochs=50):
    update(inputs, labels)
after = oa.attack(model, oracle, held_out[:8], ball, key=key, steps=15)

assert before.ok.all() and after.ok.all() and after.error.mean() < 0.7 * before.error.mean()
print(before.clean_error.mean(), before.error.mean(), after.error.mean())
print(oa.jacobian_error(model, oracle, held_out[:8]).value.mean())
