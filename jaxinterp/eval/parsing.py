"""From the tokens of one formula to its value.

`sympify` and `parse_expr` run their input, so neither is used.
"""

import re
from fractions import Fraction

from sympy import I, Integer, Rational, S

from jaxinterp.eval.algebra import ONE, Ratio
from jaxinterp.eval.functions import Functions
from jaxinterp.eval.limits import MAX_BITS, MAX_NESTING, OverLimit, Unparseable
from jaxinterp.eval.tokens import SCALES, Token

_CLOSERS = {"(": ")", "{": "}", "[": "]", "⌊": "⌋", "⌈": "⌉"}
_BRACKET_FUNCTIONS = {"⌊": "floor", "⌈": "ceil"}
_TRIGONOMETRIC = ("sin", "cos", "tan", "cot", "sec", "csc")
_FACTORS = ("letter", "pi", "sqrt", "frac", "binom", "open")
_END = Token("end", "", False, 0, 0)


def parse_formula(tokens: list[Token], functions: Functions) -> Ratio:
    """The value of the tokens, all of which must be used."""
    parser = _Parser(tokens, functions)
    value = parser.sum()
    if parser.peek() is not _END:
        raise Unparseable
    return value


def _number(text: str) -> Ratio:
    text, _, period = re.sub("[, {}]", "", text).partition(r"\overline")
    exponent = text.lower().partition("e")[2]
    if exponent and abs(int(exponent)) > MAX_BITS // 4:
        raise OverLimit
    value = Fraction("0" + text)
    if period:
        value += Fraction(int(period), 10 ** len(period) - 1) / 10 ** len(text.partition(".")[2])
    return Ratio(Rational(value.numerator, value.denominator))


class _Parser:
    def __init__(self, tokens: list[Token], functions: Functions) -> None:
        self.tokens, self.functions, self.algebra = tokens, functions, functions.algebra
        self.at = self.depth = 0
        self.in_bars = self.in_angle = False

    def peek(self, ahead: int = 0) -> Token:
        return self.tokens[self.at + ahead] if self.at + ahead < len(self.tokens) else _END

    def take(self, *texts: str) -> str | None:
        text = self.peek().text
        self.at += text in texts
        return text if text in texts else None

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise OverLimit

    def sum(self) -> Ratio:
        value = self.product()
        while sign := self.take("+", "-"):
            combine = self.algebra.add if sign == "+" else self.algebra.subtract
            value = combine(value, self.product())
        return value

    def product(self) -> Ratio:
        value = self.signed()
        while True:
            kind = self.peek().kind
            opens_bars = kind == "bar" and not self.in_bars
            # A number is a factor in (n + 1)2 and in n 2^n, but not in x2.
            number = kind == "number" and (
                self.peek(-1).kind == "close" or self.peek(1).text == "^"
            )
            if self.take("/"):
                value = self.algebra.divide(value, self.signed())
            elif self.take("*") or kind in (*_FACTORS, "function") or opens_bars or number:
                value = self.algebra.multiply(value, self.signed())
            else:
                return value

    def signed(self) -> Ratio:
        self.descend()
        if sign := self.take("+", "-"):
            value = self.signed() if sign == "+" else self.algebra.negate(self.signed())
        else:
            value = self.mixed_number() or self.atom()
            if self.take("!"):
                value = self.functions.factorial(value)
            if self.take("^"):
                value = self.functions.power(value, self.signed())
            while scale := self.take(*SCALES):
                value = self.algebra.multiply(value, Ratio(Integer(SCALES[scale])))
            # Outside a trigonometric function these two are only units.
            if self.take("°", "%") == "°" and self.in_angle:
                value = self.algebra.multiply(value, Ratio(S.Pi / 180))
        self.depth -= 1
        return value

    def mixed_number(self) -> Ratio | None:
        """`1 1/2` or `1\\frac{1}{2}`, which is a sum although it is written like a product."""
        ahead = self.tokens[self.at : self.at + 8]
        shape = "".join("#" if t.text.isdecimal() else t.text[-1] for t in ahead)
        for pattern, top, bottom in (("##/#", 1, 3), ("#c{#}{#}", 3, 6)):
            if shape.startswith(pattern) and ahead[1].kind in ("number", "frac"):
                whole, over, under = (int(ahead[i].text) for i in (0, top, bottom))
                if over < under:
                    self.at += len(pattern)
                    return Ratio(whole + Rational(over, under))
        return None

    def atom(self) -> Ratio:
        token = self.peek()
        self.at += 1
        match token.kind:
            case "number":
                return _number(token.text)
            case "letter" if token.text == "e":
                return self.functions.exp(ONE)
            case "letter":
                return Ratio(I) if token.text == "i" else self.algebra.variable(token.text)
            case "pi":
                return Ratio(S.Pi)
            case "open" if token.text in _CLOSERS:
                value = self.enclosed(_CLOSERS[token.text])
                name = _BRACKET_FUNCTIONS.get(token.text)
                return self.functions.apply(name, value) if name else value
            case "bar":
                return self.functions.apply("abs", self.enclosed("|"))
            case "frac":
                return self.algebra.divide(self.argument(), self.argument())
            case "binom":
                return self.functions.binomial(self.argument(), self.argument())
            case "sqrt":
                degree = self.argument() if self.peek().text == "[" else Ratio(Integer(2))
                return self.functions.power(self.argument(), self.algebra.divide(ONE, degree))
            case "function":
                return self.call(token.text.lstrip("\\").replace("arc", "a").replace("∛", "cbrt"))
        raise Unparseable

    def enclosed(self, closer: str) -> Ratio:
        outer, self.in_bars = self.in_bars, closer == "|"
        value = self.sum()
        self.in_bars = outer
        if not self.take(closer):
            raise Unparseable
        return value

    def argument(self) -> Ratio:
        self.descend()
        value = self.atom()
        self.depth -= 1
        return value

    def call(self, name: str) -> Ratio:
        """What follows a function's name, as in `log_2 8`, `sin^2 x` or `cos(30°)`."""
        base = None
        if name.startswith("log"):
            base = self.argument() if self.take("_") else _number(name[3:] or "10")
        exponent = self.argument() if self.take("^") else ONE
        if exponent.rational == -1 and name in ("sin", "cos", "tan"):
            name, exponent = f"a{name}", ONE
        elif exponent.rational is None or exponent.rational < 0:
            raise Unparseable
        outer, self.in_angle = self.in_angle, name in _TRIGONOMETRIC
        if self.peek().text == "(":
            x = self.argument()
        else:
            x = self.signed()
            while self.peek().kind in ("letter", "pi", "sqrt"):
                x = self.algebra.multiply(x, self.signed())
        self.in_angle = outer
        if base is None:
            value = self.functions.apply(name, x)
        else:
            value = self.algebra.divide(self.functions.ln(x), self.functions.ln(base))
        return self.algebra.power(value, exponent)
