"""Whether two values are the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

from sympy import Rational, Symbol

from jaxinterp.eval.algebra import Algebra, Ratio
from jaxinterp.eval.values import Infinity, Named, Ordered, Relation, Rounded, Unordered, Value

_BELOW, _ABOVE = Infinity(positive=False), Infinity(positive=True)
_LINE = Ordered("()", (_BELOW, _ABOVE))


@dataclass(frozen=True)
class Comparison:
    algebra: Algebra
    tolerance: Rational

    def same(self, given: Value, expected: Value) -> bool:
        self.algebra.spend(1)
        match given, expected:
            case Ratio(), Ratio():
                return self.algebra.equal(given, expected, self.tolerance)
            case Named(), Named() if given.name == expected.name:
                if self.same(given.value, expected.value):
                    return True
                return self._same_relation(given.equation, expected.equation)
            case Named(), Named():
                # `y = 2x` and `f(x) = 2x` name one thing. `x = 5` and `y = 5` do not.
                if given.equation is None or expected.equation is None:
                    return self.same(given.value, expected.value)
                return self._same_relation(given.equation, expected.equation)
            case Named(), Relation(signs=("=",)):
                return self._same_relation(given.equation, expected)
            case Relation(signs=("=",)), Named():
                return self._same_relation(given, expected.equation)
            case Named(), _:
                return self.same(given.value, expected)
            case _, Named():
                return self.same(given, expected.value)
            case Rounded(), _:
                return self.same(given.exact, expected) or self.same(given.rounded, expected)
            case _, Rounded():
                return self.same(given, expected.exact) or self.same(given, expected.rounded)
            case Relation(), Relation():
                return self._same_relation(given, expected)
            case Ordered(), Ordered():
                return self._same_order(given, expected)
        if _is_region(given) or _is_region(expected):
            ours, theirs = _intervals(given), _intervals(expected)
            if ours is not None and theirs is not None:
                return self._pair_off(ours, theirs)
        return self._same_list(given, expected) or given == expected

    def _same_list(self, given: Value, expected: Value) -> bool:
        match given, expected:
            case (Unordered(joint="union" | "without"), _) | (_, Unordered(joint="without")):
                return False
            case Unordered(), Unordered():
                point = _point(given)
                if point and not any(isinstance(item, Named) for item in expected.items):
                    # Without names, only the order says which value is which variable's.
                    named = [i.name for i in given.items if isinstance(i, Named)]
                    if len({name[0] for name in named}) > 1:
                        return self._same_order(point, Ordered("()", expected.items))
                return self._pair_off(given.items, expected.items)
            case Unordered(), Ordered() if point := _point(given):
                return self._same_order(point, expected)
            case Ordered(), Unordered() if point := _point(expected):
                return self._same_order(given, point)
            case Unordered(), _ if given.items:
                # "1/2 or 0.5" gives one answer twice.
                names = {item.name for item in given.items if isinstance(item, Named)}
                return len(names) < 2 and all(self.same(item, expected) for item in given.items)
            case _, Unordered(items=(only,)):
                return self.same(given, only)
        return False

    def _pair_off(self, given: Sequence[Value], expected: Sequence[Value]) -> bool:
        if len(given) != len(expected):
            return False
        left = list(expected)
        for item in given:
            twin = next((other for other in left if self.same(item, other)), None)
            if twin is None:
                return False
            left.remove(twin)
        return True

    def _same_order(self, given: Ordered, expected: Ordered) -> bool:
        brackets = {given.brackets, expected.brackets}
        if len(brackets) > 1:
            given, expected = _only_row(given), _only_row(expected)
            # Round and square brackets differ only where they could be an interval's.
            interval = brackets == {"()", "[]"} and len(given.items) == 2
            if brackets & {":", "(]", "[)"} or (interval and not _has_rows(given)):
                return False
        if len(given.items) != len(expected.items):
            return False
        return all(map(self.same, given.items, expected.items))

    def _same_relation(self, given: Relation | None, expected: Relation | None) -> bool:
        if given is None or expected is None:
            return False
        ours, theirs = _intervals(given), _intervals(expected)
        if ours is not None and theirs is not None:
            return _subject(given) == _subject(expected) and self._pair_off(ours, theirs)
        if given.signs != expected.signs:
            return False
        if all(map(self.same, given.sides, expected.sides)):
            return True
        match given.sides, expected.sides:
            case (Ratio() as a, Ratio() as b), (Ratio() as c, Ratio() as d):
                algebra = self.algebra
                factor = algebra.constant_factor(algebra.subtract(a, b), algebra.subtract(c, d))
                if factor is None or not algebra.varies(algebra.subtract(a, b)):
                    return False
                return given.signs[0] in "=≠" or bool(algebra.estimate(factor).real > 0)
        return False


def _only_row(value: Ordered) -> Ordered:
    match value.items:
        case (Ordered() as row,):
            return row
    return value


def _has_rows(value: Ordered) -> bool:
    return all(isinstance(item, Ordered) for item in value.items)


def _point(value: Unordered) -> Ordered | None:
    """`x = 1, y = 2` as the tuple (1, 2)."""
    named = {item.name: item.value for item in value.items if isinstance(item, Named)}
    if len(named) != len(value.items) or value.joint not in (",", "and"):
        return None
    return Ordered("()", tuple(named[name] for name in sorted(named)))


def _is_region(value: Value) -> bool:
    """Whether the value can only be a part of the number line, unlike (1, 2) or {1, 2}."""
    if isinstance(value, Unordered):
        return value.joint in ("union", "without") or any(map(_is_region, value.items))
    return isinstance(value, Relation) and value.signs != ("=",)


def _subject(relation: Relation) -> str | None:
    """The name of the one variable that a relation bounds, if it stands alone on its side."""
    names = [str(side.top) for side in relation.sides if _is_variable(side)]
    return names[0] if len(names) == 1 else None


def _is_variable(side: Value) -> TypeGuard[Ratio]:
    """Whether it is one letter. A stand-in for another value is of a subclass of `Symbol`."""
    return isinstance(side, Ratio) and side.bottom == 1 and type(side.top) is Symbol


def _intervals(value: Value) -> list[Ordered] | None:
    """The value as intervals of the number line, a point being [a, a], if it can be read so."""
    match value:
        case Ordered(brackets="()" | "[]" | "(]" | "[)", items=(_, _)):
            return [value]
        case Named(value=Ratio() as point):
            return [Ordered("[]", (point, point))]
        case Named():
            return _intervals(value.value)
        case Relation() if _subject(value) is not None:
            return _solutions(value)
        case Unordered(joint="set"):
            return [Ordered("[]", (point, point)) for point in value.items]
        case Unordered(joint="without", items=(whole, Unordered(items=(point,)))):
            return _all_but(point) if whole == _LINE else None
        case Unordered(joint="union" | "or" | "and" | ","):
            return _combined(value)
    return None


def _combined(value: Unordered) -> list[Ordered] | None:
    parts = [_intervals(item) for item in value.items]
    subjects = {_subject(item) for item in value.items if isinstance(item, Relation)}
    if None in parts or len(subjects) > 1:
        return None
    pieces = [piece for part in parts for piece in part or ()]
    if value.joint != "and" or not subjects:
        return pieces
    # `x > 1 and x < 3` is where two half-lines overlap.
    for low, high in (pieces, pieces[::-1]) if len(pieces) == 2 else ():
        if low.items[1] == _ABOVE and high.items[0] == _BELOW:
            return [Ordered(low.brackets[0] + high.brackets[1], (low.items[0], high.items[1]))]
    return None


def _solutions(relation: Relation) -> list[Ordered] | None:
    sides, signs = relation.sides, relation.signs
    if signs == ("≠",):
        return _all_but(sides[1] if _is_variable(sides[0]) else sides[0])
    if len(sides) == 2 and _is_variable(sides[0]):
        sides, signs = (_BELOW, *sides), ("<", *signs)
    elif len(sides) == 2:
        sides, signs = (*sides, _ABOVE), (*signs, "<")
    if len(sides) != 3 or "=" in signs or not _is_variable(sides[1]):
        return None
    brackets = ("(" if signs[0] == "<" else "[") + (")" if signs[1] == "<" else "]")
    return [Ordered(brackets, (sides[0], sides[2]))]


def _all_but(point: Value) -> list[Ordered]:
    return [Ordered("()", (_BELOW, point)), Ordered("()", (point, _ABOVE))]
