"""The text and tables of the study's report."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from jaxinterp.arithmetic import figures, knockout, paper
from jaxinterp.arithmetic.claims import OVERLAP, Claim
from jaxinterp.arithmetic.classification import RULES, SIDES
from jaxinterp.arithmetic.grid import WHOLE
from jaxinterp.arithmetic.pipeline import TaskRun
from jaxinterp.arithmetic.settings import OPERATORS
from jaxinterp.arithmetic.summary import shown_claims
from jaxinterp.model.layers import attention_layers, is_hybrid
from jaxinterp.report import Parts, Picture, Table, VerdictCell

TOY = " The embedded model is a toy trained on these very problems, unlike the paper's models."
RULE = (
    "Each cell gives the measure, its 95% interval and the highest bar. A claim is "
    "supported if the measure lies above every bar, not supported if it lies below one, and else "
    "inconclusive. Against a control, that is judged by the 95% interval of their difference."
)

Json = Mapping[str, Any]


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if 0.9995 <= value < 1:  # never rounded to a perfect score
        return f"{min(value, 0.9999):.4f}"
    return f"{value:.3f}" if 0 < abs(value) < 0.095 or 0.995 <= value < 1 else f"{value:.2f}"


def with_interval(figure: Json) -> str:
    """Write a `value` with its `low` and `high`, as in "0.50 (0.40 to 0.60)"."""
    return "{} ({} to {})".format(*(number(figure[key]) for key in ("value", "low", "high")))


def named_layers(layers: Sequence[int]) -> str:
    """Write "layer 3" or "layers 0, 3", in lines short enough for a table's cell."""
    return textwrap.fill(f"layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}", 24)


def verdict_table(claims: Mapping[str, Claim], columns: Mapping[str, Json], heading: str) -> Table:
    """Tabulate `columns`, which maps headings to verdicts, beside the paper's, under `heading`."""

    def cell(verdict: Json | None) -> VerdictCell:
        if verdict is None:
            return VerdictCell("skipped")
        if verdict["value"] is None:
            return VerdictCell(verdict["verdict"], "not measurable")
        evidence = f"{with_interval(verdict)}\nbar {number(verdict['bar'])}"
        if verdict.get("accuracy") is not None:
            evidence += f"\naccuracy {number(verdict['accuracy'])}"
        if verdict.get("layers"):
            evidence += f"\nholds in {named_layers(verdict['layers'])}"
        return VerdictCell(verdict["verdict"], evidence)

    rows: list[list[str | VerdictCell]] = [
        [
            f"{claim.text}\nMeasure: {claim.measure}. Bar: {claim.bar}.",
            claim.paper,
            *(cell(verdicts.get(name)) for verdicts in columns.values()),
        ]
        for name, claim in claims.items()
    ]
    return Table(["Claim", heading, *columns], rows)


def settings_table(summary: Json) -> Table:
    rows = []
    for name, value in summary["settings"].items():
        pairs = value.items() if isinstance(value, dict) else [("", value)]
        text = ", ".join(f"{key} = " * bool(key) + json.dumps(item) for key, item in pairs)
        rows.append([name, text])
    return Table(["key", "value"], rows)


def _annotated(entry: Json) -> Json:
    """Add to the verdicts the layers that each holds in, and each circuit's accuracy.

    A faithful circuit may still lose answers.
    """
    task = entry.get("places", {}).get(WHOLE, entry)
    layers = {name: one["supported"] for name, one in task.get("layers_by_verdict", {}).items()}
    accuracies = {
        "faithfulness": entry["circuit_accuracy"],
        "few_heads": entry.get("few_heads", {}).get("accuracy"),
        "neuron_faithfulness": entry["neuron_accuracy"],
    }
    return {
        name: {**one, "accuracy": accuracies.get(name), "layers": layers.get(name)}
        for name, one in entry["claims"].items()
    }


def verdicts(summary: Json) -> Parts:
    operators = {OPERATORS[sign]: entry for sign, entry in summary["operators"].items()}
    settings, places = summary["settings"], {}
    shown = shown_claims(settings)
    claims, heading = paper.column(shown, summary["model"], settings["revision"])
    for name, entry in operators.items():
        if entry["skipped"]:
            yield f"Skipped {name}. {entry['skipped']}"
        for place, of_place in entry["places"].items():
            if of_place["skipped"]:
                yield f"Skipped the {place} of {name}. {of_place['skipped']}"
            elif place != WHOLE:
                places[f"{name}, {place}"] = _annotated(of_place)
    columns = {name: _annotated(entry) for name, entry in operators.items()}
    yield verdict_table(claims, columns, heading)
    yield (
        f"{RULE} The paper's lists are for + - * /. A verdict on replacement is for all late "
        "layers at once, which tests only their direct path to the logits. Its last line names the "
        "layers in which the claim holds when only that layer is replaced."
    )
    if places:
        yield "This model writes numbers digit by digit. Above is the mean of these places:"
        del claims["accuracy"]
        yield verdict_table(claims, places, heading)


def accuracy(summary: Json) -> Parts:
    yield "Table 3. An operator is graded on its whole grid, or on a random sample if skipped."
    rows = [
        [OPERATORS[sign], number(one["accuracy"]), number(one["commonest"]), f"{one['graded']:,}"]
        for sign, one in summary["operators"].items()
    ]
    yield Table(["operator", "accuracy", "always the commonest result", "prompts graded"], rows)


def place_entry(summary: Json, run: TaskRun) -> Json:
    """Look up a task's part of the summary."""
    return summary["operators"][run.task.grid.operator]["places"][run.task.place]


def circuit(summary: Json, runs: Sequence[TaskRun]) -> Parts:
    lead = (
        "Each part is patched from a prompt with another result. The indirect effect averages how "
        "far the other result's probability rises and the right one's falls, as ratios. "
        "One prompt can swamp a mean of ratios, so parts are ranked and drawn by their score: "
        "the mean of sign(effect) x ln(1 + |effect|). The arrays hold the plain mean too."
    )
    top_heads, spec, how = "the top heads", runs[0].model.spec, runs[0].settings.circuit
    if is_hybrid(spec):
        top_heads += " of the attention layers"
        lead += (
            f" The layers with attention are {', '.join(map(str, attention_layers(spec)))}. The "
            "others are delta layers, whose value heads are patched and ranked too, but have no "
            "pattern to draw. A head that its layer lacks is grey."
        )
    yield lead
    caption = "Figure 2: heads at the last position, patched exactly."
    yield Picture("figure-2-heads", figures.scores(runs, "head_score", "last"), caption)
    caption = "Figure 2: heads at all earlier tokens of the problem, patched exactly."
    if how.candidates < runs[0].circuit.sizes["rank"]:
        caption += f" Attribution chose these {how.candidates}, and the others are grey."
    yield Picture("figure-2-heads-earlier", figures.scores(runs, "earlier_score"), caption)
    caption = "Figure 2: MLP outputs at the tokens of each role, patched exactly."
    yield Picture("figure-2-mlps", figures.scores(runs, "mlp_score"), caption)
    caption = (
        f"Figure 2: where {top_heads} look from the last position, averaged over the discovery "
        "prompts. The tokens are those of the first prompt."
    )
    yield Picture("figure-2-attention", figures.attention(runs), caption)
    caption = (
        "Figure 11: faithfulness on the evaluation prompts with all MLPs and the top heads. A dot "
        f"marks the circuit. Heads were added to it until it reached {how.target} on the discovery "
        "prompts, so the finding is how many that took."
    )
    yield Picture("figure-11", figures.head_counts(runs), caption)

    rows = []
    for run in runs:
        entry = place_entry(summary, run)
        heads = [f"{layer}.{head}" for layer, head in entry["heads"]]
        listed = " ".join(heads[:24] + (["..."] if len(heads) > 24 else []))
        size = f"{len(heads)} of {run.circuit.sizes['rank']} ({entry['head_share']:.0%})"
        scores = (number(entry[key]) for key in ("faithfulness", "circuit_accuracy"))
        rows.append([run.task.name, size, *scores, listed])
    yield Table(["task", "heads", "faithfulness", "accuracy", "layer.head, best first"], rows)


def _late_layers(runs: Sequence[TaskRun]) -> str:
    given = runs[0].settings.neurons.first_late
    if given is not None:
        return f"The line marks the first late layer, which the config sets to {given}."
    return (
        "The line marks the first late layer: the first that gets half-way from a probe on the "
        "inputs alone (in the title) to the best accuracy at the last position. "
        "This rule is ours. The paper sets the layer for each of its models."
    )


def neurons(summary: Json, runs: Sequence[TaskRun]) -> Parts:
    caption = f"Figure 3: linear probes for the answer on each layer's output. {_late_layers(runs)}"
    yield Picture("figure-3", figures.probes(runs), caption)
    caption = (
        "Figure 4: the late neurons' effects, and the circuit's faithfulness when only the top "
        "ones escape mean ablation. The verdict uses the middle panel, as the paper does."
    )
    yield Picture("figure-4", figures.neuron_counts(runs), caption)

    yield "Faithfulness, and accuracy in brackets, by the late neurons that are kept:"
    spec, rows = runs[0].model.spec, []
    kept = {
        "": "top neurons",
        "_random": "as many random ones",
        "_none": "none",
        "_last_position": "top, ablating the last position only",
    }
    for run in runs:
        entry = place_entry(summary, run)
        late = f"{entry['first_late_layer']} to {spec.layers - 1}"
        top = f"{entry['neurons_per_layer']} of {spec.neurons}"
        cells = [
            f"{number(entry[f'neuron_faithfulness{end}'])} "
            f"({number(entry[f'neuron_accuracy{end}'])})"
            for end in kept
        ]
        rows.append([run.task.name, late, top, *cells, number(entry["attribution_agreement"])])
    header = ["task", "late layers", "top neurons a layer", *kept.values()]
    yield Table([*header, "attribution against exact (Spearman)"], rows)

    if len(runs) > 1:
        caption = "Figure 15: overlap of the top neurons, in the layers that are late for both."
        yield Picture("figure-15", figures.overlaps(runs), caption)
    if summary["mean_overlap"] is not None:
        yield (
            f"The mean over all pairs of operators is {number(summary['mean_overlap'])}. The paper "
            "gives 0.54 over the six pairs of Llama3-8B, and offers it to show that operators "
            "differ: nearly half of a pair's top neurons belong to only one of the two."
        )
    if summary["overlap"]:
        both = {"addition and subtraction": {"overlap": summary["overlap"]}}
        yield verdict_table({"overlap": OVERLAP}, both, "Paper")


def _rates(runs: Sequence[TaskRun]) -> Parts:
    """Tabulate the share classified, by each of the two rules that the authors give."""

    def cell(run: TaskRun, rule: str, sides: list[str]) -> str:
        flags = (one.sel(rule=rule, side=sides).any("side") for one in run.matched.values())
        return "{} ({}, {})".format(*(number(float(one.mean())) for one in flags))

    columns = {"on the operands": ["operand"], "on the result": ["result"], "any": list(SIDES)}
    rows = [
        [run.task.name, rule, *(cell(run, rule, sides) for sides in columns.values())]
        for run in runs
        for rule in RULES
    ]
    yield (
        "The paper's text and its code score a match differently. This study labels by the "
        f"{runs[0].settings.heuristics.rule}. Below is the share that matches a rule by each, and "
        "in brackets that for shuffled activations and for an untrained model."
    )
    yield Table(["task", "scored as in the", *columns], rows)


def heuristics(summary: Json, runs: Sequence[TaskRun]) -> Parts:
    how, held_out = runs[0].settings.knockout, runs[0].settings.heuristics.held_out
    yield (
        f"Neurons are classified on a random {1 - held_out:.0%} of the grid, and knocked out on "
        f"correctly answered prompts of {'the rest' if held_out else 'the same grid'}."
    )
    caption = (
        "Figure 6: the share of top neurons that match a heuristic, beside two controls. Any "
        "network that reads the operands can match rules on them, so the two kinds of rule are "
        "judged apart."
    )
    entries = [place_entry(summary, run) for run in runs]
    yield Picture("figure-6", figures.classification(runs, entries), caption)
    yield from _rates(runs)
    caption = (
        "Figure 7: accuracy with all neurons of one heuristic zeroed at every position, a dot for "
        f"each. The heuristics are those with at least {how.min_neurons} neurons, or if too few "
        "have, those with the most. The titles give the counts. Below the line, the loss falls on "
        "the prompts that satisfy the heuristic."
    )
    yield Picture("figure-7", figures.by_task(runs, figures.heuristic_knockout, 3.4), caption)
    caption = (
        "Figure 8: accuracy with each prompt's best-scoring associated neurons zeroed at the last "
        "position, or as many random unassociated top neurons, or as many others matched in "
        "strength: |activation| times the norm of the output vector. Those come from the whole "
        "layer, so some may follow a heuristic that was not looked for."
    )
    yield Picture("figure-8", figures.by_task(runs, figures.prompt_knockout, 3.2), caption)

    rows = []
    for run in filter(knockout.by_prompt, runs):
        means = knockout.by_prompt(run).sel(n=how.headline).mean("prompt")
        cells = zip(means["correct"].values, means["strength"].values, strict=True)
        zeroed = number(float(means["zeroed_per_layer"]))
        rows.append([run.task.name, zeroed, *(f"{number(a)} ({b:.3g})" for a, b in cells)])
    header = ["task", f"zeroed a layer, of at most {how.headline}"]
    yield Table([*header, "associated: accuracy (strength)", "random", "matched"], rows)


def failures(summary: Json, runs: Sequence[TaskRun]) -> Parts:
    compared = [run for run in runs if knockout.failures(run)]
    if not compared:
        yield "There are too few wrong answers for Figure 9."
        return
    solved = ", ".join(run.task.name for run in runs if run not in compared)
    left_out = f" There are too few wrong answers for {solved}." if solved else ""
    yield f"Each wrong answer is paired with a right one of the nearest result.{left_out}"
    figure = figures.failures(compared, {"neurons": ""}, "associated neurons")
    caption = (
        "Figure 9: top neurons with a heuristic that holds on the prompt. A triangle is the mean."
    )
    yield Picture("figure-9-neurons", figure, caption)
    contributions = {"contribution": "associated", "unassociated_contribution": "unassociated"}
    figure = figures.failures(compared, contributions, "summed activation x logit")
    caption = (
        "Figure 9: what the top neurons add to the right answer's logit. The claim needs a wider "
        "gap for the associated ones than for the others."
    )
    yield Picture("figure-9-contribution", figure, caption)

    rows = []
    for run in compared:
        for name, test in place_entry(summary, run)["failure_tests"].items():
            values = knockout.failures(run)[name]
            cells = [*map(number, values.mean("pair").values.tolist()), number(test["effect_size"])]
            measure, pairs = name.replace("_", " "), str(values.sizes["pair"])
            rows.append([run.task.name, measure, pairs, *cells, f"{test['p']:.2g}"])
    yield Table(["task", "measure", "pairs", "right", "wrong", "Cohen's d", "permutation p"], rows)
