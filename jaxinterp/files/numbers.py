"""A column's numbers, where `1.250` and `1,250` depend on the language of the spreadsheet."""

import re

from jaxinterp.files.tables import Row

# One numeral, with any sign, currency, exponent or unit. Brackets would make it a tuple.
_NUMERAL = re.compile(r"([^\d([{]*)(\d(?:[\d.,]*\d)?)((?:[eE][-+]?\d+)?\D*)")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)\s(?=\d{3}(?!\d))")
# A spreadsheet exports a long number as it shows it, with six digits.
_SHORTENED = re.compile(r"\s*-?\d[.,]\d{5}E\+\d\d\s*")
_EITHER_MARK = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_COMMA = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+),\d+")
_DECIMAL_POINT = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)\.\d+")


def with_decimal_points(rows: list[Row], column: str) -> list[str]:
    """The text of a column, with a point as the decimal mark. An ambiguous number is refused."""
    texts = [row.text(column) for row in rows]
    if not rows[0].delimiter:
        return texts
    matches = [_NUMERAL.fullmatch(_THOUSANDS_SPACE.sub("", text)) for text in texts]
    clear = [match[2] for match in matches if match and not _EITHER_MARK.fullmatch(match[2])]
    # A spreadsheet writes semicolons where the comma is the decimal mark.
    has_semicolons = rows[0].delimiter == ";"
    has_commas = has_semicolons and any(map(_DECIMAL_COMMA.fullmatch, clear))
    has_points = not has_semicolons or any(map(_DECIMAL_POINT.fullmatch, clear))
    for index, (row, match) in enumerate(zip(rows, matches, strict=True)):
        if match is None or match[2].isdigit():
            continue
        before, numeral, after = match.groups()
        as_decimal = numeral.replace(".", "").replace(",", ".")
        if _SHORTENED.fullmatch(match[0]):
            raise row.error(
                f"{match[0]} is how a spreadsheet shortens a long number. Write all its digits in "
                "a column formatted as text, or use a small e if it is exact."
            )
        if has_commas and _DECIMAL_COMMA.fullmatch(numeral):
            texts[index] = before + as_decimal + after
        elif has_commas:
            raise row.error(
                f"{numeral} is unclear, since other rows have a decimal comma. Write it like "
                "1250,5, with no other mark."
            )
        elif _EITHER_MARK.fullmatch(numeral):
            if not has_points:
                raise row.error(
                    f"{numeral} is unclear, since a file with semicolons may use either mark for "
                    f"decimals. Write {re.sub('[.,]', '', numeral)}, or {numeral}0 for a decimal."
                )
        elif _DECIMAL_COMMA.fullmatch(numeral):
            raise row.error(
                f"{numeral} could be one number or a list of two. Write {as_decimal} or "
                f"{numeral.replace(',', ', ')}."
            )
    return texts
