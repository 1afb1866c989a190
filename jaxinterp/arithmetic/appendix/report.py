"""The first MLP and the attention knockout in the report."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from jaxinterp.arithmetic import figures
from jaxinterp.arithmetic.appendix.attention import CUTS, ROLES, attention_knockout
from jaxinterp.arithmetic.appendix.first_mlp import CHOICES, HEADLINES, first_mlp
from jaxinterp.arithmetic.pipeline import TaskRun
from jaxinterp.arithmetic.reporting import number
from jaxinterp.model.layers import attention_layers, is_hybrid
from jaxinterp.report import Parts, Picture, Table

_DRAWN = 3  # neurons a task in Figure 13


def first_mlp_section(runs: Sequence[TaskRun]) -> Parts:
    yield (
        "The paper finds that 1% of the first MLP's neurons suffice, and that each adds a feature "
        "of the number to its embedding. They are ranked here by their effect on the operands and "
        "the operator, estimated by attribution."
    )
    caption = (
        "Figure 12: each neuron's effect, and the faithfulness of the circuit with its top late "
        "neurons when only some of the first MLP escapes mean ablation. A line's right end is that "
        "circuit with the whole first MLP."
    )
    yield Picture("figure-12", _sparsity(runs), caption)
    rows = []
    for run in runs:
        thinned, cells = first_mlp(run), []
        for cell in HEADLINES.values():
            accuracy = float(thinned["correct"].values[cell].mean())
            cells.append(f"{number(thinned['faithfulness'].values[cell])} ({number(accuracy)})")
        rows.append([run.task.name, *cells])
    few, width = first_mlp(runs[0])["neurons"].values[[1, -1]]
    kept = [f"top {few}: faithfulness (accuracy)", f"{few} random", "none", f"all {width}"]
    yield Table(["task", *kept], rows)
    caption = "Figure 13: the top neurons' activations on each value of op1, at its last token."
    yield Picture("figure-13", _profiles(runs), caption)


def _sparsity(runs: Sequence[TaskRun]) -> Figure:
    figure = Figure(figsize=(max(2.7 * len(runs), 4.0) + 1.0, 5.2), layout="constrained")
    effects, curves = figure.subplots(2, len(runs), squeeze=False, sharey="row")
    for above, below, run in zip(effects, curves, runs, strict=True):
        thinned = first_mlp(run)
        above.vlines(thinned["neuron"], 0, thinned["effect"], linewidth=0.9)
        above.set(title=run.task.name, xlabel="neuron")
        shares = thinned["neurons"].values / thinned.sizes["neuron"]
        for choice, style in zip(CHOICES, ("C0.-", "C7.--"), strict=True):
            values = thinned["faithfulness"].sel(choice=choice)
            below.plot(shares, values, style, label=f"{choice} neurons")
        below.set_xscale("symlog", linthresh=0.01, linscale=0.5)
        below.set_xticks([0, 0.01, 0.1, 1])
        below.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        below.minorticks_off()
        below.set(xlabel="share of the first MLP kept", xlim=(-0.002, 1.3))
    effects[0].set_ylabel("estimated effect\n(mean + deviation)")
    curves[0].set_ylabel("faithfulness")
    return figures.with_legend(figure, curves)


def _profiles(runs: Sequence[TaskRun]) -> Figure:
    count = min(_DRAWN, first_mlp(runs[0]).sizes["top_neuron"])
    figure = Figure(figsize=(3.9 * count, 1.6 * len(runs) + 0.5), layout="constrained")
    axes = figure.subplots(len(runs), count, squeeze=False, sharex=True)
    for row, run in zip(axes, runs, strict=True):
        for ax, values in zip(row, first_mlp(run)["activation"], strict=False):
            ax.vlines(values["op1"], 0, values, linewidth=min(200 / len(values), 6))
            ax.set_title(f"{run.task.name}: neuron 0.{values['top_neuron'].item()}", size="medium")
        row[0].set_ylabel("activation")
    for ax in axes[-1]:
        ax.set_xlabel("op1")
    return figure


def attention_section(runs: Sequence[TaskRun]) -> Parts:
    spec, rows = runs[0].model.spec, []
    if is_hybrid(spec):
        yield (
            "Appendix B.2's attention knockout is left out. It hides a token by setting attention "
            f"weights to 0, and {spec.layers - len(attention_layers(spec))} of this model's "
            f"{spec.layers} layers are delta layers, which have no such weights. They would go on "
            "reading the token, so answers that survived the cut would show nothing."
        )
        return
    yield (
        "A role's reader is the head of the circuit that attends most to it from the last "
        "position. In the layers before that head, the role's attention to earlier tokens is set "
        "to 0. If answers survive, the head copies only what the role's own tokens hold, as the "
        "paper finds. That cut also takes away the BOS and any worked example, so a second one "
        "leaves those. The rest of the model runs as usual."
    )
    caption = (
        "Appendix B.2: accuracy on the evaluation prompts, which is 1 with nothing cut. With n/a, "
        "or - in the table, there is nothing to cut: the reader is in layer 0, or the role is "
        "first."
    )
    yield Picture("figure-b2-attention-knockout", _cuts(runs), caption)
    for run in runs:
        for role in ROLES:
            cut = attention_knockout(run).sel(role=role)
            reader = "{}.{}".format(*cut["reader"].values)
            left = cut["correct"].values.mean(-1).tolist()
            cells = [number(None if np.isnan(value) else value) for value in left]
            rows.append([run.task.name, role, reader, number(float(cut["attention"])), *cells])
    yield Table(["task", "role", "reader", "its attention", *CUTS.values()], rows)


def _cuts(runs: Sequence[TaskRun]) -> Figure:
    figure, axes = figures.panels(len(runs), height=3.3)
    for ax, run in zip(axes, runs, strict=True):
        cut = attention_knockout(run)
        accuracy = cut["correct"].values.mean(-1)
        for i, (label, colour) in enumerate(zip(CUTS.values(), ("C0", "C9", "0.6"), strict=True)):
            heights = np.where(np.isnan(accuracy[:, i]), 0, accuracy[:, i])
            spots = np.arange(len(ROLES)) + 0.28 * (i - 1)
            bars = ax.bar(spots, heights, 0.28, color=colour, label=label)
            texts = ["n/a" if np.isnan(value) else f"{value:.2f}" for value in accuracy[:, i]]
            ax.bar_label(bars, texts, fontsize="small", padding=2, rotation=90)
        readers = [f"head {layer}.{head}" for layer, head in cut["reader"].values]
        ax.set_xticks(range(len(ROLES)), map("{}\n{}".format, ROLES, readers), fontsize="small")
        ax.set(title=run.task.name, ylabel="accuracy", ylim=(0, 1.2))
    handles, labels = axes[0].get_legend_handles_labels()
    columns = 3 if len(runs) > 2 else 1
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure
