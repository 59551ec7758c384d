import json
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import gap

import oracle_adv as oa
from oracle_adv.core.errors import Argument, ArgumentError

FIXTURES = Path(__file__).parents[1] / "fixtures"


def small(key, width=3):
    return oa.FNO(1, 2, width, depth=1, key=key)


@pytest.mark.parametrize(
    "make",
    [
        lambda key: oa.FNO(2, (2, 3), 3, depth=2, mlp=True, padding=1, out_channels=2, key=key),
        lambda key: oa.DeepONet((3, 4), 4, harmonics=None, key=key),
        lambda key: oa.Recurrent(oa.Adapted(small(key), post=oa.Affine(2.0, jnp.ones(3))), 2),
    ],
)
def test_built_in_models_need_no_template(make, key, tmp_path):
    oa.save_model(tmp_path / "new" / "model", make(key))
    loaded = oa.load_model(tmp_path / "new" / "model")
    assert jax.tree.structure(loaded) == jax.tree.structure(make(key))
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, make(key)))
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model"]


def test_normalisers_survive_in_a_new_process(key, rng, tmp_path):
    xs = np.float32(1000 + rng.normal(size=(4, 8)))
    model = oa.normalised(small(key), xs, -xs)
    oa.save_model(tmp_path / "model", model)
    script = f"import oracle_adv as oa, numpy; print(oa.load_model('model')(numpy.float32({xs[0].tolist()})).tolist())"  # noqa: E501
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    np.testing.assert_allclose(json.loads(output), model(xs[0]), atol=2e-4)


def test_a_file_of_format_version_1():
    model = oa.load_model(FIXTURES / "model_v1.safetensors")
    expected = json.loads((FIXTURES / "model_v1.json").read_text())
    assert gap(model(np.float32(expected["input"])), expected["output"]) < 1e-5


class Own(eqx.Module):
    weight: jax.Array
    gain: float
    key: jax.Array
    activation: object = jnp.tanh


def test_a_users_class_loads_with_a_template(key, tmp_path):
    model = Own(jnp.array([1 + 2j, 3j], jnp.complex64), 0.1, key)
    oa.save_model(tmp_path / "model", model)
    with pytest.raises(ArgumentError, match="give it as `like`") as error:
        oa.load_model(tmp_path / "model")
    assert Argument("like") in error.value.args
    like = Own(jnp.zeros(2, jnp.complex64), 0.0, jax.random.key(9))
    assert eqx.tree_equal(oa.load_model(tmp_path / "model", like=like), model)


def test_an_edited_model_is_not_rebuilt_from_its_arguments(key, tmp_path):
    model = eqx.tree_at(lambda m: m.blocks, small(key), small(key).blocks * 2)
    oa.save_model(tmp_path / "model", model)
    with pytest.raises(ValueError, match="give it as `like`"):
        oa.load_model(tmp_path / "model")


def test_bad_files_and_templates(key, tmp_path):
    path = tmp_path / "model"
    oa.save_model(path, small(key))
    with pytest.raises(ValueError, match=r"has shape \(2, 3\), but the model needs \(2, 4\)"):
        oa.load_model(path, like=small(key, 4))
    with pytest.raises(ValueError, match="does not fit"):
        oa.load_model(path, like=oa.Adapted(small(key)))
    content = path.read_bytes()
    path.write_bytes(content.replace(b'version\\": 1', b'version\\": 7'))
    with pytest.raises(ValueError, match="format version 7"):
        oa.load_model(path)
    path.write_bytes(content[:-10])
    with pytest.raises(ValueError, match="cut short"):
        oa.load_model(path)
    safetensors.numpy.save_file({"w": np.ones(2)}, path)
    with pytest.raises(ValueError, match="did not write it"):
        oa.load_model(path)
    with pytest.raises(ValueError, match="no arrays"):
        oa.save_model(path, lambda x: x)


def test_a_template_that_computes_something_else_is_refused(key, tmp_path):
    def mlp(activation):
        return eqx.nn.MLP(2, 2, 3, 1, activation=activation, key=key)

    path = tmp_path / "model"
    oa.save_model(path, mlp(lambda x: jnp.tanh(x)))
    assert oa.load_model(path, like=mlp(jnp.tanh)).activation is jnp.tanh
    with pytest.raises(ValueError, match=r"`model\.activation` is another function"):
        oa.load_model(path, like=mlp(lambda x: jnp.tanh(2 * x)))
    assert oa.load_model(path, like=mlp(jnp.sin), strict=False).activation is jnp.sin
    oa.save_model(path, small(key))
    with pytest.raises(ValueError, match=r"`model\.padding` was 0, and is 2"):
        oa.load_model(path, like=oa.FNO(1, 2, 3, depth=1, padding=2, key=key))
