"""The report's section on result gain and replacement."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from jaxinterp.arithmetic import figures
from jaxinterp.arithmetic.accounts import gain, pictures, stages
from jaxinterp.arithmetic.accounts.measures import KEYS, STUDY_KEYS
from jaxinterp.arithmetic.accounts.rivals import DICTIONARIES, EQUAL_SIZE, WITHOUT
from jaxinterp.arithmetic.pipeline import TaskRun
from jaxinterp.arithmetic.reporting import Json, number, place_entry
from jaxinterp.report import Parts, Picture, Table, VerdictCell

_LISTED_WAVES = 3


def section(summary: Json, runs: Sequence[TaskRun]) -> Parts:
    how = runs[0].settings.accounts
    entries = {run.task.name: place_entry(summary, run) for run in runs}
    yield (
        "A neuron that matches a heuristic may not work through it. The rival account is that "
        "numbers are waves, whose phases add. All fits here are scored on prompts that they did "
        "not see."
    )
    caption = (
        "Result gain: a dot for each top neuron. It is fitted by a sum of a term for each input, "
        "and again with a term for the result. Above the line, the result adds over "
        f"{gain.THRESHOLD} to R². A negative R² is drawn at 0."
    )
    yield Picture("result-gain", figures.by_task(runs, pictures.result_gain), caption)
    caption = (
        "Replacement: accuracy on held-out prompts with all late layers replaced at once, with 95% "
        "intervals. The two grey bars are the controls."
    )
    yield Picture("replacement", pictures.replacement(entries, how.headline), caption)
    caption = (
        "The same by the number of terms. Indicators are 1 where a heuristic holds. Waves are "
        f"cosines of an operand or the result, of period {how.period} / k, and those numbers "
        "themselves. At equal size, the larger dictionary is cut at random."
    )
    yield Picture("replacement-terms", figures.by_task(runs, pictures.by_terms), caption)
    yield (
        "Accuracy with its 95% interval, by what takes each neuron's place. R² is that of the "
        "median neuron's fit: in the second and third rows, of the neurons with a heuristic."
    )
    yield _accounts(summary, runs)
    yield (
        "Where only the top neurons are fitted, the other late neurons are set to their means. "
        "That also disturbs the top neurons of later layers, which fits and recorded values "
        "escape. The verdicts take the higher of the last two rows as the ceiling."
    )
    yield _sizes(runs)
    yield (
        "Accuracy with one layer replaced, and the later layers running on. The last column asks "
        "whether waves beat as many heuristics, from a dictionary of equal size."
    )
    yield _by_layer(entries, how.headline)


def _accounts(summary: Json, runs: Sequence[TaskRun]) -> Table:
    words = pictures.descriptions(runs[0].settings.accounts.headline)
    words |= {EQUAL_SIZE[name]: f"{words[name]}, at equal size" for name in DICTIONARIES}
    words |= {"ceiling": "the neuron itself", "exact": "its recorded value"}

    def cell(run: TaskRun, name: str) -> str:
        entry = place_entry(summary, run)
        low, high = map(number, entry["intervals"][KEYS[name]])
        text = f"{number(pictures.value(entry, KEYS[name]))} ({low} to {high})"
        replaced = stages.replacement(run).sel(account=name)
        has_terms = (replaced["label_count"] > 0) | (name not in ("labels", "swapped"))
        explained = replaced["explained"].where(has_terms).dropna("neuron")
        if name in ("mean", "without_labels", "exact") or not explained.size:
            return text
        return f"{text}\nR² {np.median(explained):z.2f}"

    rows = [[text, *(cell(run, name) for run in runs)] for name, text in words.items()]
    return Table(["replaced by", *(run.task.name for run in runs)], rows)


def _by_layer(entries: Mapping[str, Json], terms: int) -> Table:
    words = pictures.descriptions(terms)
    words |= {WITHOUT[name]: f"all but {words[name]}" for name in DICTIONARIES}
    words |= {"exact": "the neuron itself"}
    rows: list[list[str | VerdictCell]] = []
    for name, entry in entries.items():
        for i, layer in enumerate(entry["replacement_by_layer"]):
            accuracies = [number(pictures.value(layer, STUDY_KEYS[account])) for account in words]
            better = layer["claims"]["waves_better"]["verdict"] if layer["judged"] else "not judged"
            rows.append(["" if i else name, str(layer["layer"]), *accuracies, VerdictCell(better)])
    return Table(["task", "layer", *words.values(), "waves are better"], rows)


def _sizes(runs: Sequence[TaskRun]) -> Table:
    rows = []
    for run in runs:
        replaced = stages.replacement(run)
        fitted, labels = replaced.sizes["neuron"], replaced["label_count"].values
        late = len(stages.late_neurons(run)[0])
        sizes = replaced["dictionary_size"].values
        counts = np.count_nonzero(labels), replaced.sizes["prompt"], *sizes
        best = Counter(filter(None, replaced["best_wave"].values.tolist()))
        waves = [f"{name} ({n / fitted:.0%})" for name, n in best.most_common(_LISTED_WAVES)]
        cells = [f"{fitted:,} of {late:,}", *(f"{count:,}" for count in counts), "\n".join(waves)]
        rows.append([run.task.name, *cells])
    header = ["task", "late neurons fitted", "with a heuristic", "prompts", *DICTIONARIES]
    return Table([*header, "commonest first wave (share of neurons)"], rows)
