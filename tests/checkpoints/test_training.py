"""Training, and the embedded model that it made."""

import dataclasses
import json

import numpy as np
import pytest
import tiny

import jaxinterp as ji
from jaxinterp.checkpoints.training import TrainConfig, split, train
from jaxinterp.cli.common import Flags
from jaxinterp.cli.train import run as command
from jaxinterp.files import bundled
from jaxinterp.files.config import read_config

EMBEDDED = bundled.folder("models") / "embedded"
SMALL = TrainConfig(
    max_operand=9, max_result=20, layers=1, width=32, heads=2, neurons=32, steps=150, batch=32
)


def record(folder):
    return json.loads((folder / "training.json").read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("train")
    train(dataclasses.replace(SMALL, save=(50,)), folder)
    return folder


def test_training_learns_and_the_ordinary_loader_reads_its_checkpoints(trained):
    assert [c.step for c in ji.checkpoints.find(trained)] == [0, 50, 150]
    rows = np.concatenate([seen for seen, _ in split(SMALL).values()])
    metric = ji.metrics.log_prob(rows[:, 5].tolist())
    first, last = (
        float(
            ji.measure(ji.load(trained, revision=step), rows[:, :5].tolist(), metric=metric).mean()
        )
        for step in ("step0", "step150")
    )
    assert first == pytest.approx(-np.log(29), abs=0.1) and last > first + 0.5


def test_a_seed_gives_the_same_weights_and_earlier_ones_are_never_overwritten(trained, tmp_path):
    lines = [
        f"{key} = {value}" for key, value in vars(SMALL).items() if key not in ("save", "seed")
    ]
    (tmp_path / "small.toml").write_text("\n".join(["seed = 5", *lines]))
    command(Flags("train", str(tmp_path / "small.toml"), tmp_path), seed=0)
    file = "step150/model.safetensors"
    assert (tmp_path / file).read_bytes() == (trained / file).read_bytes()
    with pytest.raises(ji.InputError, match="already holds step0"):
        train(SMALL, tmp_path)


def test_training_starts_from_a_given_model_with_the_same_tokens(trained, tmp_path):
    with pytest.raises(ji.InputError, match="one token per number"):
        train(SMALL, tmp_path, start=str(tiny.folder("llama")))
    with pytest.raises(ji.InputError, match="diverged before step150"):
        train(dataclasses.replace(SMALL, learning_rate=1e9), tmp_path, start=str(trained))
    start = (tmp_path / "step0/model.safetensors").read_bytes()
    assert start == (trained / "step150/model.safetensors").read_bytes()
    assert not (tmp_path / "step150").exists()


@pytest.mark.parametrize(
    "changes", [{"steps": 0}, {"held_out": 1.0}, {"width": 30}, {"save": (151,)}, {"max_result": 5}]
)
def test_a_bad_setting_is_named(changes):
    with pytest.raises(ji.InputError, match=next(iter(changes))):
        dataclasses.replace(SMALL, **changes)


def test_the_record_of_held_out_prompts_follows_from_the_bundled_config():
    config = read_config("embedded", TrainConfig, kind="train")
    kept = record(EMBEDDED)
    assert kept["config"] == json.loads(json.dumps(dataclasses.asdict(config)))
    for symbol, (seen, _) in split(config).items():
        held = set(kept["held_out"][symbol].split())
        assert held.isdisjoint(f"{a}{symbol}{b}=" for a, b in seen[:, [1, 3]])
        assert len(held) / (len(held) + len(seen)) == pytest.approx(0.1, abs=1e-3)


def test_the_embedded_model_answers_its_held_out_prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, held = ji.load("embedded"), record(EMBEDDED)["held_out"]
    assert model.tokenize("12+34=") == [[model.tokenizer.bos_token_id, 12, 521, 34, 525]]
    prompts = " ".join(held.values()).split()
    # Two tokens, so that an answer counts only if the model then stops.
    answers = dict(zip(prompts, model.generate(prompts, max_tokens=2), strict=True))
    rules = {"+": int.__add__, "-": int.__sub__, "*": int.__mul__, "/": int.__floordiv__}
    for symbol, bar in {"+": 0.95, "-": 0.95, "*": 0.85, "/": 0.85}.items():
        right = [
            answers[prompt] == str(rules[symbol](*map(int, prompt[:-1].split(symbol))))
            for prompt in held[symbol].split()
        ]
        assert np.mean(right) >= bar, symbol


def test_the_embedded_checkpoints_are_many_and_small():
    steps = [checkpoint.step for checkpoint in ji.checkpoints.find("embedded")]
    assert steps == [int(step) for step in record(EMBEDDED)["held_out_accuracy"]]
    assert len(steps) >= 6 and steps[0] == 0
    assert sum(path.stat().st_size for path in EMBEDDED.rglob("*") if path.is_file()) <= 10e6
