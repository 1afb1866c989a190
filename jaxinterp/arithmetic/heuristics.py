"""Heuristics: conditions on a problem that a neuron may stand for."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import numpy as np

from jaxinterp.arithmetic import conditions, depths
from jaxinterp.arithmetic.grid import Grid
from jaxinterp.arithmetic.settings import HeuristicSettings
from jaxinterp.errors import InputError

SEVERAL = "several results"
EXACT, BOTH = "exact value", "both operands"
KINDS = ("range", "modulo", "digit pattern", "identical operands", SEVERAL, "custom", EXACT, BOTH)
NUMBERS = ("op1", "op2", "result")


@dataclass(frozen=True)
class Heuristic:
    """A condition of your own on an arithmetic problem, to score beside the built-in ones.

    Args:
        name: The heuristic's name in results. It must differ from every other heuristic's.
        condition: Text such as `"op1 % 10 + op2 % 10 >= 10"`, or a function that takes the integer
            arrays `op1`, `op2` and `result` and returns a boolean array.
        direct: Whether this is a heuristic on the result. For those, prompts are ranked by the
            activation times the right answer's logit, and for the others by the activation alone.
            By default only text that names `result` is direct.

    Raises:
        InputError: If the text is not a valid condition.

    Example:
        >>> carry = ji.arithmetic.Heuristic("carry", "op1 % 10 + op2 % 10 >= 10")
        >>> op1, op2 = np.divmod(np.arange(900), 30)
        >>> neuron = op1 % 10 + op2 % 10
        >>> found = ji.arithmetic.classify([neuron], op1, "+", op2, heuristics=[carry])
        >>> found["score"].sel(heuristic="carry").item()
        1.0

    Notes:
        - Text may use `op1`, `op2`, `result`, whole numbers, `+ - * // %`, `abs()`, comparisons,
          `and`, `or` and `not`. It is never run as Python.
        - Under both of the paper's rules, the heuristic is scored on as many top prompts as
          satisfy it.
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
    depth: depths.Depth | None = None  # None scores it on as many top prompts as satisfy it
    group: str = ""  # a group is scored together, so its heuristics should split a grid alike


def catalogue(
    grid: Grid, settings: HeuristicSettings, custom: Iterable[Heuristic] = ()
) -> list[Rule]:
    """List the heuristics to score on a grid, as `settings.rule` scores them."""
    rules = [rule for on in NUMBERS for rule in _on_one_number(grid, on, settings)]
    if _extended(settings):
        rules += _on_both_operands(grid, settings)
    same = Rule("op1 = op2", "identical operands", "problem", False, lambda g: g.op1 == g.op2)
    others = [same, *own_rules(settings, custom)]
    rules += [rule for rule in others if _fits(rule.holds(grid).sum(), len(grid), settings)]
    names = [rule.name for rule in rules]
    for rule in others[1:]:
        if names.count(rule.name) > 1:
            raise InputError(f"Two heuristics are named {rule.name!r}. Rename one.")
    return rules


def other_catalogue(
    grid: Grid, settings: HeuristicSettings, custom: Iterable[Heuristic] = ()
) -> list[Rule]:
    """List the heuristics of the rule that the settings do not choose."""
    other = replace(settings, rule="code" if settings.rule == "text" else "text")
    return catalogue(grid, other, custom)


def truth_table(rules: Iterable[Rule], grid: Grid) -> np.ndarray:
    """Say where each heuristic holds, as [heuristic, prompt]."""
    return np.array([rule.holds(grid) for rule in rules], bool).reshape(-1, len(grid))


def own_rules(settings: HeuristicSettings, custom: Iterable[Heuristic]) -> list[Rule]:
    given = [*(Heuristic(name, text) for name, text in settings.custom.items()), *custom]
    return [_own_rule(heuristic) for heuristic in given]


def several_results(values: Iterable[int]) -> Rule:
    chosen = sorted(values)
    name = f"result is {', '.join(map(str, chosen[:-1]))} or {chosen[-1]}"
    return Rule(name, SEVERAL, "result", True, lambda grid: np.isin(grid.result, chosen))


def _fits(size: int, total: int, settings: HeuristicSettings) -> bool:
    return 0 < size <= settings.max_coverage * total


def _extended(settings: HeuristicSettings) -> bool:
    return settings.extended or settings.rule == "code"


Test = Callable[[np.ndarray], np.ndarray]
# A name, a kind, a test and the depth in the authors' code, or None if that leaves it out.
_Candidate = tuple[str, str, Test, depths.Depth | None]


def _on_one_number(grid: Grid, on: str, settings: HeuristicSettings) -> Iterator[Rule]:
    """Yield the rules on one number, but none that repeats another's prompts and scoring."""
    values, counts = np.unique(getattr(grid, on), return_counts=True)
    by_code, seen = settings.rule == "code", set()
    for name, kind, test, depth in _candidates(on, int(values[-1]), grid.operator, settings):
        chosen = test(values)
        size = int(counts[chosen].sum())
        if not _fits(size, len(grid), settings) or (by_code and depth is None):
            continue
        if kind == EXACT and size < depths.FEWEST:
            continue
        key = chosen.tobytes(), by_code and depth is depths.of_pattern
        if key not in seen:
            seen.add(key)
            holds = partial(_on_number, test, on)
            yield Rule(name, kind, on, on == "result", holds, depth if by_code else None)


def _candidates(
    on: str, top: int, operator: str, settings: HeuristicSettings
) -> Iterator[_Candidate]:
    # Half of all quotients are 0. The code has no remainders, patterns or ranges from 0 of them.
    quotient, of_range = on == "result" and operator == "/", depths.of_range(on)
    for width in settings.division_widths if operator == "/" else settings.widths:
        for start in range(0, top + 1, max(width // 3, 10)):
            name, test = f"{start} <= {on} < {start + width}", partial(_range, start, width)
            yield name, "range", test, None if quotient and not start else of_range
    for n in settings.moduli:
        depth = None if quotient else depths.of_modulo(on, n)
        for remainder in range(n):
            name = f"{on} = {remainder} mod {n}"
            yield name, "modulo", partial(_modulo, n, remainder), depth
    patterns = ["".join(digits) for digits in itertools.product(".0123456789", repeat=3)]
    for wildcards in (2, 1):
        for pattern in (p for p in patterns if p.count(".") == wildcards):
            is_range = pattern.endswith(".") and not pattern.startswith(".")
            depth = None if quotient else of_range if is_range else depths.of_pattern
            name = f"{on} like {pattern}"
            yield name, "digit pattern", partial(_pattern, pattern), depth
    for value in range(top + 1) if _extended(settings) else ():
        name = f"{on} like {value:03}"
        yield name, EXACT, partial(_range, value, 1), depths.of_pattern


def _on_both_operands(grid: Grid, settings: HeuristicSettings) -> Iterator[Rule]:
    """Yield the rules that put both operands in one range, or give both one remainder."""
    top, by_code = int(max(grid.op1.max(), grid.op2.max())), settings.rule == "code"
    tests: list[tuple[str, str, Test, depths.Depth | None]] = []
    for width in settings.widths:
        for start in range(0, top + 1, width):
            name = f"{start} <= both < {start + width}"
            tests.append((name, f"width {width}", partial(_range, start, width), None))
    for n in settings.moduli:
        depth = depths.of_modulo("both", n) if by_code else None
        for remainder in range(n):
            name = f"both = {remainder} mod {n}"
            tests.append((name, f"mod {n}", partial(_modulo, n, remainder), depth))
    seen, operands = set(), np.arange(top + 1)
    for name, group, test, depth in tests:
        holds, key = partial(_on_both, test), test(operands).tobytes()
        size = int(holds(grid).sum())
        if size >= depths.FEWEST and _fits(size, len(grid), settings) and key not in seen:
            seen.add(key)
            yield Rule(name, BOTH, "problem", False, holds, depth, group)


def _range(start: int, width: int, values: np.ndarray) -> np.ndarray:
    return (start <= values) & (values < start + width)


def _modulo(n: int, remainder: int, values: np.ndarray) -> np.ndarray:
    return values % n == remainder


def _pattern(pattern: str, values: np.ndarray) -> np.ndarray:
    fixed = [(scale, int(d)) for scale, d in zip((100, 10, 1), pattern, strict=True) if d != "."]
    return np.all([values // scale % 10 == digit for scale, digit in fixed], axis=0)


def _on_number(test: Test, on: str, grid: Grid) -> np.ndarray:
    return test(getattr(grid, on))


def _on_both(test: Test, grid: Grid) -> np.ndarray:
    return test(grid.op1) & test(grid.op2)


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
