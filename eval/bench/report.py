"""The benchmark's results as Markdown."""

from collections.abc import Iterator, Sequence

import numpy as np
from worker import Row
from workloads import WORKLOADS, generation, workload

OURS = "jaxinterp"
EARLIER = "the other version"
Results = dict[str, dict[str, Row]]  # by contestant, then by row


def add_differences(results: Results, quick: bool) -> None:
    """Give each peer's row its largest difference from ours, over its cells and all prompts."""
    for contestant, rows in results.items():
        for name, row in rows.items():
            if contestant == OURS or name not in WORKLOADS or name not in results[OURS]:
                continue
            if contestant == EARLIER:
                difference = np.subtract(results[OURS][name]["values"], row["values"])
                row["difference"] = float(np.abs(difference).max())
            else:
                indices = workload(name, quick).indices
                ours = [
                    [layer[indices.index(index)] for index in sample]
                    for layer, sample in zip(
                        results[OURS][name]["values"], row["sample"], strict=True
                    )
                ]
                row["difference"] = float(np.abs(np.subtract(ours, row["values"])).max())


def markdown(results: Results, quick: bool) -> str:
    speed = ("sweep", "contestant", "cells timed", "cells/s", "jaxinterp's lead", "peak memory")
    work = ("sweep", "time", "compile", "GFLOP", "FLOPs saved", "GFLOP/s", "a matmul's")
    tables = [
        _table((*speed, "largest difference"), list(_speed(results, quick))),
        _table((*work, "share", "counting PyTorch's FLOPs"), list(_work(results[OURS]))),
        _table(("job", "result"), [*_others(results[OURS]), *_beside_others(results, quick)]),
        _table(
            ("tool", "grows in", "from", "to", "time", "memory added"), list(_growth(results[OURS]))
        ),
    ]
    return "\n\n".join(table for table in tables if table)


def _speed(results: Results, quick: bool) -> Iterator[Sequence[str]]:
    for name in (name for name in WORKLOADS if name in results[OURS]):
        cells = workload(name, quick).cells
        for contestant, rows in results.items():
            if (row := rows.get(name)) is not None:
                leads = np.divide(row["rounds"], results[OURS][name]["rounds"])
                lead = f"{np.median(leads):.2f}x ({leads.min():.2f} to {leads.max():.2f})"
                yield (
                    name,
                    contestant,
                    f"{row.get('timed_cells', cells)} of {cells}",
                    f"{cells / row['seconds']:.2f}",
                    "" if contestant == OURS else lead,
                    f"{row['peak_bytes'] / 1e9:.2f} GB",
                    f"{row['difference']:.1e}" if "difference" in row else "",
                )


def _work(ours: dict[str, Row]) -> Iterator[Sequence[str]]:
    for name in (name for name in WORKLOADS if name in ours):
        row, best = ours[name], ours[name]["matmul_rate"]
        shares = (
            f"{flops / row['seconds'] / best:.0%}" if flops else ""
            for flops in (row["flops"], row["tuned_flops"])
        )
        yield (
            name,
            f"{row['seconds']:.2f} s",
            f"{row['compile_seconds']:.1f} s",
            f"{row['flops'] / 1e9:.0f}",
            f"{row['plain_flops'] / row['flops']:.1f}x",
            f"{row['flops'] / row['seconds'] / 1e9:.0f}",
            f"{best / 1e9:.0f}",
            *shares,
        )


def _others(ours: dict[str, Row]) -> Iterator[Sequence[str]]:
    if row := ours.get("attribution"):
        yield (
            f"attribution of {row['cells']} GPT-2 heads",
            f"{row['seconds']:.2f} s; correlation with exact patching {row['correlation']:.3f}",
        )
    for axis in ("feature", "neuron") if "features" in ours else ():
        row = ours["features"][axis]
        yield (
            f"zeroing each of {row['cells']:,} {axis}s of GPT-2; {row['changed']:,} have an effect",
            f"{row['seconds']:.2f} s, and {row['cpu_seconds']:.2f} s of CPU time; "
            f"{row['first_seconds']:.1f} s with compiling",
        )
    if row := ours.get("probes"):
        yield (
            f"{row['probes']} probes and their controls on {row['prompts']} prompts",
            f"{row['seconds']:.1f} s, compiling included",
        )
    if row := ours.get("classify"):
        yield f"classifying {row['neurons']} neurons on a 300 x 300 grid", f"{row['seconds']:.1f} s"
    if row := ours.get("cold-start"):
        yield (
            "from starting Python to the head sweep's result",
            f"{row['seconds']:.1f} s; {row['cached_seconds']:.1f} s with compiled code on disk",
        )
    if row := ours.get("storing"):
        low, middle, high = np.quantile(row["ratios"], [0, 0.5, 1]) - 1
        yield (
            "storing the neuron sweep",
            f"{row['share']:.1%} of its time; "
            f"whole runs {middle:+.1%} ({low:+.0%} to {high:+.0%}); "
            f"{row['first_seconds']:.1f} s for a model's first store, which hashes its weights",
        )
    if row := ours.get("noise"):
        for dtype in ("float32", "bfloat16"):
            yield (
                f"rounding in {dtype}, where the median effect is {row['effect']:.1e}",
                "reported noise {:.1e}; error against float64 {:.1e}".format(*row[dtype]),
            )
    if row := ours.get("length"):
        added = (f"{n} tokens add {size / 1e6:.0f} MB" for n, size in row["added"].items())
        yield "a head sweep of one prompt, compiling included", "; ".join(added)
        counts = (f"{name} {count}" for name, count in row["compiles"].items())
        yield f"compilations for {row['lengths']} prompt lengths", ", ".join(counts)


def _beside_others(results: Results, quick: bool) -> Iterator[Sequence[str]]:
    ours, work = results[OURS], generation(quick)
    if row := ours.get("generation"):
        text = f"{len(work.prompts) * work.tokens / row['seconds']:.0f} tokens a second"
        if peer := results.get("transformers", {}).get("generation"):
            leads = np.divide(peer["rounds"], row["rounds"])
            same = np.mean([a == b for a, b in zip(row["tokens"], peer["tokens"], strict=True)])
            text += (
                f"; {np.median(leads):.2f}x transformers {peer['version']} ({leads.min():.2f} to "
                f"{leads.max():.2f}), and {same:.0%} of the texts are the same"
            )
        yield f"generating {work.tokens} tokens for {len(work.prompts)} prompts with GPT-2", text
    if row := ours.get("replies"):
        text, peer = f"{row['seconds']:.0f} s", results.get("transformers", {}).get("replies")
        for name, loop in (("a loop of evaluate", row["loop"]), ("transformers", peer)):
            if loop:
                same = np.mean(np.array(loop["texts"]) == np.array(row["texts"]))
                text += (
                    f"; {loop['seconds'] / row['seconds']:.1f}x {name}, {same:.0%} the same texts"
                )
        yield "a graded sweep of a chat model's heads", text
    for name, row in results[EARLIER].items():
        if name not in WORKLOADS and name in ours:
            yield f"{name}, against {EARLIER}", f"{row['seconds'] / ours[name]['seconds']:.2f}x"


def _growth(ours: dict[str, Row]) -> Iterator[Sequence[str]]:
    for tool, what, few, many, ratio, low, high in ours.get("growth", {}).get("tools", ()):
        yield (
            tool,
            what,
            str(few),
            str(many),
            f"{ratio:.1f}x",
            f"{low / 1e6:.0f} MB, then {high / 1e6:.0f} MB",
        )


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
