"""Reports: one self-contained HTML page of text, tables and figures."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import jinja2
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from jaxinterp.files.output import write_atomic

_DPI = 110


@dataclass(frozen=True)
class VerdictCell:
    """A table cell with a coloured word over its evidence."""

    word: str
    evidence: str = ""


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | VerdictCell]]
    caption: str = ""


@dataclass(frozen=True)
class Picture:
    name: str  # of its file, without a suffix
    figure: Figure
    caption: str


Part = str | Table | Picture  # a string is a paragraph
Parts = Iterator[Part]


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[Part]


def write_report(out: Path, title: str, lead: str, sections: Sequence[Section]) -> None:
    """Write `report.html`, and each picture to `figures/` as well. All text stays text."""
    images = {}
    for part in (part for section in sections for part in section.parts):
        if isinstance(part, Picture):
            buffer = io.BytesIO()
            part.figure.set_dpi(_DPI)
            # Not savefig, which draws a figure with a layout engine twice.
            FigureCanvasAgg(part.figure).print_png(buffer)
            write_atomic(out / "figures" / f"{part.name}.png", buffer.getvalue())
            images[part.name] = base64.b64encode(buffer.getvalue()).decode()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.tests["table"] = lambda part: isinstance(part, Table)
    template = resources.files(__name__).joinpath("page.html").read_text(encoding="utf-8")
    page = environment.from_string(template)
    html = page.render(title=title, lead=lead, sections=sections, images=images)
    write_atomic(out / "report.html", html)
