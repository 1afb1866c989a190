"""The first words of a report: what a model does, and how sure that is.

Each sentence puts one claim's verdicts and figures into words, and says no more than they do.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxinterp.arithmetic.accounts import pictures
from jaxinterp.arithmetic.accounts.measures import FITTED, KEYS, MOST
from jaxinterp.arithmetic.grid import WHOLE
from jaxinterp.arithmetic.reporting import Json, number, with_interval
from jaxinterp.arithmetic.settings import OPERATORS
from jaxinterp.report import Picture, Section


class _Wording(NamedTuple):
    frame: str  # with a gap for one of the words
    words: tuple[str, str, str]  # for each of _VERDICTS
    figures: str = " ({value}, against {bar})"


_VERDICTS = ("supported", "not supported", "inconclusive")
_OFTEN = ("more often", "less often", "not clearly more often")
_BETTER = ("better", "worse", "not clearly better")
_ACCURACY = " (accuracy {value}, against {bar})"
_WORDINGS = {
    "result_rules": _Wording(
        "its top neurons match a heuristic on the result {} than the controls do", _OFTEN
    ),
    "result_gain": _Wording(
        "they carry the result, beyond the inputs, {} than in an untrained model", _OFTEN
    ),
    "labels_real": _Wording(
        "the neurons' own heuristics, put in their place, are {} than the controls",
        _BETTER,
        _ACCURACY,
    ),
    "labels_sufficient": _Wording(
        "those heuristics are {}", ("sufficient", "not sufficient", "perhaps sufficient"), ""
    ),
    "labels_necessary": _Wording(
        "they are {} on the direct path to the logits",
        ("necessary", "not necessary", "perhaps necessary"),
        "",
    ),
    "waves_better": _Wording(
        "a few waves are {} than as many heuristics, each the best of equally many",
        _BETTER,
        _ACCURACY,
    ),
    "phases": _Wording(
        "a turn of a wave of the first operand moves that wave of the result {} than the controls",
        ("more", "less", "not clearly more"),
        " (by {value} of the turn on average)",
    ),
}
_MOST_LISTED = 4  # more figures than this are given as a range


def opening(summary: Json) -> Section:
    operators = {OPERATORS[sign]: entry for sign, entry in summary["operators"].items()}
    studied = {name: entry for name, entry in operators.items() if not entry["skipped"]}
    paragraphs = [_accuracy(operators, studied)]
    if studied:
        tasks = [task for name, entry in studied.items() for task in _places(name, entry).values()]
        labels = ("labels_real", "labels_sufficient", "labels_necessary")
        paragraphs[0] += _say(studied, "result_rules", "result_gain")
        paragraphs += [
            _say(studied, *labels, "waves_better"),
            [*_say(studied, "phases"), *_best_wave(studied)],
            [*_sureness(studied, tasks), *_scope(tasks)],
        ]
    texts = [" ".join(sentences) for sentences in paragraphs if sentences]
    return Section("In short", [*texts, *_picture(summary, operators, studied)])


def listed(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def _accuracy(operators: Mapping[str, Json], studied: Mapping[str, Json]) -> list[str]:
    graded = [
        f"{_percent(entry['accuracy'])} of {name}"
        for name, entry in operators.items()
        if entry["graded"]
    ]
    sentences = [f"The model solves {listed(graded)} problems."] if graded else []
    skipped = [name for name in operators if name not in studied]
    if not studied:
        sentences.append(
            "No operator could be studied, so this report says nothing of how the model computes. "
            "The verdicts give the reasons."
        )
    elif skipped:
        sentences.append(f"{listed(skipped).capitalize()} could not be studied.")
    return sentences


def _percent(share: float) -> str:
    """Write a share as a percentage that is never rounded to all or none."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def _places(name: str, entry: Json) -> dict[str, Json]:
    return {
        name if place == WHOLE else f"the {place} of {name}": of_place
        for place, of_place in entry["places"].items()
        if not of_place["skipped"]
    }


def _verdict(entry: Json, claim: str) -> str | None:
    """Give the verdict on a claim, or None if it was not tested or could not be."""
    judged = entry["claims"].get(claim)
    return None if judged is None or judged["value"] is None else judged["verdict"]


def _subjects(studied: Mapping[str, Json], claim: str) -> dict[str, Json]:
    """Name each operator as a whole if its places all have its verdict, and else by place."""
    subjects: dict[str, Json] = {}
    for name, entry in studied.items():
        places = _places(name, entry)
        alike = len({_verdict(one, claim) for one in (entry, *places.values())}) == 1
        subjects |= {name: entry} if alike and len(places) > 1 else places
    return subjects


def _say(studied: Mapping[str, Json], *claims: str) -> list[str]:
    """Write a sentence for each claim that was tested, with a clause for each verdict on it."""
    sentences = []
    for claim in claims:
        wording, subjects = _WORDINGS[claim], _subjects(studied, claim)
        clauses: list[str] = []
        for verdict, words in zip(_VERDICTS, wording.words, strict=True):
            agreeing = {
                name: one for name, one in subjects.items() if _verdict(one, claim) == verdict
            }
            if agreeing:
                what = words if clauses else wording.frame.format(words)
                judged = [one["claims"][claim] for one in agreeing.values()]
                value, bar = (_figures([one[key] for one in judged]) for key in ("value", "bar"))
                # The first sentence names them all, in the order of the figures.
                known = list(agreeing) == list(studied) and claim != "result_rules"
                who = "" if known else f"for {listed(agreeing)}, "
                clauses.append(f"{who}{what}{wording.figures.format(value=value, bar=bar)}")
        if sentence := "; ".join(clauses):
            sentences.append(f"{sentence[0].upper()}{sentence[1:]}.")
    return sentences


def _figures(values: Sequence[float]) -> str:
    if len(set(map(number, values))) == 1:
        return number(values[0])
    if len(values) > _MOST_LISTED:
        return f"{number(min(values))} to {number(max(values))}"
    return listed(map(number, values))


def _best_wave(studied: Mapping[str, Json]) -> list[str]:
    """Report the wave that is followed furthest, which the mean over waves can hide."""
    waves = [
        (wave["follows"], wave["period"], name)
        for name, entry in studied.items()
        for of_place in _places(name, entry).values()
        for wave in of_place.get("phases_by_period", ())
        if wave["follows"]["value"] is not None
    ]
    if len(waves) < 2:
        return []
    follows, period, name = max(waves, key=lambda wave: wave[0]["value"])
    return [
        f"Of the {len(waves)} waves turned, that of period {period:.3g} in {name} is followed "
        f"furthest: {with_interval(follows)}, where adding phases would give 1. A wave that fits "
        "only once or twice into the results is read less surely than its interval says, and so "
        "is an average that includes it."
    ]


def _sureness(studied: Mapping[str, Json], tasks: Sequence[Json]) -> list[str]:
    quoted = [
        task["claims"][claim]
        for task in tasks
        for claim, wording in _WORDINGS.items()
        if wording.figures and _verdict(task, claim)
    ]
    reach = max(
        (abs(one[end] - one["value"]) for one in quoted for end in ("low", "high")), default=0
    )
    sentences = [
        "Each comparison rests on the 95% interval of a difference, over the prompts or neurons of "
        "this one model. The figures that are compared with controls are sure to "
        f"±{number(reach)} or better."
    ]
    if any(WHOLE not in entry["places"] for entry in studied.values()):
        sentences.append(
            "The model writes digits one by one, so each is tested given the earlier ones, and an "
            "operator's figure is the mean of its places."
        )
    return sentences


def _scope(tasks: Sequence[Json]) -> list[str]:
    """Say what the tests of the accounts do not show."""
    sentences = [
        "All late layers are replaced at once, by fits to the unedited run. So the comparisons are "
        "of what the neurons write for the logits, often mostly in the last layers, and do not "
        "test what one late MLP passes to another."
    ]
    if any(task[FITTED] < 1 for task in tasks):
        ceilings = [max(task[KEYS["ceiling"]], task[KEYS["exact"]]) for task in tasks]
        sentences.append(
            "Only the top neurons were replaced, with the other late ones at their means, so their "
            f"own values give an accuracy of {_figures(ceilings)}."
        )
    tested = [_verdict(task, "labels_sufficient") for task in tasks]
    if any(tested):
        sentences.append(
            f"Sufficient means keeping {MOST:.0%} of the accuracy that the neurons add to their "
            "means, and necessary that as much is lost without."
        )
    if not all(tested):
        sentences.append(
            "Where the neurons do not clearly beat their means, it is not known whether any "
            "account of them is sufficient."
        )
    if any(_verdict(task, "phases") for task in tasks):
        computation = "only turning a wave tests a computation"
    else:
        computation = "nothing here shows how the result is computed"
    return [*sentences, f"Waves and heuristics both read the true result, so {computation}."]


def _picture(
    summary: Json, operators: Mapping[str, Json], studied: Mapping[str, Json]
) -> list[Picture]:
    replaced = {
        name if place == WHOLE else f"{name}-{place}": of_place
        for name, entry in studied.items()
        for place, of_place in entry["places"].items()
        if not of_place["skipped"]
    }
    if replaced:
        caption = (
            "Accuracy on held-out prompts with the late neurons replaced by each account of them, "
            "all at once, with 95% intervals. The two grey bars are the controls."
        )
        terms = summary["settings"]["accounts"]["headline"]
        return [Picture("replacement", pictures.replacement(replaced, terms), caption)]
    graded = {name: entry for name, entry in operators.items() if entry["graded"]}
    caption = "Accuracy, with its 95% interval."
    return [Picture("accuracy", pictures.accuracy(graded), caption)] if graded else []


def through_training(summary: Json) -> list[str]:
    """Write the first paragraphs of a series' report."""
    rivals = {"labels": "the neurons' own heuristics", "indicators": "the best heuristics"}
    paragraphs = []
    for rival, words in rivals.items():
        groups: dict[str, list[str]] = {}
        for name, task in summary["tasks"].items():
            groups.setdefault(_order(task, rival, words), []).append(name)
        paragraphs.append(
            " ".join(f"For {listed(names)}, {text}." for text, names in groups.items())
        )
    rule = (
        "An account arrives at the checkpoint from which on it gives half of what it adds to "
        "accuracy at the end. An order is stated only where its 95% interval over the prompts "
        "excludes a tie. This is one run of training, and nothing is known between its checkpoints."
    )
    return [*paragraphs, rule]


def _order(task: Json, rival: str, words: str) -> str:
    waves, other = (task["arrival"][name] for name in ("waves", rival))
    if waves is None and other is None:
        return f"neither waves nor {words} end clearly above the neurons' means"
    if waves is None or other is None:
        arrival, name, lacking = (other, words, "waves") if other else (waves, "waves", words)
        return f"{name} arrive at {arrival['value']}, and {lacking} never clearly do"
    verdict = task["claims"][f"waves_before_{rival}"]["verdict"]
    first, second = waves["value"], other["value"]
    if verdict == "supported":
        return f"waves arrive before {words} ({first}, against {second})"
    if verdict == "not supported":
        return f"{words} arrive before waves ({second}, against {first})"
    if first == second:
        return f"waves and {words} both arrive at {first}, so their order is not known"
    return f"the order of waves ({first}) and {words} ({second}) is not clear"
