"""Heuristics: conditions on a problem that a neuron may stand for."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial

import numpy as np

from jaxinterp.arithmetic import conditions
from jaxinterp.arithmetic.grid import Grid
from jaxinterp.arithmetic.settings import HeuristicSettings
from jaxinterp.errors import InputError

SEVERAL = "several results"
KINDS = ("range", "modulo", "digit pattern", "identical operands", SEVERAL, "custom")
NUMBERS = ("op1", "op2", "result")


@dataclass(frozen=True)
class Heuristic:
    """A condition of your own, scored beside the built-in ones.

        Heuristic("carry", "op1 % 10 + op2 % 10 >= 10")
        Heuristic("square", lambda op1, op2, result: np.sqrt(result) % 1 == 0, direct=True)

    A function gets three integer arrays and returns a boolean one. A direct heuristic ranks
    prompts by activation times the right answer's logit, and any other by activation alone. Unless
    `direct` says otherwise, only text that names `result` is direct.
    """

    name: str
    condition: str | conditions.Condition
    _: KW_ONLY
    direct: bool | None = None

    def __post_init__(self) -> None:
        if isinstance(self.condition, str):
            conditions.parse(self.condition)
        elif not callable(self.condition):
            raise InputError(
                f"The heuristic {self.name!r} has the condition {self.condition!r:.60}. Give text, "
                "or a function of op1, op2 and result."
            )


@dataclass(frozen=True)
class Rule:
    """Any heuristic, ready to score."""

    name: str
    kind: str
    on: str  # one of NUMBERS if it reads that number alone, or else "problem"
    direct: bool
    holds: Callable[[Grid], np.ndarray]


def catalogue(grid: Grid, settings: HeuristicSettings, own: Iterable[Heuristic] = ()) -> list[Rule]:
    """The heuristics to score on a grid. Of any that hold on the same prompts, the first stays."""
    rules = []
    for on in NUMBERS:
        values, counts = np.unique(getattr(grid, on), return_counts=True)
        seen = set()
        for name, kind, test in _tests(int(values[-1]), grid.operator, settings):
            chosen = test(values)
            size = int(counts[chosen].sum())
            if _fits(size, len(grid), settings) and chosen.tobytes() not in seen:
                seen.add(chosen.tobytes())
                holds = partial(_on_number, test, on)
                rules.append(Rule(name.format(on), kind, on, on == "result", holds))
    same = Rule("op1 = op2", "identical operands", "problem", False, lambda g: g.op1 == g.op2)
    others = [same, *own_rules(settings, own)]
    rules += [rule for rule in others if _fits(rule.holds(grid).sum(), len(grid), settings)]
    names = [rule.name for rule in rules]
    for rule in others[1:]:
        if names.count(rule.name) > 1:
            raise InputError(f"Two heuristics are named {rule.name!r}. Rename one.")
    return rules


def own_rules(settings: HeuristicSettings, own: Iterable[Heuristic]) -> list[Rule]:
    given = [*(Heuristic(name, text) for name, text in settings.custom.items()), *own]
    return [_own_rule(heuristic) for heuristic in given]


def several_results(values: Iterable[int]) -> Rule:
    chosen = sorted(values)
    name = f"result is {', '.join(map(str, chosen[:-1]))} or {chosen[-1]}"
    return Rule(name, SEVERAL, "result", True, lambda grid: np.isin(grid.result, chosen))


def _fits(size: int, total: int, settings: HeuristicSettings) -> bool:
    return 0 < size <= settings.max_coverage * total


Test = Callable[[np.ndarray], np.ndarray]


def _tests(top: int, operator: str, settings: HeuristicSettings) -> Iterator[tuple[str, str, Test]]:
    for width in settings.division_widths if operator == "/" else settings.widths:
        for start in range(0, top + 1, max(width // 3, 10)):
            yield f"{start} <= {{}} < {start + width}", "range", partial(_range, start, width)
    for n in settings.moduli:
        for remainder in range(n):
            yield f"{{}} = {remainder} mod {n}", "modulo", partial(_modulo, n, remainder)
    patterns = ["".join(digits) for digits in itertools.product(".0123456789", repeat=3)]
    for wildcards in (2, 1):
        for pattern in patterns:
            if pattern.count(".") == wildcards:
                yield f"{{}} like {pattern}", "digit pattern", partial(_pattern, pattern)


def _range(start: int, width: int, values: np.ndarray) -> np.ndarray:
    return (start <= values) & (values < start + width)


def _modulo(n: int, remainder: int, values: np.ndarray) -> np.ndarray:
    return values % n == remainder


def _pattern(pattern: str, values: np.ndarray) -> np.ndarray:
    fixed = [(scale, int(d)) for scale, d in zip((100, 10, 1), pattern, strict=True) if d != "."]
    return np.all([values // scale % 10 == digit for scale, digit in fixed], axis=0)


def _on_number(test: Test, on: str, grid: Grid) -> np.ndarray:
    return test(getattr(grid, on))


def _own_rule(heuristic: Heuristic) -> Rule:
    if not isinstance(heuristic, Heuristic):
        raise InputError(f"heuristics holds {heuristic!r:.60}. Give Heuristic(name, condition).")
    if isinstance(heuristic.condition, str):
        condition, direct = conditions.parse(heuristic.condition)
    else:
        condition, direct = heuristic.condition, False

    def holds(grid: Grid) -> np.ndarray:
        truth = np.asarray(condition(grid.op1, grid.op2, grid.result))
        if truth.dtype != bool or truth.shape != grid.op1.shape:
            raise InputError(
                f"The heuristic {heuristic.name!r} gives {truth.dtype} values of shape "
                f"{truth.shape}. It must give true or false for each problem, as a comparison does."
            )
        return truth

    direct = direct if heuristic.direct is None else heuristic.direct
    return Rule(heuristic.name, "custom", "problem", direct, holds)
