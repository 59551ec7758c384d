"""PyTorch models are measured correctly, or refused with the cause."""

import collections
import copy
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import gap

import oracle_adv as oa
from oracle_adv.external.torch_checks import Faults, Trial
from oracle_adv.external.torch_model import autograd_of

torch = pytest.importorskip("torch")
nn = torch.nn

KEY = jax.random.key(0)
XS = np.float32(np.random.default_rng(0).uniform(-1, 1, (2, 8)))
SIN = oa.FunctionOracle(jnp.sin)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def predictions(model, xs=XS):
    return jax.vmap(model)(xs)


def faults(module, x=XS[:1]):
    trial = Trial(autograd_of(oa.TorchModel(module)), x)
    trial.require_function_of_one_sample()
    return trial.find_faults()


class Switched(nn.Module):
    """Its mode is more than a flag."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), nn.Dropout().eval())
        self.gain = 1.0

    def train(self, mode=True):
        self.gain = 1.0 if mode else 3.0
        return super().train(mode)

    def forward(self, x):
        return self.gain * self.layers(x)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_a_network_is_evaluated_and_left_as_it_was(wrap):
    network = Switched()
    modes = [part.training for part in network.modules()]
    found = autograd_of(oa.TorchModel(wrap(network))).forward(XS)
    assert gap(found, 3 * XS / np.sqrt(1 + 1e-5)) < 1e-6
    assert [part.training for part in network.modules()] == modes and network.gain == 1
    assert not network.layers[0].running_mean.any()


def test_a_random_model_and_one_that_mixes_samples_are_refused():
    def standardise(x):
        return (x - x.mean()) / x.std()

    with pytest.raises(ValueError, match=r"mixes the samples.*batched=False"):
        oa.generalisation_error(oa.TorchModel(standardise), SIN, XS)
    with pytest.raises(ValueError, match="mixes the samples"):
        faults(lambda x, lstm=nn.LSTM(8, 8): lstm(x)[0])  # noqa: B008
    with pytest.raises(ValueError, match="is random"):
        faults(lambda x: 300 + nn.functional.dropout(x))
    alone = autograd_of(oa.TorchModel(standardise, batched=False)).forward(XS)
    assert gap(alone, [(x - x.mean()) / x.std(ddof=1) for x in XS]) < 1e-6


def mlp(activation, width=64):
    return nn.Sequential(
        nn.Linear(8, width), activation, nn.Linear(width, width), activation, nn.Linear(width, 8)
    )


SOUND = {
    "ReLU": lambda: mlp(nn.ReLU()),
    "narrow ReLU": lambda: mlp(nn.ReLU(), width=4),
    "bfloat16": lambda: mlp(nn.GELU()).bfloat16(),
    "float64": lambda: mlp(nn.Tanh()).double(),
    "offset": lambda: lambda x: 101325 + x.sin(),
    "wiggly": lambda: lambda x: torch.sin(60 * x),
    "constant": lambda: torch.zeros_like,
    "layer norm": lambda: nn.LayerNorm(8),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_keeps_its_derivatives(name):
    rng = np.random.default_rng(1)
    for x in [np.zeros((1, 8)), *rng.normal(size=(10, 1, 8))]:
        assert faults(SOUND[name](), np.float32(x)) == Faults()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, w):
        return 3 * ctx.saved_tensors[0] ** 2 * w


@pytest.mark.slow
def test_an_operation_with_one_backward_pass_has_its_spectral_norm():
    model = oa.TorchModel(lambda x: torch.sin(x) + Cube.apply(x))
    with pytest.warns(UserWarning, match="second backward pass is missing"):
        top = oa.spectral_norm(model, SIN, XS, key=KEY)
    assert top.ok.all() and gap(top.value, (3 * XS**2).max(axis=1)) < 2e-3
    assert top.gradient != "exact" and oa.jacobian_error(model, SIN, XS).gradient == "exact"


def test_missing_modes_are_told_apart():
    found = faults(lambda x: torch.sin(x) + Cube.apply(x))
    assert found.vjp is None and "second backward" in found.jvp
    assert "misses a part" in faults(lambda x: torch.sin(x) + 0.05 * x.detach() ** 3).vjp


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("wrap", [lambda m: oa.Adapted(m, pre=lambda x: x), lambda m: m])
def test_a_detached_branch_counts(wrap):
    model = wrap(oa.TorchModel(lambda x: 1.001 * torch.sin(x) + 2 * x.detach() ** 3))
    error, slope = 0.001 * np.sin(XS) + 2 * XS**3, 0.001 * np.cos(XS) + 6 * XS**2
    with pytest.warns(UserWarning, match=r"finite differences.*detach"):
        found = oa.jacobian_error(model, SIN, XS)
    assert found.ok.all() and gap(found.value, np.linalg.norm(error * slope, axis=1)) < 2e-3


class Potential(nn.Module):
    def __init__(self, keeps_graph=True, sets_flag=False):
        super().__init__()
        self.keeps_graph, self.sets_flag = keeps_graph, sets_flag

    def forward(self, x):
        if self.sets_flag:
            x.requires_grad = True
        energy = torch.cos(3 * x.requires_grad_()).sum(1)
        (slope,) = torch.autograd.grad(energy.sum(), x, create_graph=self.keeps_graph)
        return {"energy": energy, "forces": -slope}


@pytest.mark.parametrize("sets_flag", [False, True])
def test_forces_from_autograd(sets_flag):
    autograd = autograd_of(oa.TorchModel(Potential(sets_flag=sets_flag), output="forces"))
    assert gap(autograd.forward(XS), 3 * np.sin(3 * XS)) < 1e-5
    _, graph = autograd.record(XS)
    assert gap(autograd.vjp(XS, np.ones_like(XS), graph), 9 * np.cos(3 * XS)) < 1e-5
    assert faults(Potential(sets_flag=sets_flag)) == Faults()
    assert faults(Potential(keeps_graph=False, sets_flag=sets_flag)).vjp is not None


def frozen(network):
    # PyTorch no longer exports the functions that make scripts, but it still runs them.
    trace = pytest.importorskip("torch.jit._trace").trace
    freeze = pytest.importorskip("torch.jit._freeze").freeze
    with warnings.catch_warnings(action="ignore"):
        return freeze(trace(network.eval(), torch.ones(1, 2, 4)))


def compiled_behind_a_function(network):
    compiled = torch.compile(network)
    return lambda x: compiled(x)


PACKAGED = {
    "attention": lambda network: network,
    "frozen": frozen,
    "compiled": torch.compile,
    "compiled behind a function": compiled_behind_a_function,
    "exported": lambda network: torch.export.export(
        network.eval(), (torch.ones(2, 2, 4),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    ).module(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PACKAGED)
def test_products_with_the_jacobian_of_attention(name):
    network = nn.TransformerEncoderLayer(4, 1, 4, batch_first=True)
    x, v = XS.reshape(2, 1, 2, 4)
    jacobian = torch.autograd.functional.jacobian(copy.deepcopy(network).eval(), torch.tensor(x))
    jacobian = jacobian.numpy().reshape(8, 8)
    model = oa.TorchModel(PACKAGED[name](network))
    with warnings.catch_warnings(action="error", category=UserWarning):
        _, tangent = jax.jvp(model, (x[0],), (v[0],))
        (gradient,) = jax.vjp(model, x[0])[1](v[0])
    assert gap(tangent.ravel(), jacobian @ v.ravel()) < 1e-4
    assert gap(gradient.ravel(), v.ravel() @ jacobian) < 1e-4


def test_arguments_and_outputs_need_no_wrapper():
    def network(u, gain, shift=0):
        return collections.OrderedDict(y=gain * u + shift, z=-u, note="text")

    def run(x, **options):
        return autograd_of(oa.TorchModel(network, **options)).forward(x)

    assert gap(run(XS, args=(2,), kwargs={"shift": 1}, output="y"), 2 * XS + 1) < 1e-6
    assert gap(run((XS, XS + 1), unpack=True, output="y"), XS * (XS + 1)) < 1e-6
    both = run({"gain": XS + 1, "u": XS}, unpack=True, output=["y", "z"])
    assert type(both) is dict and gap(both["z"], -XS) == 0
    with pytest.raises(ValueError, match=r"holds a str.*`output`"):
        run(XS, args=(2,))
    with pytest.raises(ValueError, match=r"'w'.*\['y', 'z', 'note'\]"):
        run(XS, args=(2,), output="w")
    with pytest.raises(ValueError, match="dictionary or a tuple"):
        run(XS, unpack=True)


@pytest.mark.slow
def test_a_data_processor_gives_physical_units():
    pytest.importorskip("neuralop")
    from neuralop.data.transforms.data_processors import DefaultDataProcessor
    from neuralop.data.transforms.normalizers import UnitGaussianNormalizer
    from neuralop.models import FNO

    def normaliser(mean, std):
        return UnitGaussianNormalizer(torch.tensor(mean), torch.tensor(std), eps=0)

    network = FNO(n_modes=(4,), in_channels=1, out_channels=1, hidden_channels=4, n_layers=1)
    processor = DefaultDataProcessor(normaliser(1.0, 2.0), normaliser(5.0, 30.0))
    model = oa.TorchModel(network, processor=processor, add_channel=True)
    expected = 5 + 30 * network(torch.tensor(XS[:, None] - 1) / 2)[:, 0]
    assert gap(predictions(model), expected.detach().numpy()) < 1e-5
    assert processor.training and model.has_vjp and model.has_jvp
