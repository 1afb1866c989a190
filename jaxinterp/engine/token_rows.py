"""Record some texts of a corpus as one row for each selected token, with no padding."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxinterp.engine import recording, steady
from jaxinterp.engine.binding import bind_all
from jaxinterp.engine.jobs import Chunk, Job, MemoryNeed
from jaxinterp.engine.streaming import Part
from jaxinterp.interventions.edits import Edit
from jaxinterp.interventions.selections import Selection
from jaxinterp.loading.tokens import Codec
from jaxinterp.nn.network import Network
from jaxinterp.nn.sharding import to_host
from jaxinterp.resolve.origins import Origin
from jaxinterp.resolve.regions import Region
from jaxinterp.resolve.requests import Request

PIECE_BYTES = 2**26  # so many bytes of values are held before they are written

Rows = Int[np.ndarray, " prompt"]  # indices into a part's batch, in rising order


class TokenRecorder:
    """A selection and edits, checked against one part of the texts."""

    def __init__(
        self, network: Network, codec: Codec, part: Part, where: Selection, edits: Sequence[Edit]
    ) -> None:
        self.network, self.part = network, part
        self.region = region = Region(where, network.spec, part.batch).require_any()
        bound = bind_all(network, codec, part.batch, edits)
        # Noise is drawn by a text's number in the corpus, whichever part the text falls in.
        self.edits = replace(bound, edits=[replace(e, rows=part.numbers) for e in bound.edits])
        self.origins = {s: Origin(s, region, False) for s in region.sites if region.stages[s]}
        self.is_kept = np.any([region.columns(site)[:, :-1] for site in self.origins], 0)
        self.dtype = np.dtype("<f8" if network.dtype == np.float64 else "<f4")

    def describe_sites(self) -> list[dict[str, Any]]:
        """List each site's type, axes and coordinates, as a store's manifest has them."""
        described = []
        for site, origin in self.origins.items():
            layers = ["layer"] if self.region.layout(site).has_layers else []
            indices = {
                a: origin.indices(a).tolist() for a in (*layers, *self.region.features(site))
            }
            axes = [axis for axis in indices if axis in origin.axes]
            labels = {axis: given if axis in axes else given[0] for axis, given in indices.items()}
            described.append(
                {"name": site, "dtype": self.dtype.str, "axes": axes, "coordinates": labels}
            )
        return described

    def pieces(self, rows: Rows) -> list[Rows]:
        """Split rows into runs whose values take at most `PIECE_BYTES` and one more text."""
        token_bytes = self.dtype.itemsize * sum(map(math.prod, self._shapes().values()))
        sizes = self.is_kept[rows].sum(1) * token_bytes
        piece_of_row = (sizes.cumsum() - sizes) // PIECE_BYTES
        return np.split(rows, np.flatnonzero(np.diff(piece_of_row)) + 1)

    def record(self, job: Job, rows: Rows, share: float) -> dict[str, np.ndarray]:
        """Give the sites' values [token, ...] and the tokens' coordinates, in the texts' order."""
        batch = self.part.batch
        in_rows, columns = np.nonzero(self.is_kept[rows])
        token_rows, shapes = rows[in_rows], self._shapes()
        values = {site: np.empty((len(columns), *shapes[site]), self.dtype) for site in shapes}
        # Chunks and lengths are rounded up, or a long corpus would compile ever more programs.
        with steady.steady_shapes():
            for chunk, by_site in job.map(batch.lengths, self._need, self._read, share, rows):
                places = np.flatnonzero(np.isin(token_rows, chunk.real_rows))
                for site, read in by_site.items():
                    values[site][places] = read.reshape(len(places), *shapes[site])
        return values | {
            "prompt": self.part.numbers[token_rows],
            "position": batch.positions[token_rows, columns],
            "token_id": batch.tokens[token_rows, columns],
        }

    def _shapes(self) -> dict[str, list[int]]:
        return {
            site["name"]: [len(site["coordinates"][axis]) for axis in site["axes"]]
            for site in self.describe_sites()
        }

    def _stages(self, site: str) -> list[int]:
        """List a site's stages in the order of its `layer` axis."""
        if self.region.layout(site).has_layers:
            return self.origins[site].indices("layer").tolist()
        return self.region.stages[site]

    def _requests(self, rows: np.ndarray, length: int) -> dict[str, Request]:
        last = np.arange(self.part.batch.width - length, self.part.batch.width)
        columns, region = np.where(self.is_kept[rows][:, last], last, -1), self.region.take(rows)
        return {s: Request(sorted(set(self._stages(s))), columns, region) for s in self.origins}

    def _need(self, length: int) -> MemoryNeed:
        requests = self._requests(np.arange(1), length)
        need = recording.pass_need(self.network, self.part.batch, self.edits, requests, length)
        return replace(need, flops=0)  # so that the job pads a chunk to a common size

    def _read(self, chunk: Chunk) -> dict[str, np.ndarray]:
        """Run a chunk, and give each site's [token, layer, ...], which is NaN where unselected."""
        rows = np.pad(np.sort(chunk.real_rows), (0, len(chunk.rows) - chunk.real), "edge")
        if not self.is_kept[rows].any():
            return {}
        batch, requests = self.part.batch.take(rows), self._requests(rows, chunk.length)
        activations = recording.read(self.network, batch, self.edits.take(rows), requests)
        by_site = {}
        for site, request in requests.items():
            is_token = (request.columns >= 0) & (np.arange(len(rows)) < chunk.real)[:, None]
            layers = []
            for stage in self._stages(site):
                read = to_host(self.network.mesh, activations[site, stage])
                is_selected = np.broadcast_to(request.selected_entries(site, stage), read.shape)
                kept = read[is_token].astype(self.dtype, copy=False)
                layers.append(np.where(is_selected[is_token], kept, np.nan))
            by_site[site] = np.stack(layers, 1)
        return by_site
