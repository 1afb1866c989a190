"""From tokens to a value. `sympify` and `parse_expr` run their input, so neither is used."""

from fractions import Fraction

from sympy import Integer, Rational, S

from jaxinterp.eval.algebra import MAX_BITS, Algebra, Ratio
from jaxinterp.eval.tokens import MAX_NESTING, SCALES, OverLimit, Token, Unparseable

_CLOSERS = {"(": ")", "{": "}", "[": "]"}
_END = Token("end", "", False, 0, 0)


def parse(tokens: list[Token], algebra: Algebra) -> Ratio:
    """The value of the tokens, all of which must be used."""
    parser = _Parser(tokens, algebra)
    value = parser.sum()
    if parser.peek() is not _END:
        raise Unparseable
    return value


def _number(text: str) -> Ratio:
    exponent = text.lower().partition("e")[2]
    if exponent and abs(int(exponent)) > MAX_BITS // 4:
        raise OverLimit
    value = Fraction(text.replace(",", ""))
    return Ratio(Rational(value.numerator, value.denominator))


class _Parser:
    def __init__(self, tokens: list[Token], algebra: Algebra) -> None:
        self.tokens, self.algebra = tokens, algebra
        self.at = self.depth = 0

    def peek(self, ahead: int = 0) -> Token:
        return self.tokens[self.at + ahead] if self.at + ahead < len(self.tokens) else _END

    def take(self, *texts: str) -> str | None:
        text = self.peek().text
        self.at += text in texts
        return text if text in texts else None

    def sum(self) -> Ratio:
        value = self.product()
        while sign := self.take("+", "-"):
            term = self.product()
            value = self.algebra.add(value, term if sign == "+" else self.algebra.negate(term))
        return value

    def product(self) -> Ratio:
        value = self.signed()
        while True:
            if self.take("/"):
                value = self.algebra.divide(value, self.signed())
            elif self.take("*") or self.peek().kind in ("letter", "pi", "sqrt", "frac", "open"):
                value = self.algebra.multiply(value, self.signed())
            else:
                return value

    def signed(self) -> Ratio:
        self.descend()
        if sign := self.take("+", "-"):
            value = self.signed() if sign == "+" else self.algebra.negate(self.signed())
        else:
            value = self.mixed_number() or self.atom()
            if self.take("^"):
                value = self.algebra.power(value, self.signed())
        self.depth -= 1
        return value

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise OverLimit

    def mixed_number(self) -> Ratio | None:
        """`1 1/2` or `1\\frac{1}{2}`, which is a sum although it is written like a product."""
        ahead = self.tokens[self.at : self.at + 8]
        shape = "".join("n" if t.text.isdecimal() else t.text[-1] for t in ahead)
        for pattern, top, bottom in (("nn/n", 1, 3), ("nc{n}{n}", 3, 6)):
            if shape.startswith(pattern) and ahead[1].kind in ("number", "frac"):
                whole, over, under = (int(ahead[i].text) for i in (0, top, bottom))
                if over < under:
                    self.at += len(pattern)
                    return Ratio(whole + Rational(over, under))
        return None

    def atom(self) -> Ratio:
        token = self.peek()
        self.at += 1
        if token.kind == "number":
            scale = self.take(*SCALES)
            factor = Ratio(Integer(SCALES[scale] if scale else 1))
            return self.algebra.multiply(_number(token.text), factor)
        if token.kind == "letter":
            return self.algebra.variable(token.text)
        if token.kind == "pi":
            return Ratio(S.Pi)
        if token.kind == "open":
            value = self.sum()
            if not self.take(_CLOSERS[token.text]):
                raise Unparseable
            return value
        if token.kind == "frac":
            return self.algebra.divide(self.argument(), self.argument())
        if token.kind == "sqrt":
            degree = self.argument() if self.peek().text == "[" else Ratio(Integer(2))
            return self.algebra.power(self.argument(), self.algebra.divide(Ratio(S.One), degree))
        raise Unparseable

    def argument(self) -> Ratio:
        self.descend()
        value = self.atom()
        self.depth -= 1
        return value
