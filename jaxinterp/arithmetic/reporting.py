"""The text and tables of the study's report."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxinterp.arithmetic import figures
from jaxinterp.arithmetic.grid import WHOLE
from jaxinterp.arithmetic.pipeline import TaskRun
from jaxinterp.arithmetic.settings import OPERATORS
from jaxinterp.arithmetic.summary import CLAIMS, OVERLAP, Claim
from jaxinterp.report import Picture, Section, Table, Verdict

PAPER = (
    'Nikankin, Reusch, Mueller and Belinkov, "Arithmetic Without Algorithms: Language Models Solve '
    'Math With a Bag of Heuristics" (ICLR 2025)'
)
TOY = " The embedded model is a toy trained on these very problems, unlike the paper's models."
RULE = (
    "Each cell gives the measure, its 95% bootstrap interval and the bar. A claim is supported if "
    "the interval lies above the bar, not supported if below, and inconclusive if across. A bar "
    "made of controls is the strongest of them."
)

Json = Mapping[str, Any]


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if 0 < abs(value) < 0.095 or 0.995 <= value < 1 else f"{value:.2f}"


def verdict_table(
    claims: Mapping[str, Claim], columns: Mapping[str, Json], paper: str = "Paper, Llama3-8B"
) -> Table:
    """`columns` maps a heading to the verdicts under it."""

    def cell(found: Json | None) -> Verdict:
        if found is None:
            return Verdict("skipped")
        if found["value"] is None:
            return Verdict(found["verdict"], "too few cases")
        value, low, high, bar = (number(found[key]) for key in ("value", "low", "high", "bar"))
        return Verdict(found["verdict"], f"{value} ({low} to {high})\nbar {bar}")

    rows: list[list[str | Verdict]] = [
        [
            f"{claim.text}\nMeasure: {claim.measure}. Bar: {claim.bar}.",
            claim.paper,
            *(cell(verdicts.get(name)) for verdicts in columns.values()),
        ]
        for name, claim in claims.items()
    ]
    return Table(["Claim", paper, *columns], rows)


def settings_section(summary: Json) -> Section:
    rows = []
    for name, value in summary["settings"].items():
        pairs = value.items() if isinstance(value, dict) else [("", value)]
        text = ", ".join(f"{key} = " * bool(key) + json.dumps(item) for key, item in pairs)
        rows.append([name, text])
    return Section("Settings", [Table(["key", "value"], rows)])


def verdicts(summary: Json) -> Section:
    operators = {OPERATORS[sign]: entry for sign, entry in summary["operators"].items()}
    parts: list[str | Table | Picture] = []
    places = {}
    for name, entry in operators.items():
        parts += [f"Skipped {name}. {entry['skipped']}"] if entry["skipped"] else []
        for place, found in entry["places"].items():
            if found["skipped"]:
                parts.append(f"Skipped the {place} of {name}. {found['skipped']}")
            elif place != WHOLE:
                places[f"{name}, {place}"] = found["claims"]
    parts += [verdict_table(CLAIMS, {n: entry["claims"] for n, entry in operators.items()}), RULE]
    if summary["overlap"]:
        both = {"addition and subtraction": {"overlap": summary["overlap"]}}
        parts.append(verdict_table({"overlap": OVERLAP}, both))
    if places:
        parts.append("This model writes numbers digit by digit. Above is the mean of these places:")
        parts.append(verdict_table({n: c for n, c in CLAIMS.items() if n != "accuracy"}, places))
    return Section("Verdicts", parts)


def accuracy(summary: Json) -> Section:
    rows = [
        [
            OPERATORS[sign],
            number(one["accuracy"]),
            number(one["commonest"]),
            f"{one['graded']:,}",
        ]
        for sign, one in summary["operators"].items()
    ]
    header = ["operator", "accuracy", "always the commonest result", "prompts graded"]
    text = "Table 3. An operator is graded on its whole grid, or on a random sample if skipped."
    return Section("Accuracy", [text, Table(header, rows)])


def _entry(summary: Json, run: TaskRun) -> Json:
    return summary["operators"][run.task.grid.operator]["places"][run.task.place]


def circuit(summary: Json, runs: Sequence[TaskRun]) -> Section:
    rows = []
    for run in runs:
        entry = _entry(summary, run)
        heads = [f"{layer}.{head}" for layer, head in entry["heads"]]
        listed = " ".join(heads[:24]) + " ..." * (len(heads) > 24)
        size = f"{len(heads)} of {run.circuit.sizes['rank']}"
        rows.append([run.task.name, number(entry["faithfulness"]), size, listed])
    return Section(
        "Circuit",
        [
            "Each part is patched from a prompt with another result. The indirect effect averages "
            "how far the other result's probability rises and the right one's falls, as ratios.",
            Picture(
                "figure-2-heads",
                figures.heads_at_last(runs),
                "Figure 2: heads at the last position, patched exactly.",
            ),
            Picture(
                "figure-2-heads-earlier",
                figures.heads_earlier(runs),
                "Figure 2: each head's largest effect at an earlier role, by attribution.",
            ),
            Picture(
                "figure-2-mlps",
                figures.mlps(runs),
                "Figure 2: MLP outputs at the last token of each role, patched exactly.",
            ),
            Picture(
                "figure-2-attention",
                figures.attention(runs),
                "Figure 2: where the top heads look from the last position, averaged over the "
                "discovery prompts. The tokens are those of the first prompt.",
            ),
            Picture(
                "figure-11",
                figures.head_counts(runs),
                "Figure 11: faithfulness on the evaluation prompts with all MLPs and the top "
                "heads. A dot marks the circuit, whose size was chosen on the discovery prompts.",
            ),
            Table(["task", "faithfulness", "heads", "layer.head, by effect"], rows),
        ],
    )


def neurons(summary: Json, runs: Sequence[TaskRun]) -> Section:
    spec, rows = runs[0].model.spec, []
    for run in runs:
        entry = _entry(summary, run)
        keys = [f"neuron_faithfulness{end}" for end in ("", "_none", "_last_position")]
        keys.append("attribution_agreement")
        late = f"{entry['first_late_layer']} to {spec.layers - 1}"
        top = f"{entry['neurons_per_layer']} of {spec.neurons}"
        rows.append([run.task.name, late, top, *(number(entry[key]) for key in keys)])
    header = ["task", "late layers", "top neurons a layer", "faithfulness", "with none kept"]
    header += ["ablated at the last position only", "attribution against exact (Spearman)"]
    parts: list[str | Table | Picture] = [
        Picture(
            "figure-3",
            figures.probes(runs),
            "Figure 3: linear probes for the answer on each layer's output. The late layers start "
            "at the first to reach half of the best accuracy at the last position.",
        ),
        Picture(
            "figure-4",
            figures.neuron_counts(runs),
            "Figure 4: the late neurons' effects, and the circuit's faithfulness when only the "
            "top ones escape mean ablation. The verdict uses the middle panel, as the paper does.",
        ),
        Table(header, rows),
    ]
    if len(runs) > 1:
        caption = "Figure 15: overlap of the top neurons, in the layers that are late for both."
        parts.append(Picture("figure-15", figures.overlaps(runs), caption))
    return Section("Layers and neurons", parts)


def heuristics(summary: Json, runs: Sequence[TaskRun]) -> Section:
    n, rows = runs[0].settings.knockout.headline, []
    for run in (run for run in runs if run.by_prompt):
        means = run.by_prompt.sel(n=n).mean("prompt")
        cells = zip(means["correct"].values, means["strength"].values, strict=True)
        zeroed = number(float(means["zeroed_per_layer"]))
        rows.append([run.task.name, zeroed, *(f"{number(a)} ({b:.3g})" for a, b in cells)])
    header = ["task", f"zeroed a layer, of at most {n}", "associated: accuracy (strength)"]
    held_out = runs[0].settings.heuristics.held_out
    return Section(
        "Heuristics",
        [
            f"Neurons are classified on a random {1 - held_out:.0%} of the grid, and knocked out "
            f"on correctly answered prompts of {'the rest' if held_out else 'the same grid'}.",
            Picture(
                "figure-6",
                figures.classification(runs),
                "Figure 6: the share of top neurons that match a heuristic, beside two controls.",
            ),
            Picture(
                "figure-7",
                figures.heuristic_knockout(runs),
                "Figure 7: accuracy with all neurons of one heuristic zeroed, a dot for each. "
                "Below the line, the loss falls on the prompts that satisfy the heuristic.",
            ),
            Picture(
                "figure-8",
                figures.prompt_knockout(runs),
                "Figure 8: accuracy without each prompt's best-scoring associated neurons, without "
                "as many random unassociated top neurons, and without as many unassociated neurons "
                "matched in strength: |activation| times the norm of the output vector.",
            ),
            Table([*header, "random", "matched"], rows),
        ],
    )


def failures(summary: Json, runs: Sequence[TaskRun]) -> Section:
    rows = [
        [
            run.task.name,
            name,
            str(run.failures.sizes["pair"]),
            *map(number, run.failures[name].mean("pair").values.tolist()),
            number(test["effect_size"]),
            f"{test['p']:.2g}",
        ]
        for run in runs
        for name, test in _entry(summary, run)["failure_tests"].items()
    ]
    header = ["task", "measure", "pairs", "right", "wrong", "Cohen's d", "permutation p"]
    return Section(
        "Wrong answers",
        [
            "Each wrong answer is paired with a right one of the nearest result.",
            Picture(
                "figure-9-neurons",
                figures.failures(runs, "neurons", "associated neurons"),
                "Figure 9: top neurons with a heuristic that holds on the prompt. A triangle is "
                "the mean.",
            ),
            Picture(
                "figure-9-contribution",
                figures.failures(runs, "contribution", "summed activation x logit"),
                "Figure 9: what those neurons add to the right answer's logit.",
            ),
            *([Table(header, rows)] if rows else []),
        ],
    )
