"""How a model describes itself in a terminal and in a notebook."""

import html
from collections import Counter
from collections.abc import Sequence

import jax

from jaxinterp.errors import size_text
from jaxinterp.nn.attaching import summary
from jaxinterp.nn.attention import Attention
from jaxinterp.nn.block import Block
from jaxinterp.nn.heads import MixerOfHeads
from jaxinterp.nn.outline import outline
from jaxinterp.nn.site import sites_in
from jaxinterp.nn.spec import Spec

Facts = list[tuple[str, str]]


def as_text(name: str, facts: Facts) -> str:
    return f"Model {name}".rstrip() + "".join(f"\n  {key:<11}{value}" for key, value in facts)


def as_html(name: str, facts: Facts) -> str:
    cell = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {cell}>{key}</th><td {cell}>{html.escape(value)}</td></tr>"
        for key, value in facts
    )
    return f"<table><caption {cell}><b>Model</b> {html.escape(name)}</caption>{rows}</table>"


def facts(
    spec: Spec,
    weights: Sequence[jax.Array],
    mixed: bool,
    mesh: jax.sharding.Mesh | None,
    has_tokenizer: bool,
) -> Facts:
    """From shapes only: the weights may be on other hosts, or be tracers."""
    declared = outline(spec)
    count, n_bytes = sum(w.size for w in weights), sum(w.size * w.dtype.itemsize for w in weights)
    types = " and ".join(sorted({weight.dtype.name for weight in weights}))
    if mixed:
        types += " (mixed precision)"
    vocab = str(spec.vocab) + ("" if has_tokenizer else " (no tokenizer: give token ids)")
    blocks = " / ".join(dict.fromkeys(declared.by_layer(lambda block: block.summary)))
    rows = [
        ("family", f"{spec.family}: {blocks or 'your own module'}"),
        ("weights", f"{count:,} in {types}, {size_text(n_bytes)}"),
        ("layer", str(spec.layers)),
    ]
    if spec.wrapped is None:
        rows += [
            ("embed", str(spec.width)),
            ("head", _with_layers(declared.by_layer(_heads))),
            ("neuron", _with_layers(declared.by_layer(_neurons))),
            ("position", f"up to {spec.context}"),
        ]
    else:
        rows.append(("sites", ", ".join(dict.fromkeys(site.name for site in spec.wrapped.sites))))
    rows.append(("vocab", vocab))
    for name, coding in {each.name: each for each in spec.dictionaries}.items():
        layers = ", ".join(map(str, declared.site(name).stages))
        rows.append(("dictionary", f"{name!r}: {summary(coding)} of layer {layers}"))
    if mesh is not None:
        rows.append(("mesh", ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())))
    return rows


def _heads(block: Block) -> str:
    mixer = block.mixer
    if not isinstance(mixer, MixerOfHeads):
        return f"none ({mixer.summary})"
    counts = mixer.counts
    text = f"{counts.z} of head_dim {dict(mixer.z.sizes)['head_dim']}"
    if counts.k != counts.z:
        shared = "keys and values" if counts.q == counts.z else "queries and keys"
        text += f", sharing {counts.k} for {shared}"
    return text if isinstance(mixer, Attention) else f"{text} ({mixer.summary})"


def _neurons(block: Block) -> str:
    sizes = next((dict(site.sizes) for site in sites_in(block.mlp) if site.name == "mlp_post"), {})
    each = " per expert" if "expert" in sizes else ""
    return f"{sizes.get('neuron', 'none')}{each} ({block.mlp.summary})"


def _with_layers(texts: list[str]) -> str:
    """Join each layer's text, saying which layers have each but the most common."""
    (usual, _), *others = Counter(texts).most_common()
    parts = []
    for text, count in others:
        layers = ", ".join(str(layer) for layer, each in enumerate(texts) if each == text)
        parts.append(f"{text} in layer{'s' * (count > 1)} {layers}")
    return "; ".join([*parts, f"{usual} in the others"]) if parts else usual
