"""A whole study of a small model that writes numbers digit by digit, against plain passes."""

import json
import re
import shutil

import numpy as np
import pytest
import xarray as xr
from plain import Plain, softmax
from small_study import CONFIG, MODEL, SERIES, command, files

import jaxinterp as ji
from jaxinterp.arithmetic import Heuristic, knockout, pipeline, run_study, study
from jaxinterp.arithmetic.settings import StudySettings
from jaxinterp.arithmetic.stages import Stages
from jaxinterp.files.config import read_config


class Finished:
    def __init__(self, folder):
        self.config, self.out = folder / "small.toml", folder / "out"
        self.config.write_text(CONFIG)
        self.printed, self.log = command("study", self.config, "--model", MODEL, "--out", self.out)
        self.summary = json.loads((self.out / "summary.json").read_text())
        self.model = ji.load(MODEL)
        self.plain = Plain(self.model)
        settings = read_config(self.config, StudySettings)
        grids = pipeline.Grids(settings.prompts, self.model.tokenizer)
        stages = Stages(self.out / "arrays", progress=False)
        self.runs = pipeline.OperatorRun(self.model, grids, "+", settings, stages).studied

    def stage(self, name):
        return xr.load_dataset(self.out / "arrays" / "addition" / f"{name}.zarr", engine="zarr")

    def asked(self, row, place, operator="+"):
        """The tokens before one digit of an answer, and that digit, whose token id it is too."""
        grid = self.runs[0].parent.grids[operator].grid
        a, b = grid.op1[row], grid.op2[row]
        text = f"<b>{a}{operator}{b} = {eval(f'{a}{operator}{b}'.replace('/', '//'))}"
        cut = len(text) - (2 if place == "tens" else 1)
        return self.model.tokenizer.encode(text[:cut]), int(text[cut])


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    return Finished(tmp_path_factory.mktemp("study"))


def check_summary_and_report(done):
    summary, added = done.summary, done.summary["operators"]["+"]
    assert summary["format_version"] == 1 and added["skipped"] is None
    names = ["faithfulness", "neuron_faithfulness", "classified"]
    names += ["circuit_accuracy", "neuron_accuracy", "result_gain", "result_gain_untrained"]
    for name in [*names, "classified_shuffled", "classified_untrained"]:
        places = [added["places"][place][name] for place in ("tens", "units")]
        assert added[name] == pytest.approx(np.mean(places))
        assert summary["operators"]["-"][name] is None
    assert set(added["knockout"]) == {"associated", "random", "matched"}
    accounts = {"mean", "swapped", "labels", "without_labels", "indicators", "waves"}
    assert set(added["replacement"]) == set(summary["operators"]["-"]["replacement"]) == accounts
    assert "Skipped subtraction. The model solves too few prompts" in done.printed
    assert re.search(r"addition/units/circuit: \d+\.\d s", done.log)

    page = (done.out / "report.html").read_text()
    _, first, second, *_ = page.split("<h2")
    assert (first.count("<table"), first.count("<img"), first.count("<p>")) == (1, 1, 0)
    assert ">Verdicts<" in second
    drawn = {path.stem.split("-")[1] for path in done.out.glob("figures/figure-*")}
    assert drawn == {*map(str, [*range(1, 10), 11, 12, 13, 15]), "b2"}
    assert "17 + 18 = 35" in page
    assert "&lt;b&gt;{op1}" in page and "&lt;i&gt;carry" in page
    assert "<b>" not in page and "<i>" not in page


def check_accuracy_and_maps(done):
    maps, solved = done.stage("maps"), []
    for a, b in np.ndindex(25, 25):
        tokens, answer = done.model.tokenizer.encode(f"<b>{a}+{b} = "), ""
        while len(answer) < 3 and (token := int(done.plain.logits(tokens)[-1].argmax())) < 10:
            tokens, answer = [*tokens, token], answer + str(token)
        solved.append(answer == str(a + b))
    assert maps["correct"].values.tolist() == solved
    assert 0.3 < done.summary["operators"]["+"]["accuracy"] == np.mean(solved) < 0.9

    outer, where = done.plain.outer, [maps[name].values for name in ("place", "layer", "index")]
    for neuron, (place, layer, index) in enumerate(zip(*where, strict=True)):
        for row in (3, 9 * 25 + 7, 17 * 25 + 18):
            found = maps["activation"].values[neuron, row]
            if place == "tens" and row == 3:
                assert np.isnan(found)
                continue
            wanted = done.plain.cache(done.asked(row, place)[0])["mlp_post", layer][-1, index]
            assert found == pytest.approx(wanted, abs=1e-4)
        logits = outer["unembed"] @ (done.plain.blocks[layer]["down"][index] * outer["final_norm"])
        assert maps["logit"].values[neuron] == pytest.approx(logits[:10] - logits.mean(), abs=1e-4)
        ends = [done.model.tokenizer.decode([token]) for token in logits.argsort()[[-1, 0]]]
        assert [maps[name].values[neuron, 0] for name in ("promoted", "suppressed")] == ends


def check_effects(done, place):
    chosen = done.stage(f"{place}/prompts")
    assert len(set(chosen["row"].values)) == 24
    assert done.stage("maps")["correct"].values[chosen["row"].values].all()
    assert min(chosen["op1"].min(), chosen["op2"].min()) > 5
    names = ("row", "source_row", "source_operator")
    pairs = list(zip(*(chosen[name].values[:12].tolist() for name in names), strict=True))
    if place == "tens":  # no other operator has a result with a sum's layout and tens
        assert {operator for *_, operator in pairs} == {"+", "-"}

    def effects(site, layer, part):
        found = []
        for row, source_row, operator in pairs:
            base, right = done.asked(row, place)
            source, other = done.asked(source_row, place, operator)
            theirs = done.plain.cache(source)[site, layer]

            def hook(*key_and_value, theirs=theirs):
                *key, value = key_and_value
                if key == [site, layer]:
                    value[part] = theirs[part]
                return value

            p, q = (softmax(done.plain.logits(base, *hooks)[-1]) for hooks in ([], [hook]))
            found.append(((q[other] - p[other]) / p[other] + (p[right] - q[right]) / q[right]) / 2)
        return np.array(found)

    def close(value):
        return pytest.approx(value, rel=2e-3, abs=1e-4)

    patched, ranking = done.stage(f"{place}/patching"), done.stage(f"{place}/neurons")

    def score(values):
        return np.mean(np.sign(values) * np.log(1 + abs(values)))

    best = {}
    for layer, head in np.ndindex(2, 4):
        last, earlier = (effects("z", layer, (at, head)) for at in (-1, slice(1, -1)))
        found = patched.sel(role="last").isel(layer=layer, head=head)
        assert found["head_effect"] == close(last.mean())
        assert found["head_score"] == close(score(last))
        assert found["earlier_score"] == close(score(earlier))
        best[layer, head] = max(score(last), score(earlier))
    ranked = done.stage(f"{place}/circuit")["ranked"].values.tolist()
    assert [best[tuple(head)] for head in ranked] == close(sorted(best.values(), reverse=True))
    for role, positions in (("op1", [1, 2]), ("op2", [4, 5]), ("last", -1)):
        found = patched["mlp_effect"].sel(role=role).values[0]
        assert found == close(effects("mlp_out", 0, positions).mean())
    last = ranking.sel(layer=1)
    wanted = [effects("mlp_post", 1, (-1, neuron)) for neuron in last["order"].values[:8]]
    wanted = [values.mean() + values.std() for values in wanted]
    assert last["effect"].values[last["order"].values[:8]] == close(wanted)
    assert wanted == sorted(wanted, reverse=True)


def check_faithfulness(done, run):
    place = run.task.place
    entry = done.summary["operators"]["+"]["places"][place]
    caches = [done.plain.cache(tokens) for tokens in run.experiment.reference]
    prompts = [done.asked(row, place) for row in run.chosen["row"].values[12:]]

    def normalized(heads, neurons):
        def hook(site, layer, value):
            if site not in ("z", "mlp_post"):
                return value
            kept = [h for own, h in heads if own == layer] if site == "z" else neurons[layer]
            mean = np.mean([cache[site, layer] for cache in caches], 0)
            mean[:, kept] = value[:, kept]
            return mean

        logits = np.array([done.plain.logits(tokens, hook)[-1] for tokens, _ in prompts])
        logits -= logits.mean(1, keepdims=True)
        return logits[range(12), [digit for _, digit in prompts]] / logits.max(1)

    every = dict.fromkeys(range(2), range(48))
    top = {
        layer: run.ranking["order"].sel(layer=layer).values[:8]
        for layer in run.ranking.layer.values
    }
    rng = run.parent.rng(f"addition/{place}/neuron_circuit")
    random = dict(zip(top, rng.permuted(run.ranking["order"].values, axis=1)[:, :8], strict=True))
    nothing = normalized([], {0: [], 1: []}).mean()
    for faithfulness, accuracy, neurons in (
        ("faithfulness", "circuit_accuracy", every),
        ("neuron_faithfulness", "neuron_accuracy", every | top),
        ("neuron_faithfulness_random", "neuron_accuracy_random", every | random),
    ):
        values = normalized(entry["heads"], neurons)
        wanted = (values.mean() - nothing) / (1 - nothing)
        assert entry[faithfulness] == pytest.approx(wanted, abs=1e-3)
        assert entry[accuracy] == pytest.approx(np.mean(values == 1))
    wanted = (normalized(entry["heads"][:1], every).mean() - nothing) / (1 - nothing)
    assert entry["claims"]["few_heads"]["value"] == pytest.approx(wanted, abs=1e-3)
    reached = run.circuit["discovery_faithfulness"] >= 0.9
    assert reached.idxmax() == len(entry["heads"])


def check_knockouts(done, run):
    classified, place = run.classified, run.task.place
    layers, indices = classified["layer"].values, classified["index"].values
    rows = classified["op1"].values * 25 + classified["op2"].values
    match, holds, score = (classified[name].values for name in ("match", "holds", "score"))
    seen = run.task.rows[run.scorer.rows]
    by_prompt, by_heuristic = knockout.by_prompt(run), knockout.by_heuristic(run)

    def survives(row, neurons, positions):
        def hook(site, layer, value):
            if site == "mlp_post":
                value[positions, [indices[n] for n in neurons if layers[n] == layer]] = 0
            return value

        tokens, digit = done.asked(row, place)
        return done.plain.logits(tokens, hook)[-1].argmax() == digit

    tested = by_prompt["op1"].values * 25 + by_prompt["op2"].values
    assert len(tested) == 12 and not set(tested) & set(seen)
    zeroed = 0
    for row, found in zip(
        tested, by_prompt["correct"].sel(choice="associated", n=3).values, strict=True
    ):
        best = np.where(match & holds[:, rows == row].T, score, 0).max(1)
        neurons = []
        for layer in set(layers):
            own = [n for n in np.argsort(-best, kind="stable") if layers[n] == layer and best[n]]
            neurons += own[: min(3, 8 - len(own))]
        zeroed += len(neurons)
        assert found == survives(row, neurons, -1)
    assert zeroed

    # The pool is drawn first from the stage's own generator.
    rng = run.parent.rng(f"addition/{place}/heuristic_knockout")
    pool = rng.permutation(np.flatnonzero(run.mapped["correct"] & classified["testable"]))[:100]
    assert by_heuristic.sizes["heuristic"] >= 5
    for name in by_heuristic["heuristic"].values:
        one = classified.sel(heuristic=name)
        neurons, satisfied = np.flatnonzero(one["match"]), one["holds"].values[pool]
        groups = [rows[pool[flags]][:12] for flags in (satisfied, ~satisfied)]
        wanted = [
            np.mean([survives(row, neurons, slice(None)) for row in group]) for group in groups
        ]
        assert by_heuristic["accuracy"].sel(heuristic=name).values == pytest.approx(wanted)


def check_sides_and_failures(done, run):
    entry = done.summary["operators"]["+"]["places"][run.task.place]
    classified, mapped, failures = run.classified, run.mapped, knockout.failures(run)
    match, names = classified["match"].values, classified["heuristic"].values
    on_result = classified["direct"].values
    assert all(on_result[i] for i, name in enumerate(names) if name.startswith("result"))
    for side, columns in (("result", on_result), ("operand", ~on_result)):
        rates = entry[f"{side}_rules"]
        assert rates["classified"] == match[:, columns].any(1).mean()
        assert rates["untrained"] <= entry["classified_untrained"]
        bar = entry["claims"][f"{side}_rules"]["bar"]
        assert bar == max(rates["shuffled"], rates["untrained"])

    # The two groups of neurons together give what all the top ones add on some such prompt.
    added = (mapped["activation"].values * mapped["logit"].values[:, mapped["answer"]]).sum(0)
    both = failures["contribution"] + failures["unassociated_contribution"]
    for total, result in zip(both.values.flat, both["result"].values.flat, strict=True):
        assert abs(added[mapped["result"] == result] - total).min() < 1e-3
    margin = -0.1 * failures["neurons"].sel(answer="right").mean()
    assert entry["claims"]["failure_neurons"]["bar"] == pytest.approx(margin)


def check_replacement_by_layer(done, run):
    """Each layer's mean, patched in by hand."""
    place = run.task.place
    stored = done.stage(f"{place}/replacement_by_layer")
    entries = done.summary["operators"]["+"]["places"][place]["replacement_by_layer"]
    assert [entry["layer"] for entry in entries] == list(range(run.first_late, 2))
    seen = run.task.rows[~run.parent.held_out[run.task.rows]]
    caches = [done.plain.cache(done.asked(row, place)[0]) for row in seen]
    rows = stored["op1"].values * 25 + stored["op2"].values
    assert not set(rows) & set(seen)
    for entry in entries:
        key = "mlp_post", entry["layer"]
        mean = np.mean([cache[key][-1] for cache in caches], 0)

        def hook(site, layer, value, key=key, mean=mean):
            if (site, layer) == key:
                value[-1] = mean
            return value

        asked = [done.asked(row, place) for row in rows]
        wanted = [done.plain.logits(tokens, hook)[-1].argmax() == digit for tokens, digit in asked]
        assert stored["correct"].sel(layer=entry["layer"], account="mean").values.tolist() == wanted
        assert entry["replacement"]["mean"] == np.mean(wanted)


def check_resuming(done, monkeypatch):
    monkeypatch.setattr(study, "_sections", lambda *_: [])  # drawn once already
    stages = done.out / "arrays" / "addition"
    shutil.rmtree(stages / "units" / "prompt_knockout.zarr")
    next((stages / "tens" / "heuristics.zarr" / "score").glob("[0-9]*")).unlink()
    _, log = command("study", done.config, "--model", MODEL, "--out", done.out)
    again = re.findall(r"addition/(\S+): \d", log)
    assert again == ["tens/heuristics", "units/prompt_knockout"]
    resumed = json.loads((done.out / "summary.json").read_text())
    assert resumed | {"seconds": None} == done.summary | {"seconds": None}


def check_refusals(done):
    before = files(done.out)
    for change, message in (
        ({"overrides": {"heuristics.threshold": 0.7}}, "threshold was 0.6 and is now 0.7"),
        ({"heuristics": [Heuristic("small", "op1 < 5")]}, "heuristics= was None"),
        ({"model": str(SERIES / "step200")}, "weights was"),
        ({"overrides": {"edition": 1}}, "only one method now. Delete the key"),
        ({"overrides": {"neurons.first_late": 2}, "out": done.out.parent / "new"}, "0 to 1"),
    ):
        with pytest.raises(ji.InputError, match=message):
            run_study(done.config, **{"out": done.out, "model": MODEL, **change})
        assert files(done.out) == before


@pytest.mark.slow
def test_a_study_of_digits(done, monkeypatch):
    """One test, so that parallel workers do not each run the study."""
    check_summary_and_report(done)
    check_accuracy_and_maps(done)
    assert [run.task.place for run in done.runs] == ["tens", "units"]
    for run in done.runs:
        check_effects(done, run.task.place)
        check_faithfulness(done, run)
        check_knockouts(done, run)
        check_sides_and_failures(done, run)
        check_replacement_by_layer(done, run)
    check_refusals(done)
    check_resuming(done, monkeypatch)


def test_an_untrained_model_stops_early(tmp_path):
    printed, _ = command("study", "--revision", "step0", "--out", tmp_path)
    assert printed.count("The model solves too few prompts") == 4
    operators = json.loads((tmp_path / "summary.json").read_text())["operators"]
    assert [entry["graded"] for entry in operators.values()] == [256] * 4
    assert {path.name for path in tmp_path.glob("arrays/*/*")} == {"screen.zarr"}
    assert "solves too few prompts" in (tmp_path / "report.html").read_text()


def test_a_study_in_mixed_is_told_from_one_in_float32(tmp_path):
    config, out = tmp_path / "small.toml", tmp_path / "out"
    config.write_text(CONFIG)
    untrained = str(SERIES / "step0")
    command("study", config, "--model", untrained, "--out", out, "--dtype", "mixed")
    assert (
        run_study(config, out=out, model=untrained, dtype="mixed")["settings"]["dtype"] == "mixed"
    )
    for change, message in (
        ({"model": untrained}, "dtype was mixed and is now float32"),
        ({"model": ji.load(untrained), "overrides": {"dtype": "mixed"}}, "weights was"),
        ({"model": ji.load(untrained), "dtype": "mixed"}, "loaded in float32"),
        ({"model": untrained, "dtype": "int8"}, "not supported"),
    ):
        with pytest.raises(ji.InputError, match=message):
            run_study(config, out=out, **change)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("report.html", "mine", "something else's report.html"),
        ("manifest.json", "[]", "belongs to something else"),
        ("manifest.json", '{"format": "jaxinterp.study", "format_version": 2}', "Upgrade"),
    ],
)
def test_a_folder_in_other_use_is_left_alone(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ji.InputError, match=message):
        run_study(out=tmp_path)
    assert files(tmp_path) == {tmp_path / name: text.encode()}
