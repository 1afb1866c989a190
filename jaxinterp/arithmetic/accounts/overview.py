"""The table and the figure that open a study's report."""

from collections.abc import Mapping

from jaxinterp.arithmetic.accounts import by_layer, pictures
from jaxinterp.arithmetic.accounts.measures import MOST
from jaxinterp.arithmetic.accounts.rivals import WITHOUT
from jaxinterp.arithmetic.grid import WHOLE
from jaxinterp.arithmetic.reporting import Json, named_layers, number, with_interval
from jaxinterp.arithmetic.settings import OPERATORS
from jaxinterp.report import Parts, Picture, Table, VerdictCell

_ANSWERS = dict(zip(by_layer.VERDICTS, ("yes", "no", "unclear"), strict=True))
_HEADER = (
    "Operator",
    "Account of a neuron",
    "Suffices in all late layers?\n(accuracy with it alone)",
    "Suffices in one layer?",
    "Needed in all late layers?\n(accuracy lost without it)",
    "Needed in one layer?",
)
_KEY = (
    "The late layers' MLP neurons are replaced, at the last position, by an account of them: a fit "
    "by heuristics, such as 60 <= result < 90, or by waves, such as a cosine of the result. "
    f"An account suffices if it keeps {MOST:.0%} of the accuracy that the neurons add to "
    "their means, and is needed if as much is lost without it. Brackets are 95% intervals, and "
    '"unclear" means that the interval does not decide. Replacing all layers at once tests only '
    "their direct path to the logits. When one layer is replaced, the later ones run on. A layer "
    f"is judged only if its means clearly keep less than {by_layer.KEPT:.0%} of the accuracy."
)

Row = list[str | VerdictCell]


def section(summary: Json) -> Parts:
    terms = summary["settings"]["accounts"]["headline"]
    operators = {OPERATORS[sign]: entry for sign, entry in summary["operators"].items()}
    rows: list[Row] = []
    studied: dict[str, Json] = {}
    for operator, entry in operators.items():
        for place, task in (entry["places"] or {WHOLE: entry}).items():
            name = operator if place == WHOLE else f"{operator}-{place}"
            if task["skipped"]:
                rows.append([name, "", VerdictCell("skipped", "see Verdicts"), "", "", ""])
            else:
                studied[name] = task
                rows += _rows(name, task, terms)
    yield Table(_HEADER, rows, _KEY)
    if studied:
        caption = (
            "Accuracy on held-out prompts, with 95% intervals, when one layer or all late layers "
            "are replaced. An account that suffices lies near the dashed line in the upper panel. "
            "One that is needed lies near the mean, or below it, in the lower panel."
        )
        yield Picture("replacement-by-layer", pictures.by_layer(studied, terms), caption)
        return
    graded = {name: entry for name, entry in operators.items() if entry["graded"]}
    if graded:
        caption = (
            "No operator could be studied. This is the model's accuracy, with its 95% interval."
        )
        yield Picture("accuracy", pictures.accuracy(graded), caption)


def _rows(name: str, task: Json, terms: int) -> list[Row]:
    """Make a row for each account. The task's name stands in the first alone."""
    rows: list[Row] = []
    for account in WITHOUT:
        row: Row = ["" if rows else name, pictures.descriptions(terms)[account]]
        for claim in (f"{account}_sufficient", f"{account}_necessary"):
            row += [_at_once(task["claims"][claim]), _layers(task["layers_by_verdict"][claim])]
        rows.append(row)
    return rows


def _at_once(claim: Json) -> VerdictCell:
    if claim["value"] is None:
        return VerdictCell("not judged", "the means do as well")
    evidence = f"{with_interval(claim)}, bar {number(claim['bar'])}"
    return VerdictCell(_ANSWERS[claim["verdict"]], evidence)


def _layers(by_verdict: Mapping[str, list[int]]) -> str:
    answers = [
        f"{_ANSWERS[verdict]} in {named_layers(layers)}"
        for verdict, layers in by_verdict.items()
        if layers
    ]
    return "\n".join(answers) or "no layer judged"
