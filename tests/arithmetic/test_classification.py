import re
from fractions import Fraction

import numpy as np
import pytest

import jaxinterp as ji
from jaxinterp.arithmetic import Heuristic, classify
from jaxinterp.arithmetic.classification import HeuristicScorer
from jaxinterp.arithmetic.grid import make_grid
from jaxinterp.arithmetic.heuristics import catalogue, other_catalogue
from jaxinterp.arithmetic.settings import HeuristicSettings, PromptSettings

PAPERS_RULE = {"max_coverage": 1, "centre": False, "min_z": 0}


def problems(operator, top=99):
    grid = make_grid(operator, PromptSettings(max_operand=top))
    return grid.op1, grid.op2, grid.result


def holds(name, op1, op2, result):
    """What a heuristic's name says, read without the package."""
    numbers = {"op1": op1, "op2": op2, "result": result}
    if name == "op1 = op2":
        return op1 == op2
    if "both" in name:
        each = [holds(name.replace("both", on), op1, op2, result) for on in ("op1", "op2")]
        return each[0] & each[1]
    if found := re.fullmatch(r"(\d+) <= (\w+) < (\d+)", name):
        return np.isin(numbers[found[2]], range(int(found[1]), int(found[3])))
    if found := re.fullmatch(r"(\w+) = (\d+) mod (\d+)", name):
        return numbers[found[1]] % int(found[3]) == int(found[2])
    if found := re.fullmatch(r"(\w+) like (...)", name):
        fitting = [n for n in np.unique(numbers[found[1]]) if re.fullmatch(found[2], f"{n:03}")]
        return np.isin(numbers[found[1]], fitting)
    assert name.startswith("result is ")
    return np.isin(result, [int(value) for value in re.findall(r"\d+", name)])


@pytest.mark.parametrize(
    ("operator", "name", "kind"),
    [
        ("+", "20 <= op1 < 50", "range"),
        ("-", "32 <= result < 82", "range"),
        ("/", "10 <= op2 < 20", "range"),
        ("+", "op2 = 3 mod 7", "modulo"),
        ("*", "result = 1 mod 3", "modulo"),
        ("+", "result like 1.2", "digit pattern"),
        ("*", "op1 like ..7", "digit pattern"),
        ("-", "op1 = op2", "identical operands"),
        ("/", "result is 3, 6 or 8", "several results"),
    ],
)
def test_a_planted_neuron_is_recovered(operator, name, kind):
    (op1, op2, result), rng = problems(operator), np.random.default_rng(0)
    planted = holds(name, op1, op2, result)
    activations = planted + 0.15 * rng.normal(size=(4, len(op1)))
    promoted = np.isin(np.arange(521), result[planted]) & ("result" in name)
    logits = (2 * promoted + 0.3 * rng.normal(size=(4, 521)))[:, result]
    found = classify(activations, op1, operator, op2, logits=logits)
    own = found.sel(heuristic=name)
    assert own["kind"] == kind and own["direct"] == ("result" in name)
    assert own["match"].all() and (own["score"] > 0.95).all()


def test_a_negative_neuron_matches_only_if_signed():
    op1, op2, _ = problems("+")
    activations = -1.0 * (op1 % 5 == 2) + 0.1 * np.random.default_rng(0).normal(size=(1, len(op1)))
    for signed in (False, True):
        found = classify(activations, op1, "+", op2, signed=signed)
        assert found["match"].sel(heuristic="op1 = 2 mod 5").item() == signed


def test_a_direct_heuristic_needs_the_output_vector_to_promote_its_results():
    (op1, op2, result), rng = problems("+"), np.random.default_rng(0)
    planted = result % 7 == 3
    activations = planted + 0.1 * rng.normal(size=(2, len(op1)))
    logits = np.outer([1, -1], planted) + 0.1 * rng.normal(size=(2, 199))[:, result]
    found = classify(activations, op1, "+", op2, logits=logits)
    assert found["match"].sel(heuristic="result = 3 mod 7").values.tolist() == [True, False]


@pytest.mark.parametrize("operator", "+-*/")
@pytest.mark.parametrize("shape", [np.asarray, np.abs, lambda z: np.maximum(z - 1, 0)])
def test_noise_is_seldom_classified(operator, shape):
    (op1, op2, result), rng = problems(operator), np.random.default_rng(0)
    activations = shape(rng.normal(size=(150, len(op1))))
    logits = rng.normal(size=(150, 521))[:, result]
    found = classify(activations, op1, operator, op2, logits=logits, signed=True)
    assert found["match"].any("heuristic").mean() < 0.1


def test_the_papers_rule_classifies_noise():
    op1, op2, _ = problems("+")
    noise = np.random.default_rng(0).normal(size=(10, len(op1)))
    assert classify(noise, op1, "+", op2, **PAPERS_RULE)["match"].any("heuristic").all()


def test_ties_favour_no_part_of_the_grid():
    op1, op2, result = problems("+")
    flat = np.array([[0.0], [0.3]]).repeat(len(op1), 1)
    logits = np.tile(result / 100, (2, 1))
    assert not classify(flat, op1, "+", op2, logits=logits, signed=True)["match"].any()


@pytest.mark.parametrize("operator", "+-*/")
@pytest.mark.parametrize("centre", [True, False])
def test_scores_equal_a_plain_loop(operator, centre):
    (op1, op2, result), rng = problems(operator, top=24), np.random.default_rng(1)
    shapes = [op1 % 3 == 0, -1.0 * (op2 > 9), np.isin(result, [2, 5]), result % 2, 0 * op1]
    activations = (3 * np.array(shapes) + rng.normal(size=(5, len(op1)))).astype(np.float32)
    logits = (1 + rng.normal(size=(5, 521)))[:, result].astype(np.float32)
    found = classify(
        activations, op1, operator, op2, logits=logits, signed=True, centre=centre, min_z=0
    )
    assert found["match"].any() and found.sizes["heuristic"] > 100
    scores, matches = found["score"].values, found["match"].values
    for column, name in enumerate(found["heuristic"].values):
        satisfied = holds(name, op1, op2, result)
        assert 0 < satisfied.mean() <= 0.55
        for neuron, values in enumerate(activations):
            if "result is" in name and np.isnan(scores[neuron, column]):
                continue
            added = (values - centre * values.mean()) * logits[neuron]
            rankings = [added] if "result" in name else [values, -values]
            score = max(satisfied[np.argsort(-r)[: satisfied.sum()]].mean() for r in rankings)
            assert scores[neuron, column] == pytest.approx(score), name
            assert matches[neuron, column] == (score >= 0.6), name


def code_depth(name, operator, size, prompts, side):
    """The top prompts that the authors' code reads, for operands below `side`."""
    fraction, capped = Fraction(prompts, side**2), "result" in name and operator in "*/"
    if found := re.search(r"mod (\d+)", name):
        n = int(found[1])
        count = int((side // n) * (side if name[:2] == "op" else side // n) * fraction)
        return max(min(count, side) if capped else count, 10)
    if "like" in name and not re.search(r"like \d.\.", name):
        return max(int(side * fraction), 10)
    return min(size, side) if capped else size


@pytest.mark.parametrize(("operator", "rule"), [("+", "text"), *((op, "code") for op in "-*/")])
def test_both_rules_equal_a_plain_loop_on_the_extended_catalogue(operator, rule):
    (op1, op2, result), rng = problems(operator, top=39), np.random.default_rng(1)
    shapes = [(op1 % 3 == 1) & (op2 % 3 == 1), -1.0 * (op2 == 17), result % 10 == 4]
    activations = (3 * np.array(shapes) + rng.normal(size=(3, len(op1)))).astype(np.float32)
    found = classify(activations, op1, operator, op2, signed=True, rule=rule, extended=True)
    found = found.sel(heuristic=found["kind"] != "several results")
    assert found["match"].sel(heuristic="both = 1 mod 3")[0]
    for name, scores in zip(found["heuristic"].values, found["score"].values.T, strict=True):
        satisfied = holds(name, op1, op2, result)
        depth = satisfied.sum()
        if rule == "code":
            depth = code_depth(name, operator, depth, len(op1), 40)
        ranked = satisfied[np.argsort(activations)]
        wanted = np.maximum(ranked[:, :depth].mean(1), ranked[:, -depth:].mean(1))
        assert np.abs(scores - wanted).max() < 1e-9, name


def test_the_codes_rule_labels_a_neuron_by_its_peak_alone():
    op1, op2, _ = problems("+", top=199)
    peaked = (op2 % 10 == 8) * (op1 < 30) + 0.1 * np.random.default_rng(0).normal(size=len(op1))
    for rule, matches in (("text", False), ("code", True)):
        found = classify(peaked[None], op1, "+", op2, rule=rule)
        assert found["match"].sel(heuristic="op2 like ..8").item() == matches


def test_exact_values_are_scored_only_if_asked_for():
    op1, op2, _ = problems("+", top=149)
    planted = (op2 == 10)[None] * 1.0
    assert "op2 like 010" not in classify(planted, op1, "+", op2)["heuristic"]
    found = classify(planted, op1, "+", op2, extended=True).sel(heuristic="op2 like 010")
    assert found["kind"] == "exact value" and found["score"] == 1


def test_the_codes_rule_finds_several_results_but_not_the_commonest():
    (op1, op2, result), rng = problems("/"), np.random.default_rng(0)
    planted = np.array([np.isin(result, values) for values in ([3, 6, 8], [0, 1])])
    noisy = planted + 0.1 * rng.normal(size=planted.shape)
    found = classify(noisy, op1, "/", op2, rule="code", max_coverage=1)
    several = found["match"].sel(heuristic=found["kind"] == "several results")
    assert several["heuristic"].values.tolist() == ["result is 3, 6 or 8"]
    assert several.values.tolist() == [[True], [False]]


@pytest.mark.parametrize("rule", ["text", "code"])
def test_one_ranking_gives_each_rules_rate_on_each_side(rule):
    grid, rng = make_grid("/", PromptSettings(max_operand=49)), np.random.default_rng(0)
    shapes = [grid.op1 % 10 == 3, np.isin(grid.result, [3, 6]), grid.op2 > 39, 0 * grid.op1]
    strengths = np.linspace(0, 3, 8)[:, None, None]
    maps = (strengths * shapes + rng.normal(size=(8, 4, len(grid)))).reshape(32, -1)
    how = HeuristicSettings(rule=rule)
    compared = other_catalogue(grid, how)
    scorer = HeuristicScorer(
        grid, catalogue(grid, how), how, signed=False, rng=rng, compared=compared
    )
    flags = scorer.score(maps, None, np.arange(len(grid)))[0]["classified"]
    assert (flags.sel(rule="text") != flags.sel(rule="code")).any()
    for name in ("text", "code"):
        alone = classify(maps, grid.op1, "/", grid.op2, rule=name, extended=True)
        for side, direct in (("operand", False), ("result", True)):
            wanted = alone["match"].values[:, alone["direct"].values == direct].any(1)
            assert wanted.any() and (flags.sel(rule=name, side=side) == wanted).all()


def test_an_unknown_rule_is_refused():
    with pytest.raises(ji.InputError, match="Give 'text' or 'code'"):
        classify([[1.0, 2.0]], [3, 4], "+", [1, 2], rule="paper")


def test_the_catalogue_is_the_papers():
    op1, op2 = np.divmod(np.arange(301 * 301), 301)
    found = classify(np.zeros((1, len(op1))), op1, "+", op2, **PAPERS_RULE)
    names = set(found["heuristic"].values)
    for width, stride in ((10, 10), (30, 10), (50, 16), (100, 33)):
        assert {f"{s} <= result < {s + width}" for s in range(0, 500, stride)} <= names
    for n in (2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 15):
        assert {f"op2 = {remainder} mod {n}" for remainder in range(n)} <= names
    assert {"op1 like 1.2", "op2 like .37", "result like ..0", "op1 = op2"} <= names


def test_a_users_heuristics_are_scored():
    op1, op2, _ = problems("+")
    carry = op1 % 10 + op2 % 10 >= 10
    own = [
        Heuristic("text", "op1 % 10 + op2 % 10 >= 10"),
        Heuristic("function", lambda op1, op2, result: op1 > 2 * op2),
        Heuristic("broad", "op1 > 3"),
    ]
    with pytest.warns(UserWarning, match="'broad' is left out"):
        found = classify(np.array([carry, op1 > 2 * op2]), op1, "+", op2, heuristics=own)
    matches = found["match"].sel(heuristic=["text", "function"]).values
    assert matches.tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize("text", ["__import__('os')", "op1.real > 2", "op3 > 1", "2 ** op1", ""])
def test_a_condition_is_not_python(text):
    with pytest.raises(ji.InputError, match="Cannot read the condition"):
        Heuristic("bad", text)


@pytest.mark.parametrize(
    ("activations", "operator", "op2", "message"),
    [
        ([[1.0, np.nan]], "+", [1, 2], "NaN"),
        ([[1.0, 2.0, 3.0]], "+", [1, 2], "shape"),
        ([[1.0, 2.0]], "/", [0, 2], "divide by 0"),
        ([[1.0, 2.0]], "-", [9, 2], "negative"),
        ([[1.0, 2.0]], "x", [1, 2], "No operator"),
        ([[1.0, 2.0]], "+", [1.5, 2], "integers"),
    ],
)
def test_bad_input_is_refused(activations, operator, op2, message):
    with pytest.raises(ji.InputError, match=message):
        classify(activations, [3, 4], operator, op2)


@pytest.mark.parametrize("setting", [{"threshold": 60}, {"max_coverage": 0}, {"min_z": -1}])
def test_a_setting_out_of_range_is_refused(setting):
    with pytest.raises(ji.InputError, match=f"{next(iter(setting))} is .*Give"):
        classify([[1.0, 2.0]], [3, 4], "+", [1, 2], **setting)
