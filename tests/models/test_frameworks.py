"""PyTorch and Flax NNX models."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from helpers import gap, lenient

import oracle_adv as oa

KEY = jax.random.key(0)
XS = np.float32(np.random.default_rng(0).normal(size=(12, 4)))
ORACLE = oa.FunctionOracle(jnp.sin)


@pytest.mark.slow
def test_a_torch_module_gives_what_its_jax_twin_does():
    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(
        nn.ReLU(inplace=True), nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4), nn.Tanh()
    )
    weight, bias = (p.detach().numpy() for p in module[1].parameters())

    def twin(x):
        return jnp.tanh((weight @ jax.nn.relu(x) + bias) / (1 + 1e-5) ** 0.5)

    results = [
        (
            oa.attack(model, ORACLE, XS, oa.LpBall(0.3), key=KEY, rule=oa.Add(0.1), steps=4).inputs,
            oa.spectral_norm(model, ORACLE, XS, key=KEY),
        )
        for model in (oa.TorchModel(module), twin)
    ]
    (inputs, top), (twin_inputs, twin_top) = results
    responds = (XS > 0).any(axis=1)  # Elsewhere the first layer gives no gradient.
    assert top.ok.tolist() == twin_top.ok.tolist() == responds.tolist()
    assert gap(inputs, twin_inputs) < 1e-4
    assert gap(top.value[responds], twin_top.value[responds]) < 1e-4
    assert top.gradient == "exact"
    assert all(part.training for part in module.modules()) and module[1].weight.grad is None
    assert not module[3].running_mean.any()


@pytest.mark.slow
def test_neuraloperator_on_an_odd_grid_with_channels():
    from neuralop.models import FNO

    torch.manual_seed(0)
    module = FNO(n_modes=(4, 4), in_channels=2, out_channels=3, hidden_channels=4, n_layers=2)
    x = np.float32(np.random.default_rng(0).normal(size=(2, 7, 9)))
    jacobian = torch.autograd.functional.jacobian(module, torch.from_numpy(x[None]))
    model = oa.Adapted(oa.TorchModel(module), post=oa.Affine(np.float32(2)))
    oracle = oa.FunctionOracle(lambda x: jnp.zeros((3, 7, 9), x.dtype))
    top = oa.singular_triplets(model, oracle, x[None], 2, key=KEY)
    assert gap(top.values[0], 2 * np.linalg.svdvals(jacobian.numpy().reshape(189, 126))[:2]) < 1e-4


def test_torch_mistakes_are_named(monkeypatch):
    module, attack = (
        torch.nn.Linear(4, 4),
        lambda model: oa.attack(model, ORACLE, XS, oa.LpBall(1), key=KEY),
    )
    with pytest.raises(TypeError, match="TorchModel"):
        attack(module)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        attack(oa.TorchModel(torch.nn.Linear(5, 4)))
    with pytest.raises(ValueError, match="attacked_batches"):
        oa.train(oa.TorchModel(lambda x: module(x)), ORACLE, XS, key=KEY)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match="pip install torch"):
        oa.TorchModel(module)


def test_attacked_batches_follow_the_live_weights():
    module, zero = torch.nn.Linear(4, 4, bias=False), oa.FunctionOracle(jnp.zeros_like)
    source, xs = oa.Attacked(steps=2), np.zeros((3, 4), np.float32)
    batches = oa.attacked_batches(
        oa.TorchModel(module), zero, xs, oa.LpBall(1), key=KEY, batch_size=2, source=source
    )
    for axis, size in ((0, 2), (3, 1)):
        module.weight.data = torch.diag(torch.eye(4)[axis])
        inputs, labels = next(batches)
        assert gap(np.abs(inputs), np.eye(4)[[axis] * size]) < 1e-5 and not labels.any()
    assert next(batches, None) is None


class Flax(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.first, self.last = nnx.Linear(4, 32, rngs=rngs), nnx.Linear(32, 4, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.last(jnp.tanh(self.dropout(self.norm(self.first(x)))))


def test_a_flax_model_is_attacked_trained_and_saved(tmp_path):
    with lenient():
        model, ball = Flax(0), oa.LpBall(0.3)
        kernel = np.array(model.first.kernel[...])
        before = oa.attack(model, ORACLE, XS, ball, key=KEY, steps=5)
        options = {"key": KEY, "learning_rate": 0.02, "progress": False, "directory": tmp_path}
        trained = oa.train(model, ORACLE, XS, ball, **options).model
        oa.save_model(tmp_path / "model.safetensors", trained)
        loaded = oa.load_model(tmp_path / "model.safetensors", like=Flax(1))
        after = oa.attack(loaded, ORACLE, XS, ball, key=KEY, steps=5)
        resumed = oa.train(model, ORACLE, XS, ball, **options).model
    assert before.ok.all() and after.error.mean() < 0.2 * before.error.mean()
    assert np.array_equal(resumed.first.kernel[...], trained.first.kernel[...])
    assert np.array_equal(model.first.kernel[...], kernel) and not model.dropout.deterministic
    assert np.all(trained.norm.var[...] == 1) and np.any(trained.norm.scale[...] != 1)


class Tied(nnx.Module):
    def __init__(self, seed, activation=jnp.tanh):
        self.first = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(seed))
        self.last, self.activation = self.first, activation

    def __call__(self, x):
        return self.last(self.activation(self.first(x)))


def test_shared_flax_layers_stay_shared(tmp_path):
    def loss(kernel):
        return jnp.mean((jnp.tanh(XS @ kernel) @ kernel - np.sin(XS)) ** 2)

    with lenient():
        model = Tied(0)
        options = {"optimiser": optax.sgd(0.1), "loss": oa.SquaredLoss(), "progress": False}
        trained = oa.train(model, ORACLE, XS, key=KEY, epochs=2, **options).model
        expected = model.first.kernel[...]
        for _ in range(2):
            expected = expected - 0.1 * jax.grad(loss)(expected)
        oa.save_model(tmp_path / "model", trained)
        loaded = oa.load_model(tmp_path / "model", like=Tied(1))
        with pytest.raises(ValueError, match=r"`model\.activation` is another function"):
            oa.load_model(tmp_path / "model", like=Tied(1, jax.nn.relu))
    for result in (trained, loaded):
        assert result.first is result.last and gap(result.last.kernel[...], expected) < 1e-5
