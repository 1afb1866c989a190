"""Four virtual CPU devices give what one device gives."""

import pickle

import jobs
import numpy as np
import pytest
import tiny


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    jobs.half_done(folder / "store")
    assert jobs.wait(jobs.start(jobs.on_meshes, folder, devices=4)) == [0]
    return pickle.loads((folder / "found").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("mesh", jobs.MESHES)
def test_a_mesh_gives_the_same_results(found, mesh):
    for name in jobs.on_one_device() if mesh == "2x2" else ["heads"]:
        expected = jobs.on_one_device()[name]
        np.testing.assert_allclose(found[mesh][name], expected, atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_heads_and_neurons_are_split_and_too_few_key_heads_are_copied(found):
    spec = tiny.load("llama").spec
    assert spec.kv_heads == 2
    for name, mesh in jobs.MESHES.items():
        shards, parts = found[name]["shards"], mesh["model"]
        assert shards["q"] == (spec.width, spec.heads * spec.head_dim // parts)
        assert shards["down"] == (spec.neurons // parts, spec.width)
        assert shards["k"] == (spec.width, spec.head_dim * (1 if parts == 2 else 2))


@pytest.mark.slow
def test_a_dictionary_on_a_mesh(found):
    np.testing.assert_allclose(found["features"], jobs.features(tiny.load("llama")), atol=1e-5)


@pytest.mark.slow
def test_a_store_from_one_device_resumes_on_four(found):
    np.testing.assert_allclose(found["resumed"], jobs.on_one_device()["heads"], atol=1e-5)


@pytest.mark.slow
def test_delta_layers_and_experts_on_a_mesh(tmp_path):
    job = jobs.start(jobs.hybrid_mixture_on_mesh, tmp_path, jobs.MESHES["2x2"], devices=4)
    assert jobs.wait(job) == [0]
    split, whole = pickle.loads((tmp_path / "found").read_bytes()), jobs.hybrid_mixture()
    for name in ("experts", "heads", "generate"):
        np.testing.assert_allclose(split[name], whole[name], atol=1e-5, err_msg=name)
    halved = {"q": 1, "k": 1, "v": 1, "z_gate": 1, "o": 0, "gate": 2, "up": 2, "down": 1}
    for name, axis in halved.items():
        assert 2 * split["shards"][name][axis] == whole["shards"][name][axis], name
