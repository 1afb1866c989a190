"""The model as users hold it: a Flax module that runs, records and generates under edits."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int

from jaxinterp.engine import recording
from jaxinterp.engine.binding import BoundEdits, bind_all
from jaxinterp.engine.continuations import (
    Continuation,
    Endings,
    GenerationOptions,
    continue_prompts,
)
from jaxinterp.engine.corpus import record_corpus
from jaxinterp.engine.derivatives import site_gradients
from jaxinterp.errors import InputError
from jaxinterp.interventions import sites
from jaxinterp.interventions.arrays import NamedArray
from jaxinterp.interventions.edits import Edit, NestedEdits, as_edits
from jaxinterp.interventions.prompts import Batch, Prompts, PromptsLike, as_prompts
from jaxinterp.interventions.selections import Selection, as_selection
from jaxinterp.loading import saving
from jaxinterp.loading.chat import chat_texts
from jaxinterp.loading.networks import load_model, random_network
from jaxinterp.loading.tokens import Codec
from jaxinterp.loading.traces import join_replies
from jaxinterp.metrics import MetricLike
from jaxinterp.model import display, hooks
from jaxinterp.nn import attaching, named_weights
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.nn.sharding import make_mesh
from jaxinterp.nn.spec import Spec
from jaxinterp.nn.wrapped import UserModule
from jaxinterp.resolve.labelled import with_labels
from jaxinterp.resolve.regions import Region
from jaxinterp.storage.identity import digest

Edits = Edit | Sequence[Edit]


class Model(nnx.Module):
    """A language model, made by `load`: a pytree of its weights, which running never changes.

    Prompts are a string, a list of strings, a list of token-id lists, or `Prompts`. Batches are
    padded on the left, so index -1 of `position` is every prompt's last token. Padding reads 0.
    """

    def __init__(
        self,
        network: Network,
        tokenizer: Any = None,
        name: str = "",
        *,
        end_ids: Sequence[int] = (),
        config: Mapping[str, Any] | None = None,
    ) -> None:
        """`end_ids` end a generated text, beside the tokenizer's EOS. `config` is for `save`."""
        self.spec: Spec = nnx.static(network.spec)
        self.mesh: Mesh | None = nnx.static(network.mesh)
        self.mixed = network.mixed
        self.tokenizer = nnx.static(tokenizer)
        self.name: str = nnx.static(name)
        self._end_ids: tuple[int, ...] = nnx.static(tuple(end_ids))
        self._config: str = nnx.static(json.dumps(config))  # as text, which can be hashed
        self.transformer = network.unpack()

    @property
    def network(self) -> Network:
        """The weights as plain arrays, for the engine. Not part of the public interface."""
        network = Network.of(self.transformer, self.spec, self.mesh, self.mixed)
        if network.spec.wrapped is None:
            return network
        return replace(network, spec=replace(network.spec, wrapped=with_code(network.spec.wrapped)))

    def __call__(
        self, token_ids: Int[ArrayLike, "prompt position"]
    ) -> Float[Array, "prompt position vocab"]:
        """The logits of prompts of one length, as a plain array. It works under `jax.jit`.

        A traced token id cannot be refused, so one that is out of range gives its prompt NaN.
        """
        traced = isinstance(token_ids, jax.core.Tracer)
        if not traced:
            rows = np.asarray(token_ids, object)
            if rows.ndim != 2 or any(isinstance(item, str) for item in rows.flat):
                raise InputError(
                    f"Call the model on token ids [prompt, position], not {token_ids!r:.80}. "
                    "For text or prompts of unequal length, use model.run."
                )
            if (codec(self).batch(rows.tolist()).lengths < rows.shape[1]).any():
                raise InputError("These token ids are padded. Use model.run, which allows for it.")
        tokens = jnp.asarray(token_ids)
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise InputError(f"Token ids are integers [prompt, position], not {tokens.aval}.")
        codec(self).check_context(0, tokens.shape[1], 0)
        logits = self.transformer(tokens)
        if not traced:
            return logits
        in_range = ((tokens >= 0) & (tokens < self.spec.vocab)).all(1)
        return jnp.where(in_range[:, None, None], logits, jnp.nan)

    def tokenize(self, prompts: PromptsLike, *, bos: bool | None = None) -> list[list[int]]:
        """The token ids that the model would run for each prompt."""
        batch = codec(self).batch(prompts, bos)
        return [batch.ids(row) for row in range(len(batch))]

    def run(self, prompts: PromptsLike, *edits: Edits, bos: bool | None = None) -> NamedArray:
        """The logits (prompt, position, vocab), after the edits in order."""
        return recording.logits(*self._bind(prompts, edits, bos))

    def record(
        self,
        prompts: PromptsLike | Iterable[str] | Iterable[Sequence[int]],
        where: Selection,
        *edits: Edits,
        bos: bool | None = None,
        labelled: bool = False,
        store: str | PathLike[str] | None = None,
        truncate: bool | int = False,
    ) -> Any:
        """The selection's values as a NamedArray, or a dict of them if it spans several sites.

        An axis selected by one index is dropped, and a list keeps its order. Of a masked or
        combined selection you get the layers, heads and neurons that it touches, and 0 outside it.

        `labelled` gives an xarray.DataArray instead, with the model's indices and a `token`
        coordinate. It is NaN at padding and outside the selection.

        With `store`, a folder, the prompts may be any iterable and the values go to disk. The
        result is a lazy xarray.DataArray over `token`, with no padding and the coordinates
        `prompt`, `position` and `text`. The same call resumes it. `truncate=128` keeps each text's
        first 128 tokens, and `truncate=True` as many as the model's context holds.
        """
        if store is not None:
            given = prompts, as_selection(where), as_edits(edits)
            return record_corpus(
                self.network, codec(self), *given, store=store, truncate=truncate, bos=bos
            )
        if truncate is not False:
            raise InputError("truncate= cuts the texts of a stored recording. Give store= too.")
        return self._presented(self._record(prompts, where, edits, bos, average=False), labelled)

    def record_mean(
        self,
        prompts: PromptsLike,
        where: Selection,
        *edits: Edits,
        bos: bool | None = None,
        labelled: bool = False,
    ) -> Any:
        """`record`, averaged over the prompts as they run. Padding does not count."""
        return self._presented(self._record(prompts, where, edits, bos, average=True), labelled)

    def grad(
        self,
        prompts: PromptsLike,
        where: Selection,
        *edits: Edits,
        metric: MetricLike,
        bos: bool | None = None,
        labelled: bool = False,
    ) -> Any:
        """The gradient of each prompt's metric at the values that `record` gives, in their shape.

        It is taken after the edits, so at an edited site it is that of the edited value.
        """
        given = as_prompts(prompts, bos), as_selection(where), edits, metric
        by_site = self._presented(site_gradients(self.network, codec(self), *given), labelled)
        return by_site if len(given[1].sites) > 1 else next(iter(by_site.values()))

    def generate(
        self,
        prompts: PromptsLike,
        *edits: Edits,
        max_tokens: int = 16,
        temperature: float = 0.0,
        seed: int = 0,
        stop: str | Sequence[str] | None = None,
        bos: bool | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        record: Selection | None = None,
        labelled: bool = False,
    ) -> Any:
        """Generate a continuation of each prompt: text for text, and token ids for token ids.

        It is greedy, or sampled from `seed` if `temperature` is above 0: among the `top_k`
        likeliest tokens, and the fewest of those whose probabilities reach `top_p`. It ends before
        an end-of-text token or a `stop` string. An edit with no position reaches the new tokens
        too. Source and reference prompts have no values for those, so give such an edit a position,
        or `position="prompt"`.

        With `record`, it gives `texts, values`: what `Model.record` finds in the finished texts
        under the edits. Positions are the prompt's, and "generated" is the new tokens, the first at
        index 0. After a text's end they read 0, or NaN if `labelled`.
        """
        if labelled and record is None:
            raise InputError("labelled=True labels a recording. Say what to record, with record=.")
        where = None if record is None else as_selection(record)
        prompts = as_prompts(prompts, bos)
        options = GenerationOptions(max_tokens, temperature, seed, stop, top_k, top_p)
        results, values = continue_prompts(
            self.network,
            endings_of(self, prompts, options),
            prompts,
            as_edits(edits),
            options,
            where,
        )
        if broken := [row for row, continuation in enumerate(results) if not continuation.finite]:
            raise InputError(
                f"The logits after prompt {broken[0]} are not finite, so no token can be chosen. "
                'Look for an edit that gives NaN or overflows, or load with dtype="float32".'
            )
        texts = [continuation.output for continuation in results]
        if where is None:
            return texts
        by_site = self._presented(values, labelled)
        return texts, by_site if len(where.sites) > 1 else next(iter(by_site.values()))

    def run_with_cache(self, prompts: PromptsLike, names_filter: Any = None) -> tuple[Any, Any]:
        """Logits and a dict of activations, with TransformerLens's names and shapes."""
        return hooks.run_with_cache(self.network, codec(self).batch(prompts), names_filter)

    def run_with_hooks(
        self,
        prompts: PromptsLike,
        fwd_hooks: Sequence[tuple[Any, Callable[..., Any]]] = (),
        **unsupported: Any,
    ) -> Any:
        """Logits after hooks `fn(value, hook)`, with TransformerLens's names and shapes."""
        hooks.refuse(unsupported)
        return hooks.run_with_hooks(self.network, codec(self).batch(prompts), fwd_hooks)

    def randomized(self, seed: int = 0) -> "Model":
        """An untrained model of the same shape, for use as a control."""
        outline(self.spec).require_parts("model.randomized")
        dtype = self.network.dtype_name
        network = random_network(self.spec.for_layer(None), seed=seed, dtype=dtype, mesh=self.mesh)
        network = attaching.with_dictionaries_of(network, self.network)
        return self._with_network(network, "untrained")

    def attach(self, dictionary: attaching.Dictionary, name: str = sites.FEATURES) -> "Model":
        """A new model that has the dictionary's features as the site `name`, and the same logits.

        An edit there adds the change in the features, times the decoder, to what the dictionary
        writes. Dictionaries of one size and site may share a name, each in its own layer.
        """
        return self._with_network(attaching.attached(self.network, dictionary, name, self.name))

    def weight(self, name: str, layer: int | None = None) -> NamedArray:
        """A weight by its TransformerLens name, such as "W_out", in at least float32.

        Without `layer`, a weight of the blocks has a `layer` axis, unless the layers differ in it.
        """
        return named_weights.weight(self.network, name, layer)

    def with_weight(self, name: str, value: NamedArray, layer: int | None = None) -> "Model":
        """A new model in which `weight(name, layer)` is `value`. It shares the other weights.

        Only the weight that is named changes, so a new "W_E" or "W_U" unties tied embeddings.
        """
        network = named_weights.with_weight(self.network, name, value, layer)
        return self._with_network(network, "edited")

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a folder in Hugging Face format, which `load` and transformers read.

        The folder must be new or empty, or hold an earlier save and nothing else. Dictionaries
        are no part of that format, and are left out.
        """
        outline(self.spec).require_parts("model.save")
        if (config := json.loads(self._config)) is None:
            raise InputError("This model has no config.json to save. Get it from ji.load.")
        network = self.network.without_dictionaries()
        saving.save(folder, network, config, self.tokenizer, self._end_ids)

    def _with_network(self, network: Network, note: str | None = None) -> "Model":
        name = self.name if note is None else f"{self.name.removesuffix(f' ({note})')} ({note})"
        config = json.loads(self._config)
        return Model(network, self.tokenizer, name, end_ids=self._end_ids, config=config)

    def __repr__(self) -> str:
        return display.as_text(self.name, self._facts())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return display.as_html(self.name, self._facts())

    def _facts(self) -> display.Facts:
        weights = jax.tree.leaves(self.transformer)
        return display.facts(self.spec, weights, self.mixed, self.mesh, self.tokenizer is not None)

    def _bind(
        self, prompts: Any, edits: NestedEdits, bos: bool | None
    ) -> tuple[Network, Batch, BoundEdits]:
        network, coder = self.network, codec(self)
        batch = coder.batch(prompts, bos)
        return network, batch, bind_all(network, coder, batch, as_edits(edits))

    def _record(
        self, prompts: Any, where: Any, edits: NestedEdits, bos: bool | None, average: bool
    ) -> Any:
        network, batch, bound = self._bind(prompts, edits, bos)
        region = Region(as_selection(where), self.spec, batch).require_any()
        results = recording.record(network, batch, bound, region, average=average)
        return results if len(region.sites) > 1 else results[region.sites[0]]

    def _presented(self, results: NamedArray | dict[str, NamedArray], labelled: bool) -> Any:
        if isinstance(results, dict):
            return {site: self._presented(values, labelled) for site, values in results.items()}
        return with_labels(results, codec(self)) if labelled else results

    def _chat_texts(self, conversations: Any, options: Mapping[str, Any]) -> list[str]:
        """What `Prompts.chat` is made of."""
        return chat_texts(self.tokenizer, conversations, self.name, options)

    def _with_replies(self, prompts: Prompts, replies: Any) -> Prompts:
        """What `Prompts.with_replies` returns."""
        return join_replies(codec(self), prompts, replies)


def load(
    name: str | PathLike[str],
    *,
    revision: str | None = None,
    dtype: Any = "float32",
    mesh: Mapping[str, int] | None = None,
) -> Model:
    """Load a hub id, a folder in Hugging Face format, or the bundled `"embedded"` model.

    `dtype` is "float32", "bfloat16" or "mixed", which keeps the weights as they were published.
    Its single passes have float32's accuracy, and its sweeps err by under 1% of a typical effect.
    `mesh={"data": 2, "model": 2}` splits work over "data", and the weights over "model".
    """
    network, tokenizer, end_ids, config = load_model(name, revision, dtype, make_mesh(mesh))
    label = str(name) if revision is None else f"{name}@{revision}"
    return Model(network, tokenizer, label, end_ids=end_ids, config=config)


def with_code(module: UserModule) -> UserModule:
    """Note what a module's code is now. jit would otherwise go on running what it first traced."""
    return replace(module, code=digest(module.graph))


def codec(model: Model) -> Codec:
    if not isinstance(model, Model):
        raise InputError(f"Expected a model from ji.load, but got {model!r:.80}.")
    return Codec(model.spec, model.tokenizer)


def continuations(
    model: Model, prompts: PromptsLike, edits: NestedEdits, options: GenerationOptions
) -> list[Continuation]:
    """`Model.generate`, with why each output ended."""
    prompts = as_prompts(prompts)
    endings = endings_of(model, prompts, options)
    return continue_prompts(model.network, endings, prompts, as_edits(edits), options)[0]


def endings_of(model: Model, prompts: Prompts, options: GenerationOptions) -> Endings:
    return Endings(codec(model), codec(model).batch(prompts), model._end_ids, options.stops)
