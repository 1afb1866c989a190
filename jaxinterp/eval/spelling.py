"""One spelling for each symbol, whether it came as LaTeX, Unicode, Markdown or words.

Every repetition in these patterns is bounded or possessive, so that they take linear time.
"""

import re
import unicodedata
from collections.abc import Callable

from jaxinterp.eval.limits import MAX_TEXT, OverLimit

_GREEK = "alpha beta gamma delta epsilon zeta eta theta kappa mu nu rho sigma tau phi chi psi omega"
_COMMANDS = {
    **{name: unicodedata.lookup(f"greek small letter {name}") for name in _GREEK.split()},
    **{"lambda": "λ", "varphi": "φ", "varepsilon": "ε", "ell": "l"},
    **{"times": "*", "cdot": "*", "ast": "*", "pm": "±", "mp": "∓"},
    **{"le": "≤", "leq": "≤", "leqslant": "≤", "lt": "<", "ne": "≠", "neq": "≠", "approx": "≈"},
    **{"ge": "≥", "geq": "≥", "geqslant": "≥", "gt": ">", "in": "∈", "infty": "∞"},
    **{"cup": "∪", "setminus": "∖", "backslash": "∖", "emptyset": r"\{\}", "varnothing": r"\{\}"},
    **{"langle": "⟨", "rangle": "⟩", "lbrace": r"\{", "rbrace": r"\}", "degree": "°"},
    **{"lfloor": "⌊", "rfloor": "⌋", "lceil": "⌈", "rceil": "⌉", "lor": " or ", "land": " and "},
    **dict.fromkeys(("vert", "lvert", "rvert", "mid"), "|"),
    **dict.fromkeys(("ldots", "dots", "cdots"), "..."),
    **dict.fromkeys(("dfrac", "tfrac", "cfrac"), r"\frac"),
    **dict.fromkeys(("dbinom", "tbinom"), r"\binom"),
    **dict.fromkeys(("Rightarrow", "Longrightarrow", "implies", "iff", "therefore"), "⇒"),
    **dict.fromkeys(("quad", "qquad", "angle", "checkmark", "blacksquare", "square"), " "),
    **dict.fromkeys(("left", "right", "big", "Big", "bigl", "bigr", "Bigl", "Bigr", "bigg"), ""),
    **dict.fromkeys(("displaystyle", "textstyle", "rm", "bf", "euro", "pounds"), ""),
}
_STYLES = "text(?:bf|it|rm|normal)?|math(?:rm|bf|it|sf)|mbox|operatorname|boldsymbol|bm|underline"


def _matrix(found: re.Match[str]) -> str:
    """A column as ⟨1, 2⟩, and any other matrix as its rows: ⟨⟨1, 2⟩, ⟨3, 4⟩⟩."""
    rows = [row.split("&") for row in re.split(r"\\\\(?:\[\w+\])?", found[1]) if row.strip()]
    written = [", ".join(" ".join(cell.split()) for cell in row) for row in rows]
    if any(len(row) > 1 for row in rows):
        written = [f"⟨{row}⟩" for row in written]
    return f"⟨{', '.join(written)}⟩"


def _trailing_dots(found: re.Match[str]) -> str:
    """0.1666... repeats its 6. Digits that show no period stay as they are."""
    period = re.fullmatch(r"(\d*?)(\d+?)\2{2,}|()(\d{2,}?)\4", found[1])
    if period is None:
        return found[0]
    return rf".{period[1] or ''}\overline{{{period[2] or period[4]}}}"


def _overlined(found: re.Match[str]) -> str:
    return r"\overline{" + "".join(filter(str.isdecimal, found[0])) + "}"


def _with_spaced_commas(items: re.Match[str]) -> str:
    return re.sub(r",(?=\d{3})", ", ", items[0])


def _with_sign_closed_up(found: re.Match[str]) -> str:
    return re.sub(r"^([\s$\\\[(]*+)- +", r"\1-", found[0])


Rewrite = tuple[str, str | Callable[[re.Match[str]], str]]

_BEFORE_NFKC: tuple[Rewrite, ...] = (
    # NFKC would turn five squared into 52, and one and a half into 11/2.
    ("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207f]+", r"^{\g<0>}"),
    ("[\u2080-\u2089]+", r"_{\g<0>}"),
    ("[\u00bc-\u00be\u2150-\u215e]", r" \g<0>"),
    ("\u00ba", "°"),
    (r"ℝ|\\mathbb ?\{?R\b\}?|(?i:\ball real numbers\b)", "(-∞, ∞)"),
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ""),
)
_AFTER_NFKC: tuple[Rewrite, ...] = (
    # A calculator's notes, a chat template's tokens, and Markdown's quotes and code.
    (r"<<[^<>\n]{1,200}>>", ""),
    (r"<\|\w{1,40}\|>|</?s>|<(?:eos|end_of_turn)>|\r\n?", "\n"),
    (r"<br ?/?>|</?(?:p|div|li|td|tr)>", "\n"),
    (r"(?m)^> |`|</?(?:b|em|strong|span)>", ""),
    (r"</?[A-Za-z_]{3,30}>", " "),
    (r"[\u2212\u2010-\u2013]", "-"),
    (r"[\u00d7\u00b7\u22c5]", "*"),
    (r"[\u2044\u2215]", "/"),
    (r" ?(?:\u00f7|\\div(?![a-z])) ?", " / "),
    (r"\{:\}", ":"),
    ("∅", r"\\{\\}"),
    ("[-=]>", "⇒"),
    ("<=|\u2a7d", "≤"),
    (">=|\u2a7e", "≥"),
    (r"(?<= )!=|(?<=[a-z])!=|\\not ?=", "≠"),
    (r"\+/-", "±"),
    (
        r"\\begin\{(?:[pb]?matrix|smallmatrix|array\}\{[lcr]{1,20})\}"
        r"((?:(?!\\begin|\\end)[\s\S]){0,2000}+)\\end\{\w{1,20}\}",
        _matrix,
    ),
    (r"\\(?:begin|end)\{(?:align|aligned|equation|gather)\*?\}|\\\\", "\n"),
    (r"\\(?:[hv]?phantom|hspace) ?\{(?:[^{}]|\{\w*+\}){0,40}+\}|\\Box\b|□", " "),
    (r"\\([A-Za-z]++)", lambda found: _COMMANDS.get(found[1], found[0])),
    (r"\^ ?(?:\{ ?(?:\\circ|°) ?\}|\\circ|°)", "°"),
    # Between delimiters "- 3" is negative. Closed up, it is not taken for a bullet.
    (r"\$\$[^$]{0,2000}+\$\$|(?:\\[\[(]\s*+|(?m:^) *+\$)- ++", _with_sign_closed_up),
    # Between delimiters 5! is a factorial. The braces keep it from being an exclamation.
    (r"(?<!\w)\w{1,20}+!(?=\$|\\[)\]])", r"{\g<0>}"),
    (r"(?<=[$€£])([\d.]{1,9}+)[mM]\b(?= [a-z]{2}|[.,]|$)", r"\1 million"),
    (r"\\?[$\u20ac\u00a3\u00a5\u20b9]|\\!|\\(?=%)|\u200b", ""),
    (r"\\[,;: ()\[\]]|[~&]", " "),
    *[(rf"\\(?:{_STYLES})\s?\{{((?:[^{{}}]|\{{[^{{}}]{{0,40}}+\}}){{0,200}}+)\}}", r" \1 ")] * 2,
    (r"(?<![\w)}*])\*\*(?=\S)((?:[^*\n]| \* ){1,200})(?<=\S)\*\*(?![\d(])", r"\1"),
    (r"(?<![\w)}*])\*(?=\w)([^*\n]{1,200})(?<=\S)\*(?![\w(*])", r"\1"),
    (r"\*\*", "^"),
    # A lone "and" or "or" joins the displayed formulas above and below it.
    (r"(?<=\S) *+\n\s*+((?i:and|or)) *+\n\s*+", lambda found: f" {found[1].lower()} "),
    (r"(?:[.?]\s++Or|\band/or)\b", " or"),
    # The comma of (12,102) marks no thousands.
    (r"(?:[(\[⟨]|\\\{) ?-?[\d.]++(?:,-?(?!0\d)[\d.]++)++ ?(?:[)\]⟩]|\\\})", _with_spaced_commas),
    (r"\\boxed ([\w.]{1,40}(?<!\.))", r"\\boxed{\1}"),
    (r"\\(?:overline|vec|hat) ?\{ ?([A-Za-z]{1,3}) ?\}", r"\1"),
    (r"(?<=\d)\^\{? *(st|nd|rd|th)\b(?: *\})?", r"\1"),
    (r"\\frac\{d([a-z])\}\{d[a-z]\}(?= ?=)|\b([fghy])'{1,2}(?=\([a-z\d]\) ?=| ?=)", r"\1\2"),
    (r"\bP\([\w ]{1,40}\)(?= ?[=≈])", "P"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\{([^{}]{1,40}?)\\(over|choose)\b([^{}]{1,40})\}", r"\\\2{\1}{\3}"),
    (r"\\over\{", r"\\frac{"),
    (r"\\choose\{", r"\\binom{"),
    (
        r"(?<=[\d.])\\(?:bar|dot|overline) ?(?:\{\d{1,60}\}|\d)(?:\d{0,60}\\dot\{?\d\}?)?",
        _overlined,
    ),
    (r"(?:\d[\u0304\u0305\u0307])++", _overlined),
    (r"(?<=\d\.)\(\d{1,60}\)", _overlined),
    (r"\.(\d{3,40})(?: ?\.\.\.| repeating| recurring)", _trailing_dots),
    (r"(?<=\d) \(?(?:in )?base (\d\d?)\b\)?", r"_\1"),
    (r"(?i)\b([ap])\.m\.", r"\1m"),
    (r"(?i)\b(?:the )?square root of ", r"\\sqrt "),
    (r"(?i)\bnegative (?=\d)|(?<=is )minus (?=\d)", "-"),
    (r"(?<=\d) and a half\b", " 1/2"),
    (r"(?<=\d) and (?=\d\d?/\d\d?\b(?! [a-z]))", " "),
    (r"(?<=[\d)]) squared\b", "^2"),
    (r"(?<=[\d)]) cubed\b", "^3"),
    (r"(?:(?<=\d)|(?<= [b-z])) plus (?=\d)", " + "),
    (r"(?:(?<=\d)|(?<= [b-z])) minus (?=\d)", " - "),
    (r"\b(?:alpha|beta|gamma|theta|phi|omega)\b(?! [a-z]{2})", lambda found: _COMMANDS[found[0]]),
    (r"(?<=\d) (?:times|multiplied by) (?=\d)", " * "),
    (r"(?<=\d) (?:over|divided by) (?=\d)", " / "),
    (r"(?<=[\w)]) (?:equals|is equal to) (?=-?\d)", " = "),
)


def normalize(text: str) -> str:
    """The text without currency signs, emphasis or LaTeX's delimiters, styles and spacing."""
    if len(text) >= MAX_TEXT:
        raise OverLimit
    text = _rewrite(text, _BEFORE_NFKC)
    # By character, since reordering a long run of combining marks takes quadratic time.
    text = text.translate({ord(c): unicodedata.normalize("NFKC", c)[:4] for c in set(text)})
    if len(text) >= 2 * MAX_TEXT:
        raise OverLimit
    return _rewrite(text, _AFTER_NFKC)


def _rewrite(text: str, rules: tuple[Rewrite, ...]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text
