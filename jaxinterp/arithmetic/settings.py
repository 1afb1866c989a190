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
    min_operand: FromZero = 0
    max_operand: Annotated[int, Field(le=MAX_OPERAND)] = 300
    min_result: FromZero = 0
    max_result: Annotated[int, Field(le=MAX_RESULT)] = 520
    discovery: FromTwo = 100
    evaluation: FromTwo = 100
    sample: int = 2000  # the correct prompts must be found among this many
    # Discovery and evaluation leave out trivial problems, as the authors' code does.
    operands_above: Annotated[int, Field(ge=-1)] = 5
    results_above: Annotated[int, Field(ge=-1)] = 2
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
    target: Share = 0.9
    refinements: FromZero = 8  # each cuts the range of the number of heads to a quarter
    reference: FromTwo = 400  # prompts behind the means
    mlp_prompts: FromTwo = 100  # MLPs are patched for Figure 2 alone, so fewer prompts may do
    candidates: FromOne = 64  # heads that are patched exactly before the last position
    few: Share = 0.1  # the share of all heads that counts as few


@dataclass(frozen=True, kw_only=True)
class ProbeSettings:
    prompts: Annotated[int, Field(ge=20)] = 20_000
    steps: FromOne = 2000
    batch: FromOne = 32
    learning_rate: Share = 3e-4


@dataclass(frozen=True, kw_only=True)
class NeuronSettings:
    method: Literal["exact", "attribution"] = "attribution"
    candidates: FromTwo = 400  # per layer: patched exactly, beside those that the search patches
    share: Share = 0.015
    at_least: FromTwo = 32
    first_late: FromZero | None = None  # the probes find the first late layer if it is left out


@dataclass(frozen=True, kw_only=True)
class HeuristicSettings:
    threshold: Share = 0.6
    max_coverage: Share = 0.55
    centre: bool = True
    min_z: Annotated[float, Field(ge=0)] = 3.0
    held_out: ShareBelowOne = 0.3
    widths: tuple[FromOne, ...] = (10, 30, 50, 100)
    division_widths: tuple[FromOne, ...] = (2, 10, 100)
    moduli: tuple[Annotated[int, Field(ge=2, le=MAX_OPERAND)], ...] = (
        2,
        3,
        4,
        5,
        6,
        7,
        8,
        9,
        11,
        13,
        15,
    )
    custom: dict[str, str] = field(default_factory=dict)
    rule: Literal["text", "code"] = "text"  # of the paper, by which neurons are labelled
    extended: bool = True  # also exact values, and conditions on both operands


@dataclass(frozen=True, kw_only=True)
class KnockoutSettings:
    prompts: FromTwo = 100
    pool: FromTwo = 2000  # correct held-out prompts from which Figure 7 draws its two groups
    heuristics: FromTwo = 100  # Figure 7 tests a random choice of this many
    counts: tuple[FromOne, ...] = (1, 2, 5, 10, 25)
    headline: int = 5
    pairs: FromTwo = 50
    min_neurons: FromOne = 10  # of a heuristic in Figure 7, if enough heuristics have so many
    margin: ShareBelowOne = 0.1  # Figure 9's "no fewer neurons" allows this share fewer

    def __post_init__(self) -> None:
        distinct(self.counts, "knockout.counts")
        _headline_among(self.headline, self.counts, "knockout.", "counts")


@dataclass(frozen=True, kw_only=True)
class AccountSettings:
    prompts: FromTwo = 1000  # held-out prompts on which a replacement is scored
    terms: tuple[Annotated[int, Field(ge=1, le=32)], ...] = (1, 2, 4, 8)
    headline: int = 4
    period: Annotated[int, Field(ge=2, le=2000)] = 200  # of the longest wave
    max_neurons: FromZero = 2048  # with more late neurons, only the top ones are fitted

    def __post_init__(self) -> None:
        distinct(self.terms, "accounts.terms")
        _headline_among(self.headline, self.terms, "accounts.", "terms")


@dataclass(frozen=True, kw_only=True)
class PhaseSettings:
    layer: FromZero = 0  # the block whose input is fitted
    waves: Annotated[int, Field(ge=1, le=16)] = 4
    prompts: Annotated[int, Field(ge=5)] = 256


@dataclass(frozen=True, kw_only=True)
class FirstMlpSettings:
    shares: tuple[Share, ...] = (0.01, 0.03, 0.1, 0.3)  # of its neurons, to keep

    def __post_init__(self) -> None:
        distinct(self.shares, "first_mlp.shares")


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    gallery: Annotated[int, Field(ge=1, le=48)] = 8  # neurons shown per operator and place
    explain: str | None = None  # such as "45+32"


@dataclass(frozen=True, kw_only=True)
class StudySettings:
    model: str | None = None
    revision: str | None = None
    dtype: Literal["float32", "bfloat16", "mixed"] = "float32"
    edition: int = 2  # nothing else is accepted. Stage keys, manifests and summaries hold it.
    seed: FromZero = 0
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
        if self.edition != 2:
            raise InputError(
                f"edition is {self.edition}, but there is only one method now. Delete the key. "
                "A folder of edition 1 then has its files moved to edition-1/, and is run afresh."
            )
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
