"""A sweep's result as files and as a table of its top cells."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from jaxinterp.cli.common import say, say_table
from jaxinterp.errors import InputError
from jaxinterp.files.output import replacing_files, replacing_folder, write_csv, write_figure
from jaxinterp.plot import heatmap
from jaxinterp.sweeps.graded import UNGRADED

_ATTRIBUTION = {"format": "jaxinterp-attribution", "format_version": 1}


def check_replaceable(store: Path, inputs: str | None = None) -> None:
    """Attribution replaces only an attribution, and only one with the same digest of `inputs`."""
    if not store.exists() or (store.is_dir() and not any(store.iterdir())):
        return
    try:
        attrs = json.loads((store / ".zattrs").read_bytes())
        ours = all(attrs[key] == value for key, value in _ATTRIBUTION.items())
        ours = ours and (inputs is None or attrs.get("inputs", inputs) == inputs)
    except (OSError, ValueError, KeyError, TypeError):
        ours = False
    if not ours:
        raise InputError(f"{store} holds other results, and is unchanged. Choose another --out.")


def write_attribution(result: xr.DataArray, store: Path, inputs: str) -> None:
    check_replaceable(store, inputs)
    data = result.assign_attrs(_ATTRIBUTION).to_dataset(name="result")
    with replacing_folder(store) as scratch:
        data.assign_attrs(_ATTRIBUTION, inputs=inputs).to_zarr(scratch, zarr_format=2)


def cell_table(result: xr.DataArray) -> pd.DataFrame:
    """A row per cell. One NaN among a cell's prompts makes its mean NaN."""
    values = result.astype(float)
    effect = values - values["baseline"]
    count = result.sizes["prompt"]
    spread = effect.std("prompt", skipna=False)
    columns = {
        "mean": values.mean("prompt", skipna=False),
        "effect": effect.mean("prompt", skipna=False),
        "standard_error": spread / np.sqrt(count - 1) if count > 1 else spread * np.nan,
        "nan_prompts": values.isnull().sum("prompt"),
    }
    columns |= {
        f"n_{name}": result[name].sum("prompt") for name in UNGRADED if name in result.coords
    }
    axes = [dim for dim in result.dims if dim != "prompt"]
    table = xr.Dataset(columns).to_dataframe(axes)
    return table[[*columns, *["exact"] * ("exact" in table)]].reset_index()


def present(result: xr.DataArray, out: Path, *, title: str, top: int) -> None:
    """Write the CSV and the heat map of a complete result, and print its strongest cells."""
    if not result.attrs.get("complete", True):
        with xr.open_zarr(out / "sweep.zarr") as stored:
            done = stored["done"].all("prompt").values
        say(
            f"This shard is done. {(~done).sum():,} of {done.size:,} cells are left to the others. "
            "The last to finish writes the CSV and the heat map, as does a run without --shard."
        )
        return
    table = cell_table(result)
    with replacing_files(out) as scratch:
        write_csv(table, scratch / "sweep.csv")
        if "replies" in result.coords:
            replies = result.to_dataframe()[["replies", "statuses"]].explode(
                ["replies", "statuses"]
            )
            write_csv(replies.dropna().reset_index(), scratch / "replies.csv")
        write_figure(heatmap(result, title=title), scratch / "sweep.png")

    axes = [str(dim) for dim in result.dims if dim != "prompt"]
    baseline = np.mean(result["baseline"].values)
    say(f"{title}, {len(table):,} cells on {result.sizes['prompt']:,} prompts")
    say(f"Unedited {result.attrs['metric']}: {baseline:.4g}")
    if "noise" in result.attrs:
        say(f"Rounding noise of one prompt's effect: about {result.attrs['noise']:.1g}")
    if "exact_error" in result.attrs:
        say(
            f"Patched {int(result['exact'].sum()):,} cells alone and the rest in "
            f"{result.attrs['groups']:,} groups. The list is taken to be whole for effects above "
            f"{result.attrs['threshold']:.3g}."
        )
        say(
            "Estimates against the largest exact effects: correlation "
            f"{result.attrs['exact_correlation']:.3f}, error {result.attrs['exact_error']:.0%}"
        )
    say()
    ranked = table.dropna(subset="effect")
    ranked = ranked.sort_values("effect", key=np.abs, ascending=False, kind="stable").head(top)
    flags = ["exact"] * ("exact" in table)
    say_table(
        [*axes, "mean", "effect", "std. error", *flags],
        [
            [row[axis] for axis in axes]
            + [f"{row['mean']:.4g}", f"{row['effect']:+.4g}", f"{row['standard_error']:.2g}"]
            + [row[flag] for flag in flags]
            for row in ranked.to_dict("records")
        ],
    )
    unranked = table.loc[table["effect"].isna(), axes]
    if len(unranked):
        first = ", ".join(f"{axis} {unranked[axis].iloc[0]}" for axis in axes)
        say(f"\nNaN, and so not ranked: {len(unranked):,} of {len(table):,} cells, from {first}.")
        say("Such a cell gave a NaN metric, lies outside the edit, or is one that its layer lacks.")
    say(f"\nWrote sweep.zarr, sweep.csv and sweep.png to {out}")
