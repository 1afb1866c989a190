"""A report's first words follow its verdicts, whatever was or was not tested."""

from jaxinterp.arithmetic.accounts import measures, opening
from jaxinterp.arithmetic.estimates import UNKNOWN, exactly, jsonable, judge
from jaxinterp.arithmetic.reporting import number

HEURISTIC = {"labels": 0.95, "without_labels": 0.1, "indicators": 0.95, "waves": 0.4}
WAVY = {"labels": 0.4, "without_labels": 0.9, "indicators": 0.6, "waves": 0.95}
SKIPPED = {"skipped": "Too few.", "graded": 256, "accuracy": 0.004, "commonest": 0.01}
SKIPPED |= {"intervals": {"accuracy": (0, 0.01)}, "claims": {}, "places": {}}


def task(accuracies, ceiling=1.0):
    accuracies = {"mean": 0.0, "swapped": 0.05, "ceiling": ceiling, "exact": ceiling, **accuracies}
    accuracies |= {f"{name}_equal_size": accuracies[name] for name in ("indicators", "waves")}
    values = {measures.KEYS[name]: value for name, value in accuracies.items()}
    values |= {"result_gain": 0.9, "result_gain_untrained": 0.0, measures.FITTED: ceiling}
    found = {key: exactly(value) for key, value in values.items()}
    claims = measures.claims(found) | {"phases": judge(UNKNOWN, UNKNOWN)}
    intervals = {key: one.interval for key, one in found.items()}
    entry = {"skipped": None, "replacement": accuracies, "intervals": intervals, "claims": claims}
    return jsonable(values | entry)


def operator(mean, **places):
    entry = SKIPPED | {"accuracy": 0.9996} | mean | {"places": places or {"result": mean}}
    return entry | {"intervals": SKIPPED["intervals"] | mean.get("intervals", {})}


def opened(**operators):
    signs = {"add": "+", "subtract": "-", "divide": "/"}
    operators = {signs[name]: entry for name, entry in operators.items()}
    summary = {"operators": operators, "settings": {"accounts": {"headline": 4}}}
    *texts, picture = opening.opening(summary).parts
    return " ".join(texts), picture.name


def test_operators_are_told_apart():
    text, picture = opened(
        add=operator(task(WAVY)), subtract=operator(task(HEURISTIC)), divide=SKIPPED
    )
    assert "over 99.9% of addition" in text and "0.4% of division" in text
    assert "Division could not be studied." in text
    assert "For addition, a few waves are better" in text
    assert "(accuracy 0.95, against 0.60); for subtraction, worse (accuracy 0.40, against" in text
    assert "For subtraction, those heuristics are sufficient; for addition, not sufficient." in text
    assert (
        "For subtraction, they are necessary on the direct path to the logits; "
        "for addition, not necessary."
    ) in text
    assert "what one late MLP passes to another" in text
    assert "Only the top neurons" not in text
    assert "nothing here shows how the result is computed" in text and "turn" not in text
    assert picture == "replacement"


def test_a_figure_below_1_is_not_rounded_to_it():
    shown = [number(value) for value in (0.99, 0.996, 0.9996, 0.99999, 1)]
    assert shown == ["0.99", "0.996", "0.9996", "0.9999", "1.00"]


def test_places_are_named_where_they_disagree():
    wavy, absent = task(WAVY), {"skipped": "Too few."}
    text, _ = opened(add=operator(wavy, hundreds=absent, tens=task(HEURISTIC), units=wavy))
    assert "For the units of addition, a few waves are better" in text
    assert "for the tens of addition, worse" in text
    assert ". They carry the result" in text and "hundreds" not in text
    assert "digits one by one" in text


def test_nothing_is_said_to_suffice_under_a_ceiling_of_nothing():
    text, _ = opened(add=operator(task(WAVY, ceiling=0.0)))
    assert "own values give an accuracy of 0.00" in text
    assert "not known whether any account of them is sufficient" in text
    assert "those heuristics are" not in text and "necessary" not in text


def test_a_model_that_was_not_studied():
    text, picture = opened(add=SKIPPED)
    assert "says nothing of how the model computes" in text and "neuron" not in text
    assert picture == "accuracy"


def test_an_order_of_arrival_is_stated_only_where_it_is_clear():
    def series(waves, other, verdict):
        arrivals = {"waves": waves, "labels": other, "indicators": other}
        claim = {"verdict": verdict}
        return {
            "arrival": {name: step and {"value": step} for name, step in arrivals.items()},
            "claims": {"waves_before_labels": claim, "waves_before_indicators": claim},
        }

    tasks = {
        "a": series("step1", "step2", "supported"),
        "b": series("step2", "step1", "not supported"),
        "c": series("step1", "step2", "inconclusive"),
        "d": series("step1", None, "inconclusive"),
    }
    text = opening.through_training({"tasks": tasks})[1]
    assert "For a, waves arrive before the best heuristics (step1, against step2)." in text
    assert "For b, the best heuristics arrive before waves (step1, against step2)." in text
    assert "For c, the order of waves (step1) and the best heuristics (step2) is not clear." in text
    assert "For d, waves arrive at step1, and the best heuristics never clearly do." in text
