"""`train` on PyTorch models, against the same network in JAX and against PyTorch's own loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import gap

import oracle_adv as oa
from oracle_adv.cli import main
from oracle_adv.cli.imports import model_from

torch = pytest.importorskip("torch")
nn = torch.nn

XS = np.float32(np.random.default_rng(0).normal(size=(12, 4)))
SIN = oa.FunctionOracle(jnp.sin)
QUIET = {"key": jax.random.key(0), "progress": False}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(), nn.Linear(6, 4))


def weights(module):
    return np.concatenate([p.detach().numpy().ravel() for p in module.parameters()])


class Twin(eqx.Module):
    arrays: list

    def __call__(self, x):
        first, first_bias, last, last_bias = self.arrays
        return last @ jnp.tanh(first @ x + first_bias) + last_bias


def test_hardening_takes_the_course_of_the_same_network_in_jax():
    module = network()
    twin = Twin([jnp.array(p.detach().numpy()) for p in module.parameters()])
    # Adam stands in for the default, whose eigenbases magnify differences in rounding.
    options = {"optimiser": optax.adam(0.01), "schedule": oa.linear_decay, **QUIET}
    results = [
        oa.train(model, SIN, XS, oa.LpBall(0.3), epochs=4, batch_size=8, **options)
        for model in (oa.TorchModel(module), twin)
    ]
    ours, theirs = ([(e.loss, e.attack_gain, e.num_solves) for e in r.history] for r in results)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
    trained = results[0].model.module
    change = weights(trained) - weights(module)
    expected = np.concatenate([a.ravel() for a in results[1].model.arrays]) - weights(module)
    assert gap(change, expected) < 1e-3
    assert np.array_equal(weights(module), weights(network())) and module.training
    assert type(trained) is nn.Sequential and all(p.grad is None for p in module.parameters())


class Awkward(nn.Module):
    """It has complex, tied, frozen and pointwise weights, an index and two outputs."""

    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.pointwise, self.table = nn.Conv1d(1, 1, 1), nn.Embedding(2, 4)

    def forward(self, u, kind):
        hidden = torch.fft.irfft(self.modes * torch.fft.rfft(self.first(u) + self.table(kind)))
        return {"a": self.last(hidden.tanh()), "b": self.pointwise(hidden[:, None])[:, 0]}


def test_updates_are_those_of_pytorchs_own_loop(tmp_path):
    torch.manual_seed(0)
    module, xs = Awkward(), {"u": XS, "kind": np.arange(12, dtype=np.int32) % 2}
    ys = {"a": np.sin(XS), "b": np.cos(XS)}
    options = {"optimiser": optax.sgd(0.1), "loss": oa.SquaredLoss(), "epochs": 3, **QUIET}
    model = oa.TorchModel(module, unpack=True)
    oa.save_model(tmp_path / "model", oa.train(model, None, xs, outputs=ys, **options).model)
    trained = oa.load_model(tmp_path / "model", like=Awkward())

    optimiser = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        found = module(torch.tensor(XS), torch.tensor(xs["kind"]))
        torch.stack(
            [found[name] - torch.tensor(ys[name]) for name in ys]
        ).square().mean().backward()
        optimiser.step()
    torch.testing.assert_close(trained.state_dict(), module.state_dict())
    with pytest.raises(ValueError, match=r"state dict of a PyTorch module.*`like`"):
        oa.load_model(tmp_path / "model")
    with pytest.raises(ValueError, match="does not fit"):
        oa.load_model(tmp_path / "model", like=network())


@pytest.mark.slow
def test_a_normalised_network_resumes_and_is_saved_whole(tmp_path):
    def stop(model):
        raise KeyboardInterrupt

    def run(module, **options):
        model = oa.normalised(oa.TorchModel(module), XS, 5 * XS)
        options |= {"source": oa.Reuse(), "max_solves": 60}
        return oa.train(model, SIN, XS, oa.LpBall(0.3), **QUIET, **options)

    whole = run(network())
    with pytest.raises(KeyboardInterrupt):
        run(network(), directory=tmp_path, evaluate=stop, evaluate_every=3)
    resumed = run(network(), directory=tmp_path)
    assert resumed.stopped_by == "max_solves" and resumed.history[-1].num_solves <= 60
    assert np.array_equal(weights(resumed.model.model.module), weights(whole.model.model.module))
    with pytest.raises(ValueError, match="other settings"):
        run(whole.model.model.module, directory=tmp_path)

    oa.save_model(tmp_path / "model", whole.model)
    loaded = oa.load_model(tmp_path / "model", like=oa.normalised(oa.TorchModel(network()), XS, XS))
    assert np.array_equal(loaded(XS[0]), whole.model(XS[0]))


class Potential(nn.Module):
    def __init__(self, always_keeps_graph):
        super().__init__()
        self.stiffness = nn.Parameter(torch.ones(4))
        self.always_keeps_graph = always_keeps_graph

    def forward(self, x):
        energy = (self.stiffness * x.requires_grad_().cos()).sum()
        keeps_graph = self.training or self.always_keeps_graph
        return -torch.autograd.grad(energy, x, create_graph=keeps_graph)[0]


@pytest.mark.slow
def test_forces_and_several_outputs_train_with_the_default_loss():
    model, oracle = oa.TorchModel(Potential(True)), oa.FunctionOracle(lambda x: 1.2 * jnp.sin(x))
    trained = oa.train(model, oracle, XS, learning_rate=0.02, **QUIET).model
    assert gap(weights(trained.module), np.full(4, 1.2)) < 1e-2

    xs = {"u": XS, "kind": np.arange(12, dtype=np.int32) % 2}
    ys = {"a": np.sin(XS), "b": 100 * np.cos(XS)}
    model = oa.TorchModel(Awkward(), unpack=True)
    history = oa.train(model, None, xs, outputs=ys, epochs=20, **QUIET).history
    assert history[-1].loss < history[0].loss


@pytest.mark.filterwarnings("ignore:Attacks and metrics use finite differences")
def test_what_cannot_be_trained_is_refused_with_the_cause():
    def train(module):
        oa.train(oa.TorchModel(module), SIN, XS, **QUIET)

    with pytest.raises(ValueError, match="requires_grad"):
        train(network().requires_grad_(False))
    with pytest.raises(ValueError, match="mixes the samples"):
        train(nn.Sequential(nn.Linear(4, 4), nn.Softmax(dim=0)))
    with pytest.raises(ValueError, match="create_graph=True"):
        train(Potential(always_keeps_graph=False))
    idle = nn.Tanh()
    idle.gain = nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match="cannot be learnt: gain"):
        train(idle)


def test_a_file_of_torch_save_loads_unless_it_holds_objects(tmp_path):
    (tmp_path / "blank.py").write_text("import torch\nnetwork = torch.nn.Linear(4, 2)\n")
    like, path, module = f"{tmp_path / 'blank.py'}:network", tmp_path / "a.pt", nn.Linear(4, 2)
    for saved in (module.state_dict(), {"epoch": 3, "model_state_dict": module.state_dict()}):
        torch.save(saved, path)
        np.testing.assert_array_equal(weights(model_from(str(path), like).module), weights(module))
    for saved, message in [(module, "never loaded"), (network().state_dict(), "does not fit")]:
        torch.save(saved, path)
        with pytest.raises(ValueError, match=message):
            model_from(str(path), like)


@pytest.mark.slow
def test_the_command_writes_a_state_dict(tmp_path, monkeypatch):
    from safetensors.torch import load_file

    monkeypatch.chdir(tmp_path)
    np.save("xs.npy", XS)
    (tmp_path / "mine.py").write_text(
        "import jax.numpy as jnp, torch\n"
        "network = torch.nn.Conv1d(1, 1, 1)\n"
        "def solver(x): return 2 * x + 1\n"
    )
    common = "--oracle mine.py:solver --inputs xs.npy --radius 0.2 --add-channel"
    main(f"train {common} --model mine.py:network --learning-rate 0.1 --out hard".split())
    module = nn.Conv1d(1, 1, 1)
    module.load_state_dict(load_file("hard/model.safetensors"))
    assert gap(weights(module), np.float32([2, 1])) < 0.02
    model = "--model hard/model.safetensors --like mine.py:network"
    assert not main(f"audit {common} {model} --steps 3 --max-error 0.05".split())
