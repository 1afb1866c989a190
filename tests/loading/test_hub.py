"""Loading through the real hub client, from a server on loopback."""

import fake_hub
import numpy as np
import pytest
import tiny
from fake_hub import REPO
from huggingface_hub import constants

import jaxinterp as ji
from jaxinterp.loading.hub import list_revisions
from jaxinterp.loading.networks import card_spec, describe, load_model


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with fake_hub.serve(monkeypatch, tmp_path / "cache") as hub:
        hub.add("main", tiny.folder("llama"))
        hub.add("step1", tiny.folder("gpt2"))
        yield hub


def test_a_revision_is_fetched_once_and_then_works_offline(hub, monkeypatch):
    first = load_model(REPO, revision="step1")[0]
    assert first.spec.family == "gpt2"
    load_model(REPO, revision="step1")
    assert hub.downloads == [("step1", "config.json"), ("step1", "model.safetensors")]
    hub.failure = 503, ""
    with pytest.warns(UserWarning, match="cached copy"):
        load_model(REPO, revision="step1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    again = load_model(REPO, revision="step1")[0]
    np.testing.assert_array_equal(again.outer["embed"], first.outer["embed"])


def test_a_branch_that_has_moved_is_fetched_again(hub):
    assert load_model(REPO)[0].spec.family == "llama"
    hub.add("main", tiny.folder("qwen2"))
    assert load_model(REPO)[0].spec.family == "qwen2"


def test_describing_fetches_no_weight_and_counts_what_is_missing(hub):
    assert describe(REPO).download_bytes == len(hub.revisions["main"]["model.safetensors"])
    assert hub.downloads == [("main", "config.json")]
    load_model(REPO)
    assert describe(REPO).download_bytes == 0


def test_a_card_describes_a_known_model_that_the_hub_withholds(hub):
    hub.failure, name = (401, "GatedRepo"), "meta-llama/Meta-Llama-3-8B"
    with pytest.warns(UserWarning, match="gated"):
        assert describe(name) == (card_spec(name), None, 2 * 8_030_261_248, "bfloat16")


def test_gated_missing_and_unreachable_models_are_told_apart(hub):
    with pytest.raises(ji.InputError, match=r"'lab/other' was not found.*spelling"):
        load_model("lab/other")
    with pytest.raises(ji.InputError, match="no revision 'step7'"):
        load_model(REPO, revision="step7")
    hub.failure = 403, "GatedRepo"
    with pytest.raises(ji.InputError, match=r"is gated.*hf auth login"):
        load_model(REPO)
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ji.InputError, match=r"unreachable.*local folder"):
        load_model(REPO)


@pytest.mark.parametrize("hiccups", [[429], [502], [503, 504, 500], [None]])
def test_a_busy_hub_is_asked_again(hub, hiccups):
    hub.hiccups = list(hiccups)
    assert load_model(REPO)[0].spec.family == "llama"
    hub.hiccups = list(hiccups)
    assert list_revisions(REPO).keys() == {"main", "step1"}


@pytest.mark.parametrize("attempt", ["dry run", "failed load"])
def test_a_newer_commit_that_is_not_fetched_leaves_the_cache_usable(hub, monkeypatch, attempt):
    load_model(REPO)
    hub.add("main", tiny.folder("qwen2"))
    if attempt == "dry run":
        assert describe(REPO).spec.family == "qwen2"
    else:
        del hub.revisions["main"]["model.safetensors"]
        with pytest.raises(ji.InputError, match="no weights"):
            load_model(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_model(REPO)[0].spec.family == "llama"


def test_a_commit_that_lands_between_two_downloads_changes_nothing(hub, monkeypatch):
    hub.pushes["config.json"] = hub.revisions["step1"]
    assert load_model(REPO)[0].spec.family == "llama"
    assert not hub.pushes
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_model(REPO)[0].spec.family == "llama"


def test_shards_on_the_hub_win_over_a_single_file_with_a_warning(hub):
    files = hub.revisions["main"]
    files["shard.safetensors"] = files["model.safetensors"]
    files["model.safetensors"] = hub.revisions["step1"]["model.safetensors"]
    files["model.safetensors.index.json"] = b'{"weight_map": {"any": "shard.safetensors"}}'
    with pytest.warns(UserWarning, match="Using the shards"):
        assert load_model(REPO)[0].spec.family == "llama"
