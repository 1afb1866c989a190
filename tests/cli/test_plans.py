"""`--dry-run`, and the same check before a real run. The hub is out of reach throughout."""

import re
from pathlib import Path

import jax
import pytest

from jaxinterp.checkpoints import listing
from jaxinterp.cli import dry_run
from jaxinterp.cli.common import Flags
from jaxinterp.cli.settings import ModelConfig
from jaxinterp.engine import devices
from jaxinterp.files import bundled
from jaxinterp.files.config import read_toml
from jaxinterp.loading import hub

LLAMA = "meta-llama/Meta-Llama-3-8B"
BUNDLED = [
    (path.parent.name, path.stem)
    for path in sorted(bundled.folder("configs").glob("*/*.toml"))
    if path.parent.name != "train"
]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def unavailable(*_):
        raise hub.Unavailable("The hub is unreachable.")

    monkeypatch.setattr(hub, "Revision", unavailable)
    monkeypatch.setattr(listing, "list_revisions", unavailable)


def facts(printed):
    return dict(re.findall(r"(?m)^([\w ]+): +(.+)", printed))


def stage_flops(printed):
    return {name: float(n) for name, n in re.findall(r"(?m)^ *(\w+) +(\d\.\d\de\+\d+) ", printed)}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), BUNDLED)
def test_every_bundled_config_fits_h100s_and_128_gb(command, kind, name):
    flags = {"paper": ["--model", "embedded"], "llama-3-70b": ["--mesh", "model=8"]}
    flags["qwen3.5-35b-a3b-experts"] = ["--mesh", "model=2"]
    status, said, err = command(kind, name, *flags.get(name, []), "--dry-run", "--device", "h100")
    assert status == 0, err
    assert said.endswith("It fits.\n") and facts(said)["Host memory"].endswith("of 128 GB")
    assert len(stage_flops(said)) > 1 and not Path("runs").exists()
    assert ("Lengths are estimated" in said) == (not facts(said)["Model"].startswith("embedded"))
    if re.search(r"\db$", name):
        assert facts(said)["Model"].endswith("mixed")
        # A series needs no probes where its config names the first late layer.
        assert ("probes" in stage_flops(said)) == ((kind, name) != ("checkpoints", "pythia-6.9b"))
        # GPT-J was published in float32, and the others in 16 bits.
        sizes = {"gpt-j-6b": (24, 25), "llama-3-70b": (17, 18), "qwen3.5-9b": (17, 18)}
        low, high = sizes.get(name, (13, 17))
        assert ("attention_knockout" in said) == (kind == "study" and name != "qwen3.5-9b")
        assert low < float(facts(said)["Memory per device"].split("(")[1].split()[0]) < high


@pytest.mark.slow
def test_a_plan_that_does_not_fit_says_what_would(command):
    plan = ["sweep", "--model", LLAMA, "--dry-run"]
    status, said, err = command(*plan, "--device", "v6e")
    assert status == 2 and "(32.1 GB of weights" in said
    assert "would fit with --dtype mixed or with --mesh data=1,model=2 (2 devices)" in err
    assert command(*plan, "--device", "v6e", "--dtype", "mixed").status == 0
    assert command(*plan, "--device", "v6e", "--mesh", "model=2").status == 0
    small_host = ["--dry-run", "--device", "h100", "--host-memory", "100MB"]
    status, _, err = command("sweep", "embedded", *small_host)
    assert status == 2 and "the host has 100 MB" in err and "No dtype or mesh would" in err


def test_a_plan_splits_llama_3_70b_over_devices_that_are_not_here(command):
    flags = ["--dtype", "bfloat16", "--mesh", "data=64,model=8", "--device", "h100", "--dry-run"]
    said = facts(command("sweep", "--model", "meta-llama/Meta-Llama-3-70B", *flags).out)
    assert f"({2 * 70.55 / 8:.1f} GB of weights" in said["Memory per device"]
    assert said["Cells"].startswith("5,120") and said["Download"] == "141 GB"


def test_the_expert_sweep_of_35b_needs_a_second_h100(command):
    status, _, err = command("sweep", "qwen3.5-35b-a3b-experts", "--dry-run", "--device", "h100")
    assert status == 2 and "--mesh data=1,model=2 (2 devices)" in err


@pytest.mark.parametrize("words", ["study paper", "checkpoints olmo-3-7b"])
def test_a_study_of_experts_is_refused_as_such_even_if_they_do_not_fit(command, words):
    flags = ["--model", "mistralai/Mixtral-8x7B-v0.1", "--dry-run", "--device", "h100"]
    status, _, err = command(*words.split(), *flags)
    assert status == 2 and "this mixtral model has experts" in err


def test_the_olmoe_series_finds_its_steps_in_order(monkeypatch):
    config = read_toml(bundled.folder("configs") / "checkpoints" / "olmoe-experts.toml")
    names = [f"step{n}-tokens{n * 2**22 // 10**9}B" for n in range(5000, 1220001, 5000)]
    versions = dict.fromkeys(sorted([*names, "main", "fp32"]), "commit")
    monkeypatch.setattr(listing, "list_revisions", lambda _: versions)
    assert [each.revision for each in listing.find(config["model"])] == names
    chosen = listing.find(config["model"], steps=config["steps"])
    assert [each.step for each in chosen] == config["steps"]
    assert chosen[0].revision == "step5000-tokens20B"


def test_attribution_is_planned_as_attribution(command, heads_config):
    exact = stage_flops(command("sweep", heads_config(), "--dry-run").out)
    found = stage_flops(command("sweep", heads_config(method="'attribution'"), "--dry-run").out)
    assert "sweep" not in found and 0 < found["attribution"] < exact["sweep"]


@pytest.mark.parametrize(
    "words", ["sweep embedded", "eval", "study", "checkpoints", "checkpoints heads"]
)
def test_a_real_run_that_does_not_fit_reads_no_weight(refused, monkeypatch, words):
    monkeypatch.setattr("jaxinterp.loading.sources.fetch", None)
    with devices.planning_for(devices.Device("small card", 10**3)):
        message = refused(*words.split())
    assert "does not fit. In float32 the weights take" in message and "small card" in message


@pytest.mark.parametrize(("dtype", "model_axis"), [("float32", 4), ("mixed", 2)])
def test_the_default_mesh_has_the_smallest_model_axis_that_fits(monkeypatch, dtype, model_axis):
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    settings = ModelConfig(model=LLAMA, dtype=dtype)
    with devices.planning_for(devices.KNOWN["v5e"], 128 * 10**9):
        mesh = dry_run.check(
            dry_run.PlannedCommand(Flags("study", "paper"), settings, lambda _: {})
        )
    assert mesh == {"data": 8 // model_axis, "model": model_axis}


def test_mixed_is_mentioned_once_on_an_accelerator_unless_a_dtype_was_chosen(command, heads_config):
    def mentions(config, *flags):
        return command("sweep", config, *flags).err.count("--dtype mixed")

    planned = ["--dry-run", "--device", "a100"]
    assert mentions(heads_config(), *planned) == 1
    assert mentions(heads_config(), *planned, "--dtype", "float32") == 0
    assert mentions(heads_config(dtype="'float32'"), *planned) == 0
    assert mentions(heads_config(), "--dry-run") == 0
    with devices.planning_for(devices.KNOWN["h100"]):
        assert mentions(heads_config()) == 1


@pytest.mark.parametrize("name", ["eval", "study", "checkpoints", "train"])
def test_a_command_for_one_host_refuses_several(refused, monkeypatch, name):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    assert f"`jaxinterp {name}` runs on one host, and JAX spans 4" in refused(name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device h100", "needs --dry-run"),
        ("--dry-run --device h10", "Did you mean 'h100'"),
        ("--dry-run --host-memory lots", "--host-memory 'lots' is not a size"),
    ],
)
def test_bad_flags_of_a_plan(refused, flags, message):
    assert message in refused("eval", *flags.split())
