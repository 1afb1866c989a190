"""The tables of a study's config. The defaults are the paper's method, with the controls on."""

import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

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


def _values(table: object, names: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    """Each named field's value, or each of its values, with the name."""
    for name in names:
        value = getattr(table, name)
        for item in value if isinstance(value, tuple) else [value]:
            if item is not None:
                yield name, item


def _at_least(table: object, prefix: str, least: int, *names: str) -> None:
    for name, item in _values(table, names):
        if item < least:
            raise InputError(f"{prefix}{name} holds {item}. Give {least} or more.")


def _at_most(table: object, prefix: str, most: int, *names: str) -> None:
    for name, item in _values(table, names):
        if item > most:
            raise InputError(f"{prefix}{name} holds {item}. Give {most} or less.")


def _shares(table: object, prefix: str, *names: str) -> None:
    for name, item in _values(table, names):
        if not 0 < item <= 1:
            raise InputError(f"{prefix}{name} is {item}. Give a share above 0 and at most 1.")


def _headline_among(headline: int, values: tuple[int, ...], prefix: str, name: str) -> None:
    if headline not in values:
        raise InputError(
            f"{prefix}headline is {headline}. Give one of {prefix}{name}, {list(values)}."
        )


def distinct(values: tuple[object, ...], key: str) -> None:
    if not values or len(set(values)) < len(values):
        raise InputError(f"{key} is {list(values)}. Give at least one entry, and each only once.")


@dataclass(frozen=True, kw_only=True)
class PromptSettings:
    template: str = "{op1}{operator}{op2}="
    min_operand: int = 0
    max_operand: int = 300
    min_result: int = 0
    max_result: int = 520
    discovery: int = 100
    evaluation: int = 100
    sample: int = 2000  # the correct prompts must be found among this many
    # Discovery and evaluation leave out trivial problems, as the authors' code does.
    operands_above: int = 5
    results_above: int = 2
    sources: Literal["all", "same"] = "all"  # the operators that a source prompt may have
    bos: bool = False  # start with the tokenizer's BOS even if it would not add one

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
        _at_least(self, "prompts.", 0, "min_operand", "min_result")
        _at_least(self, "prompts.", -1, "operands_above", "results_above")
        _at_least(self, "prompts.", 2, "discovery", "evaluation")
        _at_least(self, "prompts.", self.discovery + self.evaluation, "sample")
        for name, limit in (("operand", MAX_OPERAND), ("result", MAX_RESULT)):
            low, high = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if not low < high <= limit:
                raise InputError(
                    f"prompts.max_{name} is {high}. Give more than min_{name} ({low}) and at most "
                    f"{limit}."
                )


@dataclass(frozen=True, kw_only=True)
class CircuitSettings:
    target: float = 0.9
    refinements: int = 8  # of the number of heads. Each cuts the range that is left to a quarter.
    reference: int = 400  # prompts behind the means
    mlp_prompts: int = 100  # MLPs are patched for Figure 2 alone, so fewer prompts may do
    candidates: int = 64  # heads that are patched exactly before the last position
    few: float = 0.1  # the share of all heads that counts as few

    def __post_init__(self) -> None:
        _shares(self, "circuit.", "target", "few")
        _at_least(self, "circuit.", 1, "candidates")
        _at_least(self, "circuit.", 0, "refinements")
        _at_least(self, "circuit.", 2, "reference", "mlp_prompts")


@dataclass(frozen=True, kw_only=True)
class ProbeSettings:
    prompts: int = 20_000
    steps: int = 2000
    batch: int = 32
    learning_rate: float = 3e-4

    def __post_init__(self) -> None:
        _at_least(self, "probes.", 20, "prompts")
        _at_least(self, "probes.", 1, "steps", "batch")
        _shares(self, "probes.", "learning_rate")


@dataclass(frozen=True, kw_only=True)
class NeuronSettings:
    method: Literal["exact", "attribution"] = "attribution"
    candidates: int = 400  # per layer: patched exactly after screening by attribution
    share: float = 0.015
    at_least: int = 32
    first_late: int | None = None  # the first late layer, which the probes find if it is left out

    def __post_init__(self) -> None:
        _at_least(self, "neurons.", 0, "first_late")
        _shares(self, "neurons.", "share")
        _at_least(self, "neurons.", 2, "candidates", "at_least")


@dataclass(frozen=True, kw_only=True)
class HeuristicSettings:
    threshold: float = 0.6
    max_coverage: float = 0.55
    centre: bool = True
    min_z: float = 3.0
    held_out: float = 0.3
    widths: tuple[int, ...] = (10, 30, 50, 100)
    division_widths: tuple[int, ...] = (2, 10, 100)
    moduli: tuple[int, ...] = (2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 15)
    custom: dict[str, str] = field(default_factory=dict)
    rule: Literal["text", "code"] = "text"  # of the paper, by which neurons are labelled
    extended: bool = True  # also exact values, and conditions on both operands

    def __post_init__(self) -> None:
        _shares(self, "heuristics.", "threshold", "max_coverage")
        _at_least(self, "heuristics.", 1, "widths", "division_widths")
        _at_least(self, "heuristics.", 0, "min_z")
        _at_least(self, "heuristics.", 2, "moduli")
        _at_most(self, "heuristics.", MAX_OPERAND, "moduli")
        if not 0 <= self.held_out < 1:
            raise InputError(f"heuristics.held_out is {self.held_out}. Give a share below 1, or 0.")


@dataclass(frozen=True, kw_only=True)
class KnockoutSettings:
    prompts: int = 100
    pool: int = 2000  # correct held-out prompts from which Figure 7 draws its two groups
    heuristics: int = 100  # Figure 7 tests a random choice of this many
    counts: tuple[int, ...] = (1, 2, 5, 10, 25)
    headline: int = 5
    pairs: int = 50
    min_neurons: int = 10  # of a heuristic in Figure 7, if enough heuristics have so many
    margin: float = 0.1  # Figure 9's "no fewer neurons" allows this share fewer

    def __post_init__(self) -> None:
        if not 0 <= self.margin < 1:
            raise InputError(f"knockout.margin is {self.margin}. Give a share below 1, or 0.")
        _at_least(self, "knockout.", 2, "prompts", "pool", "heuristics", "pairs")
        _at_least(self, "knockout.", 1, "counts", "min_neurons")
        distinct(self.counts, "knockout.counts")
        _headline_among(self.headline, self.counts, "knockout.", "counts")


@dataclass(frozen=True, kw_only=True)
class AccountSettings:
    prompts: int = 1000  # held-out prompts on which a replacement is scored
    terms: tuple[int, ...] = (1, 2, 4, 8)
    headline: int = 4
    period: int = 200  # of the longest wave
    max_neurons: int = 2048  # with more late neurons than this, only the top ones are fitted

    def __post_init__(self) -> None:
        _at_least(self, "accounts.", 2, "prompts", "period")
        _at_least(self, "accounts.", 1, "terms")
        _at_least(self, "accounts.", 0, "max_neurons")
        _at_most(self, "accounts.", 2000, "period")
        _at_most(self, "accounts.", 32, "terms")
        distinct(self.terms, "accounts.terms")
        _headline_among(self.headline, self.terms, "accounts.", "terms")


@dataclass(frozen=True, kw_only=True)
class PhaseSettings:
    layer: int = 0  # the block whose input is fitted
    waves: int = 4
    prompts: int = 256

    def __post_init__(self) -> None:
        _at_least(self, "phases.", 0, "layer")
        _at_least(self, "phases.", 5, "prompts")
        if not 1 <= self.waves <= 16:
            raise InputError(f"phases.waves is {self.waves}. Give 1 to 16.")


@dataclass(frozen=True, kw_only=True)
class FirstMlpSettings:
    shares: tuple[float, ...] = (0.01, 0.03, 0.1, 0.3)  # of its neurons, to keep

    def __post_init__(self) -> None:
        _shares(self, "first_mlp.", "shares")
        distinct(self.shares, "first_mlp.shares")


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    gallery: int = 8  # neurons shown per operator and place
    explain: str | None = None  # such as "45+32"

    def __post_init__(self) -> None:
        if not 1 <= self.gallery <= 48:
            raise InputError(f"report.gallery is {self.gallery}. Give 1 to 48.")


@dataclass(frozen=True, kw_only=True)
class StudySettings:
    model: str | None = None
    revision: str | None = None
    dtype: Literal["float32", "bfloat16", "mixed"] = "float32"
    edition: Literal[1, 2] = 2  # of the method. 1 is the first release's: see editions.py.
    seed: int = 0
    operators: tuple[Operator, ...] = ("+", "-", "*", "/")
    places: tuple[Place, ...] = ("hundreds", "tens", "units")
    prompts: PromptSettings = field(default_factory=PromptSettings)
    circuit: CircuitSettings = field(default_factory=CircuitSettings)
    probes: ProbeSettings = field(default_factory=ProbeSettings)
    neurons: NeuronSettings = field(default_factory=NeuronSettings)
    heuristics: HeuristicSettings = field(default_factory=HeuristicSettings)
    knockout: KnockoutSettings = field(default_factory=KnockoutSettings)
    accounts: AccountSettings = field(default_factory=AccountSettings)
    phases: PhaseSettings = field(default_factory=PhaseSettings)
    first_mlp: FirstMlpSettings = field(default_factory=FirstMlpSettings)
    report: ReportSettings = field(default_factory=ReportSettings)

    def __post_init__(self) -> None:
        _at_least(self, "", 0, "seed")
        distinct(self.operators, "operators")
        distinct(self.places, "places")


@dataclass(frozen=True, kw_only=True)
class SeriesSettings:
    steps: tuple[int | str, ...] | None = None  # every checkpoint, if left out


@dataclass(frozen=True, kw_only=True)
class DynamicsSettings(StudySettings):
    dynamics: SeriesSettings

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.revision is not None:
            raise InputError(
                "A series has no one revision. List its checkpoints in dynamics.steps."
            )
