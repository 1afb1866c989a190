"""Grade a model's replies to some prompts, minding those that were cut off or broke off."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import get_args

from jaxinterp.errors import InputError
from jaxinterp.eval.expected import Expected, read_expected
from jaxinterp.eval.grading import Grader, Status, Verdict, check_options
from jaxinterp.eval.replies import Pick

LOOKAHEAD = 4  # tokens, to see whether an answer that reaches max_tokens ends there

UsersGrader = Callable[[str, Expected], Verdict | bool]
# A reply's text, whether it reached `max_tokens` unended, and whether its logits were finite.
Reply = tuple[str, bool, bool]


@dataclass(frozen=True)
class Judge:
    """Holds each prompt's text and expected answer, and the options of `ji.eval.evaluate`."""

    prompts: Sequence[str]
    answers: Sequence[Expected]
    is_chat: bool
    pick: Pick | None = None
    tolerance: float = 0.0
    grader: UsersGrader | None = None

    def __post_init__(self) -> None:
        check_options(self.picked, self.tolerance)
        if self.grader is None:
            for answer in self.answers:
                read_expected(answer)
        elif not callable(self.grader):
            raise InputError(
                f"grader must be a function of (output, expected), not {self.grader!r}."
            )
        elif self.pick == "last" or self.tolerance:
            raise InputError(
                "pick and tolerance are options of the built-in grader, which grader= replaces. "
                "Pass them to ji.eval.grade inside your grader."
            )

    @property
    def picked(self) -> Pick:
        """A base model answers at once and runs on. A chat model works up to its answer."""
        return ("last" if self.is_chat else "first") if self.pick is None else self.pick

    def verdict(self, row: int, text: str, cut_off: bool = False, finite: bool = True) -> Verdict:
        if not finite:
            return Verdict("not_finite")
        if self.grader is not None:
            if cut_off:
                return Verdict("cut_off")
            return _as_verdict(self.grader(text, self.answers[row]))
        expected = read_expected(self.answers[row])
        built_in = Grader(expected, self.picked, self.tolerance, self.prompts[row])
        return built_in.verdict_when_cut_off(text) if cut_off else built_in.verdict(text)

    def needs_lookahead(self, verdict: Verdict) -> bool:
        """Whether a few more tokens could settle it: "46" may be the answer or the start of 460."""
        has_answer = self.grader is not None or bool(verdict.answer)
        return verdict.status == "cut_off" and has_answer and not self.is_chat

    def settled(self, row: int, text: str, verdict: Verdict, longer: Reply) -> Verdict:
        """Let a cut-off reply's answer stand, if the `longer` reply changes nothing."""
        as_whole, (more, cut_off, finite) = self.verdict(row, text), longer
        agrees = as_whole == self.verdict(row, more, cut_off and self.picked == "last", finite)
        return as_whole if agrees else verdict


def _as_verdict(result: object) -> Verdict:
    import numpy as np  # here, so that grading alone starts quickly

    if isinstance(result, bool | np.bool_):
        return Verdict("correct" if result else "wrong")
    if isinstance(result, Verdict) and result.status in get_args(Status):
        return result
    # Not its truth value, by which the word "wrong" would count as correct.
    raise InputError(
        f"The grader returned {reprlib.repr(result)}. Return True, False or a ji.eval.Verdict "
        f"whose status is one of {', '.join(get_args(Status))}."
    )
