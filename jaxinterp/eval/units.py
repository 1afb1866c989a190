"""The units that the grader can tell apart. It converts none of them."""

import re

_SPELLINGS = """
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre
  | in inch inches | ft foot feet | yd yard | mi mile
  | mg milligram | g gram | kg kilogram | lb pound | oz ounce | ton tonne
  | ml mL milliliter millilitre | L l liter litre | gal gallon
  | ms millisecond | s sec second | min minute | h hr hour | day | week | month | yr year
  | ° deg degree | rad radian | % percent | dollar usd | cent | euro eur | am | pm
  | N newton | J joule | W watt | V volt | K kelvin | Hz hertz | mol mole | mph | kph
"""
_UNITS = {name: names.split()[0] for names in _SPELLINGS.split("|") for name in names.split()}
_POWERS = {"square": "2", "sq": "2", "squared": "2", "cubic": "3", "cubed": "3"}
_RATES = {"mph": "mi/h", "kph": "km/h"}


def unit_named(word: str) -> str | None:
    """The usual symbol of the unit that a word names, if it names one."""
    if len(word) <= 2:
        return _UNITS.get(word) or (word.lower() if word in ("AM", "PM") else None)
    return _UNITS.get(word.lower()) or _UNITS.get(word.lower().removesuffix("s"))


def unit_at_start(text: str) -> str | None:
    """The unit that opens a text: "cm2" for both "cm^2" and "square centimeters"."""
    found = re.match(
        r" *(?:(square|sq|cubic)\.? +)?([A-Za-z]+|[°%])(?: *\^\{?(\d)| (squared|cubed))?"
        r"(?:(?: */ *| per )([A-Za-z]+))?",
        text,
    )
    # "5 in total" has no inches.
    if found is None or re.match(r" *in +\w", text) or (unit := unit_named(found[2])) is None:
        return None
    unit = _RATES.get(unit, unit) + (found[3] or _POWERS.get(found[1] or found[4], ""))
    return f"{unit}/{unit_named(found[5])}" if found[5] and unit_named(found[5]) else unit


def units_differ(a: str | None, b: str | None) -> bool:
    """Whether both are given and disagree. "5 dollars a day" may leave out its "a day"."""
    if a is None or b is None:
        return False
    return a != b if "/" in a and "/" in b else a.partition("/")[0] != b.partition("/")[0]
