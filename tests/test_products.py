"""The products of mixed precision against float64, with the forms that a CPU never picks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plain import Plain
from scipy.special import log_softmax

import jaxinterp as ji
from jaxinterp.engine import devices
from jaxinterp.engine.readout import Readout
from jaxinterp.loading.families import make_spec
from jaxinterp.loading.networks import random_network
from jaxinterp.nn import products
from jaxinterp.nn.ends import Unembedding

SUBSCRIPTS = "ni,io->no"
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def operands(dtype, shapes=((12, 96), (96, 40))):
    rng = np.random.default_rng(0)
    x, weight = (rng.normal(size=shape) for shape in shapes)
    return jnp.asarray(x, jnp.float32), jnp.asarray(weight, dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def error(found, exact):
    return np.linalg.norm(wide(found) - exact) / np.linalg.norm(exact)


def pretend(monkeypatch, platform):
    """What is traced from here on takes another platform's branches, and runs them on the CPU."""

    def choose(*operands, default, **branches):
        return branches.get(platform, default)(*operands)

    monkeypatch.setattr(jax.lax, "platform_dependent", choose)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [(SUBSCRIPTS, ((12, 96), (96, 40))), ("ne,ve->nv", ((12, 96), (40, 96)))],
)
def test_the_split_product_is_as_accurate_as_float32(dtype, subscripts, shapes):
    x, weight = operands(dtype, shapes)
    found = jax.jit(products.split_product, static_argnums=0)(subscripts, x, weight)
    assert found.dtype == jnp.float32
    # With two parts of x it would be 2e-6, and with one part of a float16 weight 2e-3.
    assert error(found, np.einsum(subscripts, wide(x), wide(weight))) < 4e-7


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_gpu_multiplies_a_16_bit_weight_in_bfloat16_alone(dtype):
    traced = jax.jit(products.product, static_argnums=0).trace(SUBSCRIPTS, *operands(dtype))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    dots = [line.split(" : ")[-1] for line in text.splitlines() if "dot_general" in line]
    assert [dot.count("xbf16>") for dot in dots] == [2] * (1 if dtype == "bfloat16" else 2)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_gradients_through_a_product_keep_their_digits(dtype, platform, monkeypatch):
    pretend(monkeypatch, platform)
    x, weight = operands(dtype)

    def loss(x, weight):
        return jnp.square(products.product(SUBSCRIPTS, x, weight)).sum() / 2

    y = wide(x) @ wide(weight)
    alone, (of_x, of_weight) = jax.grad(loss)(x, weight), jax.grad(loss, (0, 1))(x, weight)
    assert max(error(found, y @ wide(weight).T) for found in (alone, of_x)) < 1e-6
    assert of_weight.dtype == dtype
    assert error(of_weight, wide(x).T @ y) < float(jnp.finfo(dtype).eps) / 2


def test_a_tpu_stores_the_change_that_it_multiplies():
    traced = jax.jit(products.computed_once).trace(operands("bfloat16")[0])
    texts = {name: traced.lower(lowering_platforms=(name,)).as_text() for name in ("tpu", "cpu")}
    assert "optimization_barrier" in texts["tpu"] and "optimization_barrier" not in texts["cpu"]


# Each has a shape of its own, so that no code traced for another platform is found in a cache.
@pytest.mark.slow
@pytest.mark.parametrize(("platform", "width"), [("cuda", 24), ("tpu", 40)])
def test_a_sweep_in_an_accelerators_forms_gives_what_float64_gives(platform, width, monkeypatch):
    sizes = {"hidden_size": width, "intermediate_size": 20, "num_attention_heads": 2}
    config = {"model_type": "llama", "vocab_size": 2100, "num_hidden_layers": 2, **sizes}
    model = ji.Model(random_network(make_spec(config), dtype="mixed"))
    base, source, answers = [[1, 2, 3], [4, 5, 6]], [[9, 8, 7], [6, 5, 4]], [[7, 2099], [8, 9]]
    plain = Plain(model)

    def log_prob(row, patched_layer=None, head=None):
        def hook(site, layer, value):
            if (site, layer) == ("z", patched_layer):
                value[2, head] = plain.cache(source[row])["z", layer][2, head]
            return value

        logits = plain.logits(base[row] + answers[row][:1], hook)[2:]
        return log_softmax(logits, -1)[[0, 1], answers[row]].sum()

    exact = [log_prob(row, layer, head) - log_prob(row) for layer, head, row in np.ndindex(2, 2, 2)]
    pretend(monkeypatch, platform)
    edit, metric = ji.patch(ji.at("z", position=-1), source=source), ji.metrics.log_prob(answers)
    with devices.planning_for(devices.KNOWN["h100" if platform == "cuda" else "v6e"]):
        result = ji.sweep(model, base, edit, over=("layer", "head"), metric=metric)
    assert error(result - result.baseline, np.reshape(exact, (2, 2, 2))) < 0.02


@pytest.mark.parametrize("offset", [0, 40, -40, 200, -200])
def test_a_tpus_readout_holds_however_far_the_logits_move(offset, monkeypatch):
    pretend(monkeypatch, "tpu")
    unedited, table = operands("bfloat16", ((2, 1, 1, 8), (2100, 8)))
    table = table.at[:, 0].set(1)  # so the first entry adds the same to all logits
    unedited = jnp.round(4 * unedited) / 4  # so that the change is exact in bfloat16
    hidden = unedited + jnp.array([[0, 0.5] + [0] * 6, [offset, 1] + [0] * 6])[:, None]
    unembedding, targets = Unembedding(None, {"unembed": table}), np.full((2, 1, 1), 2099)
    before = unembedding.unedited_logits(unedited, None)
    readout = Readout("log_prob", targets, np.ones(targets.shape))
    found = readout(unembedding, hidden, unedited, before=before)
    exact = log_softmax(wide(hidden) @ wide(table).T, -1)[..., 2099]
    np.testing.assert_allclose(found, exact, atol=5e-5)
