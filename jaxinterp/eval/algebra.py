"""Exact arithmetic on sympy objects, with a bound on the work.

A timer cannot stop sympy outside the main thread, so every step is paid for before it is taken.
sympy sees only sums of products of rationals, symbols and roots of small integers, on which each
operation is cheap. Any other power stands in as a symbol of its own.
"""

from typing import NamedTuple

import sympy
from sympy import Add, Expr, Rational, S

from jaxinterp.eval.tokens import OverLimit, Unparseable

MAX_BITS = 20_000
_MAX_RADICAND_BITS = 64
_MAX_ROOT = 12
_MAX_STEPS = 1_200
_ROOT_STEPS = 8
_DIGITS = 120
_CANCELLED = Rational(1, 10**50)


class Ratio(NamedTuple):
    """A value as two expanded sums."""

    top: Expr
    bottom: Expr = S.One


class Algebra:
    """The operations of one comparison, which share an allowance of work."""

    def __init__(self) -> None:
        self._steps = 0
        self._estimates: dict[Expr, Expr] = {S.Pi: S.Pi.evalf(_DIGITS)}
        self._powers: dict[tuple[Ratio, Ratio], Expr] = {}
        self._has_variables = False

    def variable(self, letter: str) -> Ratio:
        symbol = sympy.Symbol(letter)
        # Estimates need a point at which no ordinary expression happens to vanish.
        self._estimates[symbol] = sympy.log(ord(letter) * 1009 + 1).evalf(_DIGITS) % S.One + 1
        self._has_variables = True
        return Ratio(symbol)

    def add(self, a: Ratio, b: Ratio) -> Ratio:
        if a.bottom == b.bottom:
            return self._ratio(self._plus(a.top, b.top), a.bottom)
        top = self._plus(self._times(a.top, b.bottom), self._times(b.top, a.bottom))
        return self._ratio(top, self._times(a.bottom, b.bottom))

    def negate(self, a: Ratio) -> Ratio:
        return Ratio(self._times(S.NegativeOne, a.top), a.bottom)

    def multiply(self, a: Ratio, b: Ratio) -> Ratio:
        return self._ratio(self._times(a.top, b.top), self._times(a.bottom, b.bottom))

    def divide(self, a: Ratio, b: Ratio) -> Ratio:
        if b.top == 0:
            raise Unparseable
        if not b.top.is_Rational:
            self._estimate(b.top)  # Refuses a zero in disguise.
        return self.multiply(a, Ratio(b.bottom, b.top))

    def power(self, base: Ratio, exponent: Ratio) -> Ratio:
        n = _rational(exponent)
        if n is None:
            return self._opaque_power(base, exponent)
        if n < 0:
            return self.divide(Ratio(S.One), self.power(base, Ratio(-n)))
        if n == 0 and base.top == 0:
            raise Unparseable
        whole, part = divmod(n.p, n.q)
        result = self._root(base, Rational(part, n.q)) if part else Ratio(S.One)
        while whole:
            if whole % 2:
                result = self.multiply(result, base)
            whole //= 2
            base = self.multiply(base, base) if whole else base
        return result

    def equal(self, a: Ratio, b: Ratio, tolerance: Rational) -> bool:
        """Whether a is b. OverLimit if they agree to 50 digits but cannot be proved equal."""
        expected = self._times(b.top, a.bottom)
        gap = self._plus(self._times(a.top, b.bottom), self._times(S.NegativeOne, expected))
        if gap == 0:
            return True
        if gap.is_Rational and expected.is_Rational:
            return bool(abs(gap) <= tolerance * abs(expected))
        size = abs(self._estimate(gap))
        if tolerance == 0 or self._has_variables or expected == 0:
            return False
        return bool(size <= tolerance * abs(self._estimate(expected)))

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise OverLimit

    def _ratio(self, top: Expr, bottom: Expr) -> Ratio:
        if bottom == 0:
            raise Unparseable
        return Ratio(self._times(top, 1 / bottom)) if bottom.is_Rational else Ratio(top, bottom)

    def _plus(self, a: Expr, b: Expr) -> Expr:
        self._spend(1 + (len(Add.make_args(a)) + len(Add.make_args(b))) // 4)
        return self._bounded(a + b)

    def _times(self, a: Expr, b: Expr) -> Expr:
        if a == 1 or b == 1:
            return b if a == 1 else a
        left, right = Add.make_args(a), Add.make_args(b)
        self._spend(len(left) * len(right) * (_ROOT_STEPS if _radicands(a) or _radicands(b) else 1))
        return self._bounded(Add(*(x * y for x in left for y in right)))

    def _bounded(self, value: Expr) -> Expr:
        for term in Add.make_args(value):
            coefficient, rest = term.as_coeff_Mul()
            self._spend(_bits(coefficient) // 1000 + len(rest.args) // 4)
            exponents = [power.exp for power in rest.atoms(sympy.Pow)]
            if _bits(coefficient) > MAX_BITS or any(_bits(e) > 16 for e in exponents):
                raise OverLimit
        if any(_bits(radicand) > _MAX_RADICAND_BITS for radicand in _radicands(value)):
            raise OverLimit
        return value

    def _root(self, base: Ratio, exponent: Rational) -> Ratio:
        value = _rational(base)
        if value is not None and value < 0 and exponent.q % 2:
            root = self._root(Ratio(-value), exponent)
            return self.negate(root) if exponent.p % 2 else root
        if value is None or exponent.q > _MAX_ROOT:
            return self._opaque_power(base, Ratio(exponent))
        if value < 0:
            raise Unparseable
        self._spend(2 * _ROOT_STEPS + _bits(value) // 50)
        roots = [sympy.integer_nthroot(n, exponent.q) for n in (value.p, value.q)]
        if all(exact for _, exact in roots):
            return Ratio(Rational(roots[0][0], roots[1][0]) ** exponent.p)
        if _bits(value) * exponent.q > 2 * _MAX_RADICAND_BITS:
            return self._opaque_power(base, Ratio(exponent))
        return Ratio(self._bounded(value**exponent))

    def _opaque_power(self, base: Ratio, exponent: Ratio) -> Ratio:
        if (base, exponent) not in self._powers:
            self._spend(2 * _ROOT_STEPS)
            b, e = (self._estimate(x.top) / self._estimate(x.bottom) for x in (base, exponent))
            if b == 0:
                raise Unparseable
            if abs(e) * (abs(sympy.log(abs(b))) + 1) > MAX_BITS:
                raise OverLimit
            if b < 0 and not self._has_variables:
                raise Unparseable
            symbol = self._powers[base, exponent] = sympy.Dummy()
            # A negative base has no real power to estimate, so only a proof can settle that case.
            self._estimates[symbol] = b**e if b > 0 else S.NaN
        return Ratio(self._powers[base, exponent])

    def _estimate(self, value: Expr) -> Expr:
        """The value as a float whose leading digits are sure."""
        parts = Add.make_args(value)
        self._spend(2 * sum(1 + len(part.args) for part in parts))
        terms = [part.xreplace(self._estimates).evalf(_DIGITS) for part in parts]
        total = Add(*terms)
        if total is S.NaN or abs(total) < _CANCELLED * max(abs(term) for term in terms):
            raise OverLimit
        return total


def _rational(value: Ratio) -> Rational | None:
    return value.top if value.top.is_Rational and value.bottom == 1 else None


def _bits(value: Rational) -> int:
    return int(max(abs(value.p), value.q).bit_length())


def _radicands(value: Expr) -> list[Rational]:
    return [power.base for power in value.atoms(sympy.Pow) if power.base.is_Rational]
