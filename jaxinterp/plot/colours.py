"""From values to colours, in the same way for figures and for HTML."""

from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.colors import Colormap, Normalize, to_rgb

from jaxinterp.errors import InputError, suggest


@dataclass(frozen=True)
class ColourScale:
    colours: Colormap
    norm: Normalize
    centre: float  # the value that counts as no effect

    def colour(self, values: np.ndarray) -> np.ndarray:
        """RGBA along a new last axis. NaN and infinity are grey."""
        return self.colours(self.norm(np.ma.masked_invalid(values)))


def scale_for(
    values: np.ndarray, center: float | None, cmap: str | Colormap | None, vmax: float | None
) -> ColourScale:
    """Symmetric about `center`. With none it is about 0, or from 0 if no value is negative."""
    for name, given in (("center", center), ("vmax", vmax)):
        array = np.asarray(given)
        is_number = array.ndim == 0 and array.dtype.kind in "iuf"
        if given is not None and not (is_number and np.isfinite(given)):
            raise InputError(f"{name} is {given!r:.80}. Give a finite number, or leave it out.")
    finite = values[np.isfinite(values)]
    centre = 0.0 if center is None else float(center)
    reach = float(np.abs(finite - centre).max(initial=0)) or 1.0
    if vmax is not None:
        reach = float(vmax) - centre
    if reach <= 0:
        raise InputError(
            f"vmax is {vmax}, which is not above the scale's centre, {centre:.4g}. Give the value "
            "at the top of the scale, or set center= too."
        )
    signed = center is not None or bool((finite < 0).any())
    if cmap is None:
        cmap = "RdBu_r" if signed else "Reds"
    if not isinstance(cmap, Colormap):
        if not isinstance(cmap, str) or cmap not in matplotlib.colormaps:
            raise InputError(f"Unknown cmap {cmap!r:.80}. {suggest(cmap, matplotlib.colormaps)}")
        cmap = matplotlib.colormaps[cmap]
    norm = Normalize(centre - reach if signed else 0, centre + reach)
    return ColourScale(cmap.with_extremes(bad="0.6"), norm, centre)


def ink(background: np.ndarray) -> str:
    """The colour of text that can be read on an RGBA background."""
    luminance = np.dot(to_rgb(tuple(background)), (0.299, 0.587, 0.114))
    return "black" if luminance > 0.5 else "white"
