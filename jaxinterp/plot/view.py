"""The HTML that a view returns: it holds its own style and script, and loads nothing."""

import functools
from os import PathLike
from typing import Any

import jinja2
from matplotlib.colors import to_hex

from jaxinterp.files.owned import VIEW_OPENING, save_over_own
from jaxinterp.plot.colours import ink
from jaxinterp.plot.tokens import visible


class View:
    """HTML that a notebook shows when it ends a cell. `save` writes it as a page."""

    def __init__(self, template: str, title: str | None, **content: Any) -> None:
        self._title = title
        self._html = _templates().get_template(template).render(title=title, **content)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file, which opens in a browser with no network. It replaces only a view."""
        page = _templates().get_template("page.html")
        save_over_own(path, page.render(title=self._title, view=self._html), VIEW_OPENING, "View")

    def _repr_html_(self) -> str:
        return self._html

    def __repr__(self) -> str:
        return "<HTML view: show it in a notebook, or call .save(path)>"


@functools.cache
def _templates() -> jinja2.Environment:
    """Every value is escaped, and none is ever put inside a script or a style element."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxinterp.plot"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(visible=visible, hex=to_hex, ink=ink)
    return environment
