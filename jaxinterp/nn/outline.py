"""What a model's modules declare: their sites, and what running them costs.

It is read off a copy of the model that has shapes in place of weights, so planning needs no device.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from jaxinterp.errors import InputError, suggest
from jaxinterp.interventions import sites
from jaxinterp.nn import shortcuts
from jaxinterp.nn.block import Block, block_settings, block_shapes
from jaxinterp.nn.ends import Embedding, FinalNorm
from jaxinterp.nn.heads import MixerOfHeads
from jaxinterp.nn.layout import SiteLayout
from jaxinterp.nn.site import Site, sites_in
from jaxinterp.nn.spec import Shapes, Spec, dictionary_shapes, outer_shapes
from jaxinterp.nn.wrapped import OUTPUT

Fact = TypeVar("Fact")


class Outline:
    """Every site of a model by name, and each layer's costs. `outline` makes and caches it."""

    def __init__(self, spec: Spec, blocks: list[Block], by_stage: dict[int, list[Site]]) -> None:
        self.spec = spec
        self.blocks = blocks  # one for each layer. Equal layers share one.
        self.distinct_blocks = list({id(block): block for block in blocks}.values())
        declared: dict[str, dict[int, Site]] = defaultdict(dict)
        for stage, stage_sites in by_stage.items():
            for site in stage_sites:
                declared[site.name][stage] = site
        self.sites = {
            name: SiteLayout(name, each, has_layers=min(each) in range(spec.layers))
            for name, each in declared.items()
        }
        self.output_site = by_stage[spec.layers][0].name  # what the unembedding reads
        self.dictionary_sites = {each.name for each in spec.dictionaries}
        self.sparse_sites = {
            site.name for each in by_stage.values() for site in each if site.is_sparse
        }
        # The sites of every block that cost nothing to record, since it computes them anyway.
        self.free_sites = {
            name
            for name, layout in self.sites.items()
            if blocks and len(declared[name]) == spec.layers and layout.has_layers
            if name not in {*self.sparse_sites, "head_out"} and not layout.has_keys
        }
        self.is_continuous = all(block.mlp.IS_CONTINUOUS for block in blocks)
        # About what it costs that one token may read another, in the dearest layer.
        self.pair_flops = max((block.mixer.pair_flops for block in blocks), default=0)
        # How many numbers later tokens read of one token, in all layers.
        self.past_entries = sum(block.mixer.past_entries for block in blocks)
        # The planner asks these many times over, and walking a Flax module is slow.
        self.entries = functools.cache(self._entries)
        self._temporaries = functools.cache(self._temporaries_of)

    def site(self, name: str) -> SiteLayout:
        """Look a site up, or refuse it with the reason why this model lacks it."""
        if name in self.sites:
            return self.sites[name]
        if name in sites.WHY_ABSENT and self.blocks:
            raise InputError(f"{self.spec.family} {sites.WHY_ABSENT[name]}")
        if not self.blocks:
            declared = [each for each in self.sites if each != OUTPUT]
            raise InputError(f"Your module declares no site {name!r}. {suggest(name, declared)}")
        raise InputError(
            f"This model has no site or dictionary named {name!r}. {suggest(name, self.sites)} "
            "For a dictionary's site, use the model that model.attach returns."
        )

    def require_parts(self, tool: str, *, heads: bool = False, neurons: bool = False) -> None:
        """Refuse a tool that takes blocks apart, if some layer lacks the parts that it needs."""
        if not self.blocks:
            raise InputError(
                f"{tool} needs to know how a model is wired, and ji.wrap does not. Use ji.sweep, "
                "ji.attribute or model.record, or a model from ji.load."
            )
        for layer, block in enumerate(self.blocks):
            for needed, sublayer, has_parts in (
                (heads, block.mixer, isinstance(block.mixer, MixerOfHeads)),
                (neurons, block.mlp, block.has_neurons),
            ):
                if needed and not has_parts:
                    raise InputError(
                        f"{tool} cannot take layer {layer} apart, which has {sublayer.summary}. "
                        "Use ji.sweep or ji.attribute there."
                    )

    def by_layer(self, fact: Callable[[Block], Fact]) -> list[Fact]:
        """Work something out for each layer, and only once for equal ones."""
        facts = {id(block): fact(block) for block in self.distinct_blocks}
        return [facts[id(block)] for block in self.blocks]

    @functools.cached_property
    def layer_flops(self) -> Float[np.ndarray, " layer"]:
        """One token's matrix FLOPs in each block."""
        return np.array(self.by_layer(shortcuts.token_flops), float)

    @functools.cached_property
    def weights_per_used(self) -> float:
        """How many weights the blocks hold for each that one token uses."""
        return 1 + sum(block.mlp.unused_flops for block in self.blocks) / self.layer_flops.sum()

    @functools.cached_property
    def difference_form_points(self) -> list[tuple[str, ...]]:
        return self.by_layer(shortcuts.difference_form_points)

    def stage_bytes(self, itemsize: int, slots: int, keys: int, tapped: Collection[str]) -> int:
        """Estimate one prompt's temporaries in the largest stage, with some sites tapped."""
        sizes = zip(self.distinct_blocks, self._temporaries(frozenset(tapped)), strict=True)
        return max(
            slots * itemsize * entries + block.mixer.pair_bytes(slots, keys, tapped)
            for block, entries in sizes
        )

    def _entries(self, point: str, keys: int) -> int:
        """The most numbers that one token has at a point, when it attends to so many keys."""
        if point in self.sites:
            shapes = (site.sizes for site in self.sites[point].by_stage.values())
            return max(math.prod(size or keys for _, size in sizes) for sizes in shapes)
        every = (linear for block in self.distinct_blocks for linear in shortcuts.linears(block))
        # Any other point is a matrix's product, or a dictionary's scale for the token.
        return max((each.kernel.shape[1] for each in every if each.point == point), default=1)

    def _temporaries_of(self, tapped: frozenset[str]) -> list[int]:
        """How many numbers each distinct block holds for one token."""
        # A tapped dictionary holds its features before and after their activation and edits.
        features = sum(self.entries(site, 0) for site in self.dictionary_sites & tapped)
        return [
            4 * (self.spec.width + features)
            + block.mixer.temporaries(tapped)
            + block.mlp.temporaries(tapped)
            for block in self.distinct_blocks
        ]


class _WrappedOutline(Outline):
    """That of a user's own module, which has sites but no blocks."""

    def __init__(self, spec: Spec) -> None:
        by_stage = defaultdict(list, {spec.layers: [Site(OUTPUT, vocab=spec.vocab)]})
        for name, layer, sizes in spec.wrapped.sites:
            by_stage[-1 if layer is None else layer].append(Site(name, **dict(sizes)))
        super().__init__(spec, [], by_stage)
        weights = sum(each.size for each in spec.wrapped.shapes)
        self.layer_flops = np.full(spec.layers, 2.0 * max(weights, 1) / spec.layers)

    def stage_bytes(self, itemsize: int, slots: int, keys: int, tapped: Collection[str]) -> int:
        """It has one stage. A tapped site is held in the padded layout too, before and after."""
        length = min(keys - slots or slots, self.spec.context)
        padded = sum(len(self.sites[s].stages) * self.entries(s, length) for s in {*tapped, OUTPUT})
        return slots * (2 * self.spec.wrapped.token_bytes(length) + 2 * itemsize * padded)


@functools.lru_cache(maxsize=64)
def outline(spec: Spec) -> Outline:
    if spec.wrapped is not None:
        return _WrappedOutline(spec)

    def abstract(shapes: Shapes) -> Any:
        return {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}

    built: dict[Any, tuple[Block, list[Site]]] = {}
    outer, blocks = abstract(outer_shapes(spec)), []
    by_stage = {-1: sites_in(Embedding(spec, False, outer))}
    for layer in range(spec.layers):
        if (settings := block_settings(spec, layer)) not in built:
            weights = abstract(block_shapes(spec, layer) | dictionary_shapes(settings[0]))
            block = Block(*settings, weights)
            built[settings] = block, sites_in(block)
        block, by_stage[layer] = built[settings]
        blocks.append(block)
    by_stage[spec.layers] = sites_in(FinalNorm(spec, outer))
    return Outline(spec, blocks, by_stage)
