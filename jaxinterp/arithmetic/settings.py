"""The tables of a study's config. The defaults are the paper's method, with the controls on.

`read_config` checks each field's range from its annotation. A `__post_init__` checks what depends
on several values.
"""

import string
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from jaxinterp.errors import InputError
from jaxinterp.files.text import report_hidden

Operator = Literal["+", "-", "*", "/"]
Place = Literal["thousands", "hundreds", "tens", "units"]

OPERATORS: dict[str, str] = {
    "+": "addition",
    "-": "subtraction",
    "*": "multiplication",
    "/": "division",
}
MAX_OPERAND = 999  # a grid of a million prompts
MAX_RESULT = 9999

FromZero = Annotated[int, Field(ge=0)]
FromOne = Annotated[int, Field(ge=1)]
FromTwo = Annotated[int, Field(ge=2)]
Share = Annotated[float, Field(gt=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]
Modulus = Annotated[int, Field(ge=2, le=MAX_OPERAND)]


def distinct(values: tuple[object, ...], key: str, headline: int | None = None) -> None:
    """Refuse a list that is empty, repeats an entry, or lacks its table's `headline`."""
    if not values or len(set(values)) < len(values):
        raise InputError(f"{key} is {list(values)}. Give at least one entry, and each only once.")
    if headline is not None and headline not in values:
        table = key.partition(".")[0]
        raise InputError(f"{table}.headline is {headline}. Give one of {key}, {list(values)}.")


@dataclass(frozen=True, kw_only=True)
class PromptSettings:
    """The problems, and the prompts that are drawn from them."""

    template: str = "{op1}{operator}{op2}="
    """The text of a problem, with `{op1}`, `{operator}` and `{op2}` in that order. It may hold
    spaces and worked examples. After a final `" ="`, the answer follows a space.
    """
    min_operand: FromZero = 0
    """The smallest operand of the grid."""
    max_operand: Annotated[int, Field(le=MAX_OPERAND)] = 300
    """The largest operand of the grid, at most 999."""
    min_result: FromZero = 0
    """The smallest result of the grid."""
    max_result: Annotated[int, Field(le=MAX_RESULT)] = 520
    """The largest result of the grid, at most 9,999."""
    discovery: FromTwo = 100
    """How many correctly answered prompts of each task are used to find heads and neurons."""
    evaluation: FromTwo = 100
    """How many other correctly answered prompts of each task are used to score circuits."""
    sample: int = 2000
    """An operator is skipped if a random sample of this many problems would not hold enough correct
    ones for discovery and evaluation. Grading stops once that is clear. Raise it for a model that
    is rarely right.
    """
    operands_above: Annotated[int, Field(ge=-1)] = 5
    """Patching and probes use only problems whose operands are both above this, as the authors'
    code does. -1 keeps all problems.
    """
    results_above: Annotated[int, Field(ge=-1)] = 2
    """Patching and probes use only problems whose result is above this. -1 keeps all problems."""
    sources: Literal["all", "same"] = "all"
    """With `"all"`, a source prompt may have any operator that has the same token layout. With
    `"same"`, it has the base prompt's operator. A source always has another result.
    """
    bos: bool = False
    """Start each prompt with the tokenizer's BOS token, if it has one, even where the tokenizer
    would not add it. The paper does.
    """

    def __post_init__(self) -> None:
        try:
            parts = [
                part for part in string.Formatter().parse(self.template) if part[1] is not None
            ]
        except ValueError:
            parts = []
        plain = [(name, "", None) for name in ("op1", "operator", "op2")]
        tail = self.template.rpartition("{op2}")[2]
        if [part[1:] for part in parts] != plain or not tail.strip():
            raise InputError(
                f"prompts.template is {self.template!r}. It needs {{op1}}, {{operator}} and "
                "{op2} once each, in that order, then a sign such as '='. Double any other brace."
            )
        report_hidden(self.template, "prompts.template")
        if self.sample < (needed := self.discovery + self.evaluation):
            raise InputError(f"prompts.sample holds {self.sample}. Give {needed} or more.")
        for name in ("operand", "result"):
            low, high = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if high <= low:
                raise InputError(
                    f"prompts.max_{name} is {high}. Give more than min_{name} ({low})."
                )


@dataclass(frozen=True, kw_only=True)
class CircuitSettings:
    """The search for the heads of the circuit (Figures 2 and 11)."""

    target: Share = 0.9
    """Heads are added to the circuit until it has this faithfulness on the discovery prompts."""
    refinements: FromZero = 8
    """In a model with over 32 heads, the number of heads is first bracketed by doubling. Each
    refinement then cuts the bracket to a quarter.
    """
    reference: FromTwo = 400
    """How many prompts the means for mean ablation are taken over."""
    mlp_prompts: FromTwo = 100
    """How many discovery prompts the MLPs are patched on. Only Figure 2 shows those effects, and no
    later stage reads them.
    """
    candidates: FromOne = 64
    """How many heads, chosen by attribution, are also patched exactly at the tokens before the
    last. A head is ranked by the larger of its two exact scores, and never by an estimate.
    """
    few: Share = 0.1
    """The share of all heads, rounded up, that the claim "a few heads suffice" keeps."""


@dataclass(frozen=True, kw_only=True)
class ProbeSettings:
    """The linear probes for the result (Figure 3)."""

    prompts: Annotated[int, Field(ge=20)] = 20_000
    """How many prompts the probes use: 80% to train, and 20% to test."""
    steps: FromOne = 2000
    """The number of Adam steps, with cosine decay. Unlike those of `ji.probes.fit`, these probes
    always stop after this many.
    """
    batch: FromOne = 32
    """The prompts in a step. The default is the paper's."""
    learning_rate: Share = 3e-4
    """Adam's learning rate at the start. The default is the paper's."""


@dataclass(frozen=True, kw_only=True)
class NeuronSettings:
    """The choice of each late layer's top neurons (Figure 4)."""

    method: Literal["exact", "attribution"] = "attribution"
    """`"attribution"` searches each late layer for its top neurons with `ji.attribute`, and patches
    the candidates exactly. `"exact"` patches every late neuron.
    """
    candidates: FromTwo = 400
    """How many of a layer's largest estimates are patched exactly. The search looks for no more
    than this many neurons. The report gives the agreement of estimates and exact effects.
    """
    share: Share = 0.015
    """The share of a layer's neurons that are its top neurons."""
    at_least: FromTwo = 32
    """The fewest top neurons that a layer has."""
    first_late: FromZero | None = None
    """The first late layer, counted from 0. If it is left out, the probes find it."""


@dataclass(frozen=True, kw_only=True)
class HeuristicSettings:
    """How neurons are matched with heuristics (Figure 6), as by `ji.arithmetic.classify`."""

    threshold: Share = 0.6
    """The lowest score that counts as a match."""
    max_coverage: Share = 0.55
    """Heuristics that hold on more than this share of the grid are left out, because noise matches
    them. 1 keeps all.
    """
    centre: bool = True
    """Subtract each neuron's mean activation before multiplying by the answer's logit."""
    min_z: Annotated[float, Field(ge=0)] = 3.0
    """A heuristic on the result matches only if the neuron adds this many standard errors more on
    its prompts than shuffled activations would. 0 turns the test off.
    """
    held_out: ShareBelowOne = 0.3
    """The share of the grid that classification does not see. Knockouts and fits are scored on it.
    With 0, classification and knockouts both use the whole grid. The fits then still leave out 30%,
    but the neurons' heuristics have seen those prompts.
    """
    widths: tuple[FromOne, ...] = (10, 30, 50, 100)
    """The widths of the range heuristics."""
    division_widths: tuple[FromOne, ...] = (2, 10, 100)
    """The widths of the range heuristics for division."""
    moduli: tuple[Modulus, ...] = (2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 15)
    """The moduli of the modulo heuristics. Each gives a heuristic for every remainder."""
    custom: dict[str, str] = field(default_factory=dict)
    """Your own heuristics, by name, as in `carry = "op1 % 10 + op2 % 10 >= 10"`.
    `ji.arithmetic.Heuristic` says what a condition may hold.
    """
    rule: Literal["text", "code"] = "text"
    """Whether neurons are labelled as the paper's `"text"` says, or as its `"code"` does. The
    report gives both rates.
    """
    extended: bool = True
    """Also score exact values, and conditions on both operands."""


@dataclass(frozen=True, kw_only=True)
class KnockoutSettings:
    """The experiments that zero a heuristic's neurons, and the study of wrong answers (Figures 7 to
    9).
    """

    prompts: FromTwo = 100
    """How many prompts Figure 8 uses, and the most that each group of Figure 7 has."""
    pool: FromTwo = 2000
    """Figure 7 draws its two groups from this many correctly answered held-out prompts."""
    heuristics: FromTwo = 100
    """Figure 7 tests a random choice of this many heuristics."""
    counts: tuple[FromOne, ...] = (1, 2, 5, 10, 25)
    """How many neurons of each layer Figure 8 zeroes. No layer loses more neurons than it has
    unassociated top neurons.
    """
    headline: int = 5
    """The one of `counts` that the summary and the verdict use."""
    pairs: FromTwo = 50
    """How many pairs of a right and a wrong answer Figure 9 compares."""
    min_neurons: FromOne = 10
    """Figure 7 tests only heuristics with at least this many neurons. If fewer than 5 have so many,
    it takes those with the most. The report gives the counts.
    """
    margin: ShareBelowOne = 0.1
    """Figure 9's claim that wrong answers have "no fewer" associated neurons allows this share
    fewer.
    """

    def __post_init__(self) -> None:
        distinct(self.counts, "knockout.counts", self.headline)


@dataclass(frozen=True, kw_only=True)
class AccountSettings:
    """The replacement of late neurons by heuristics or waves."""

    prompts: FromTwo = 1000
    """How many held-out prompts each replacement is scored on. With the default `terms`, each
    prompt is scored 17 times, and 10 more times for each late layer. In a large model, those runs
    share the work on the prompt's earlier tokens.
    """
    terms: tuple[Annotated[int, Field(ge=1, le=32)], ...] = (1, 2, 4, 8)
    """The numbers of heuristics, and of waves, that each neuron is fitted by."""
    headline: int = 4
    """The one of `terms` that the summary, the verdicts and the replacement by layer use."""
    period: Annotated[int, Field(ge=2, le=2000)] = 200
    """The period of the longest wave, at most 2,000. The waves have the periods `period / k`, so
    with 200 a true period of 3 shows as 2.99 and 3.03. There are about six times `period` waves.
    """
    max_neurons: FromZero = 2048
    """With more late neurons than this, only the top ones are fitted. The other neurons of a
    replaced layer are set to their means at the last position, over `circuit.reference` prompts of
    the same task.
    """

    def __post_init__(self) -> None:
        distinct(self.terms, "accounts.terms", self.headline)


@dataclass(frozen=True, kw_only=True)
class PhaseSettings:
    """The test that turns a wave of the first operand."""

    layer: FromZero = 0
    """The block whose input is fitted by waves."""
    waves: Annotated[int, Field(ge=1, le=16)] = 4
    """How many waves the fit has. They are chosen greedily from the periods `600 / k`, or from a
    multiple of 600 where there are over 300 operands. The fit covers the operands above
    `prompts.operands_above`. A wave of period 2 is fitted, but has no phase to turn.
    """
    prompts: Annotated[int, Field(ge=5)] = 256
    """How many correctly answered held-out prompts the test uses."""


@dataclass(frozen=True, kw_only=True)
class FirstMlpSettings:
    """The analysis of the first MLP (Figures 12 and 13)."""

    shares: tuple[Share, ...] = (0.01, 0.03, 0.1, 0.3)
    """The shares of the first MLP's neurons that are kept in the circuit. The summary uses the
    smallest.
    """

    def __post_init__(self) -> None:
        distinct(self.shares, "first_mlp.shares")


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    """What the report shows. These keys may change between runs into one folder."""

    gallery: Annotated[int, Field(ge=1, le=48)] = 8
    """How many neurons of each task are drawn."""
    explain: str | None = None
    """A problem such as `"45+32"`, which the report explains by its neurons. If it is left out, the
    first evaluation prompt is used.
    """


@dataclass(frozen=True, kw_only=True)
class StudySettings:
    """The config of `jaxinterp study`."""

    model: str | None = None
    """A hub id, a folder or `"embedded"`. `--model` replaces it and `revision`."""
    revision: str | None = None
    """The model's branch, tag or checkpoint."""
    dtype: Literal["float32", "bfloat16", "mixed"] = "float32"
    """The precision that the model runs in. `--dtype` replaces it."""
    edition: int = 2
    """Leave this out. Only 2 is accepted, since there is one method. Manifests and summaries record
    it.
    """
    seed: FromZero = 0
    """The seed of every random choice, and of the untrained control model."""
    operators: tuple[Operator, ...] = ("+", "-", "*", "/")
    """The operators to study. Division is integer division."""
    places: tuple[Place, ...] = ("hundreds", "tens", "units")
    """The digits of the answer to study, if the model writes numbers digit by digit."""
    prompts: PromptSettings = field(default_factory=PromptSettings)
    """The problems and their prompts."""
    circuit: CircuitSettings = field(default_factory=CircuitSettings)
    """The search for the circuit's heads."""
    probes: ProbeSettings = field(default_factory=ProbeSettings)
    """The linear probes for the result."""
    neurons: NeuronSettings = field(default_factory=NeuronSettings)
    """The choice of the top neurons."""
    heuristics: HeuristicSettings = field(default_factory=HeuristicSettings)
    """How neurons are matched with heuristics."""
    knockout: KnockoutSettings = field(default_factory=KnockoutSettings)
    """The experiments that zero a heuristic's neurons."""
    accounts: AccountSettings = field(default_factory=AccountSettings)
    """The replacement of neurons by heuristics or waves."""
    phases: PhaseSettings = field(default_factory=PhaseSettings)
    """The test of whether the model adds the phases of waves."""
    first_mlp: FirstMlpSettings = field(default_factory=FirstMlpSettings)
    """The analysis of the first MLP."""
    report: ReportSettings = field(default_factory=ReportSettings)
    """What the report shows."""

    def __post_init__(self) -> None:
        if self.edition != 2:
            raise InputError(
                f"edition is {self.edition}, but there is only one method now. Delete the key. "
                "A folder of edition 1 then has its files moved to edition-1/, and is run afresh."
            )
        distinct(self.operators, "operators")
        distinct(self.places, "places")


@dataclass(frozen=True, kw_only=True)
class SeriesSettings:
    """The checkpoints that the study is repeated on."""

    steps: tuple[int | str, ...] | None = None
    """Two or more step numbers or whole checkpoint names, as in `[23000, "step143000"]`. If it is
    left out, every checkpoint is used.
    """


@dataclass(frozen=True, kw_only=True)
class DynamicsSettings(StudySettings):
    """A config of `jaxinterp checkpoints` that follows the study through training. It takes no
    `revision`.
    """

    dynamics: SeriesSettings
    """The checkpoints. This table must be present, even if it is empty."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.revision is not None:
            raise InputError(
                "A series has no one revision. List its checkpoints in dynamics.steps."
            )
