"""The model as users hold it: a Flax module that runs, records and generates under edits."""

from __future__ import annotations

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
Corpus = Iterable[str] | Iterable[Sequence[int]]


class Model(nnx.Module):
    """A language model that you can run, record and edit.

    Get one from `ji.load` or `ji.wrap`. It is a Flax NNX module whose leaves are its weights, and
    running it never changes it. Print a model to see its sizes.

    The methods take prompts as a string, a list of strings, a list of token-id lists, a pandas
    column or a `ji.Prompts`. Prompts may differ in length, and each gives the result that it gives
    alone. They are padded on the left, so index -1 of a result's `position` axis is every prompt's
    last token. Results are 0 at padding.

    Attributes:
        spec: The model's sizes: `layers`, `width`, `heads`, `kv_heads`, `head_dim`, `neurons`,
            `vocab` and `context`.
        tokenizer: The model's transformers tokenizer, or None if it has none.

    Example:
        >>> model = ji.load("embedded")
        >>> model.spec.layers, model.spec.heads, model.spec.neurons
        (4, 4, 256)
        >>> model.generate(["12+34=", "50+27="])
        ['46', '77']

    Notes:
        - Calling the model on an array of token ids [prompt, position] returns a plain array of
          logits [prompt, position, vocab]. This works under `jax.jit` and `jax.grad`, as in
          `jax.jit(lambda model, ids: model(ids))(model, token_ids)`. The ids may not be padded.
        - Each site is a `ji.Site` node of the module, with a `name` and `axes`. With penzai,
          `pz.select(model).at_instances_of(ji.Site).get_sequence()` lists them.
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
        """Compute the logits of unpadded token ids, as a plain array. It works under `jax.jit`.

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
        """Turn prompts into the token ids that the model would run.

        Args:
            prompts: The prompts, in any form that `ji.Prompts` takes.
            bos: Whether each prompt starts with the BOS token. By default the tokenizer decides.

        Returns:
            A list of token ids for each prompt, with no padding.

        Example:
            >>> model = ji.load("embedded")
            >>> model.tokenize("12+34=")
            [[526, 12, 521, 34, 525]]
            >>> model.tokenize("12+34=", bos=False)
            [[12, 521, 34, 525]]

        Notes:
            - If `add_bos_token` is true in `tokenizer_config.json`, prompts start with BOS even if
              `tokenizer.json` adds none.
            - If it is false but `tokenizer.json` adds a BOS, the BOS is added with a warning.
              `bos=False` leaves it out.
            - An EOS that the tokenizer appends is left out. An EOS that you write is kept.
            - In results, such as those of the lens, a token's label is its text with any leading
              space, so " is" and "is" differ. A token that is part of a character is shown as
              bytes. The `tokens` argument of the lens takes these labels.
        """
        batch = codec(self).batch(prompts, bos)
        return [batch.ids(row) for row in range(len(batch))]

    def run(self, prompts: PromptsLike, *edits: Edits, bos: bool | None = None) -> NamedArray:
        """Run the model on prompts and return the logits.

        Args:
            prompts: The prompts, in any form that `ji.Prompts` takes.
            *edits: Edits to apply, in order.
            bos: Whether each prompt starts with the BOS token. By default the tokenizer decides.

        Returns:
            A `ji.NamedArray` with the axes `prompt`, `position` and `vocab`.

        Example:
            In the embedded model, each number is the token with that id.

            >>> model = ji.load("embedded")
            >>> logits = model.run(["12+34=", "50+27="])
            >>> print(logits[{"position": -1}].unwrap("prompt", "vocab").argmax(-1))
            [46 77]

        Notes:
            - Gemma 2 caps each logit `x` to `cap * tanh(x / cap)`. Runs, metrics, gradients,
              generation and `ji.lens.residual` see the capped logits. `ji.lens.neurons` and
              `ji.lens.direct_attribution` work before the cap.
        """
        return recording.logits(*self._bind(prompts, edits, bos))

    def record(
        self,
        prompts: PromptsLike | Corpus,
        where: Selection,
        *edits: Edits,
        bos: bool | None = None,
        labelled: bool = False,
        store: str | PathLike[str] | None = None,
        truncate: bool | int = False,
    ) -> Any:
        """Run the model on prompts and return the selected activations.

        Args:
            prompts: The prompts, in any form that `ji.Prompts` takes. With `store`, any iterable of
                texts or of token-id lists works, such as a generator or an open file.
            where: The activations to record, from `ji.at`.
            *edits: Edits to apply, in order. An edited site is recorded after its edits.
            bos: Whether each prompt starts with the BOS token. By default the tokenizer decides.
            labelled: Whether to return an `xarray.DataArray`, labelled with the model's indices and
                the text of each token.
            store: A folder to write the activations to, for a corpus that is too large for memory.
                Repeating the call resumes an interrupted recording.
            truncate: With `store`, the number of tokens to keep from the start of each text. True
                keeps as many as the model's context holds. By default a longer text is refused.

        Returns:
            A `ji.NamedArray` with the axes `layer`, `prompt`, `position` and the site's own, or an
            `xarray.DataArray` if `labelled`. An axis that was selected by a single int is dropped,
            and a list keeps its order. With `store`, the result is the lazy array that
            `ji.open_recording` describes. If `where` has several sites, the result is a dict from
            site name to array.

        Example:
            >>> model = ji.load("embedded")
            >>> prompts = ["12+34=", "50+27="]
            >>> head = ji.at("z", layer=0, head=2)
            >>> dict(model.record(prompts, head).named_shape)
            {'prompt': 2, 'position': 5, 'head_dim': 24}
            >>> model.record(prompts, head, labelled=True).token.values[0].tolist()
            ['<s>', '12', '+', '34', '=']

        Notes:
            - A masked or combined selection gives the layers, heads and neurons that it touches.
              Entries outside the selection and at padding are 0, or NaN if `labelled`.
            - A selection with `key_position` still gives all keys. The other keys are 0, or NaN if
              `labelled`.
            - A recording remembers its site, indices and prompts. Edits use them to place its
              values, as the entry of `ji.patch` describes, and the lens and probes label their
              results with them. Arithmetic, indexing and `jax.jit` lose them. The lens and probes
              then label an axis that is not whole as "#0", "#1" and so on.

            These rules hold with `store`.

            - To resume, give the texts again from the first. The stored texts are tokenized and
              hashed, and only the first of them is run again, to notice a stale store.
            - A kill, Ctrl-C or a full disk loses only the piece being written, which is at most
              4,096 texts or about 64 MiB of values.
            - The call is refused, and the store is left unchanged, if the weights, dtype,
              tokenizer, selection, edits or tokens differ from the stored ones. So is a call with
              more texts for a complete store.
            - A folder is refused if it holds something else, is in use by another run, or has a
              newer format.
            - `ji.noise` draws by the number of each text. `ji.mean` works, and so does `ji.patch`
              with one source for all texts.
            - Texts are read a few thousand at a time, so whatever needs all of them at once is
              refused. That is `ji.apply`, a patch with a source for each prompt, and values, masks
              or positions with a `prompt` or `position` axis.
            - The sites `scores` and `pattern` are refused, because their size differs between
              texts.
            - A job on several hosts is refused. Give each host its own texts and store.
        """
        if store is not None:
            given = prompts, as_selection(where), as_edits(edits)
            return record_corpus(
                self.network, codec(self), *given, store=store, truncate=truncate, bos=bos
            )
        if truncate is not False:
            raise InputError("truncate= cuts the texts of a stored recording. Give store= too.")
        return self._record(prompts, where, edits, bos, labelled, average=False)

    def record_mean(
        self,
        prompts: PromptsLike,
        where: Selection,
        *edits: Edits,
        bos: bool | None = None,
        labelled: bool = False,
    ) -> Any:
        """Average the selected activations over the prompts.

        The mean is accumulated as the prompts run, so there may be any number of them. Prompts of
        unequal length are lined up from the end, and padding does not count.

        Args:
            prompts: The prompts, in any form that `ji.Prompts` takes.
            where: The activations to average, from `ji.at`.
            *edits: Edits to apply, in order.
            bos: Whether each prompt starts with the BOS token. By default the tokenizer decides.
            labelled: Whether to return an `xarray.DataArray` in place of a NamedArray.

        Returns:
            What `ji.Model.record` returns, without the `prompt` axis.

        Example:
            >>> model = ji.load("embedded")
            >>> prompts = ["12+34=", "50+27="]
            >>> mean = model.record_mean(prompts, ji.at("z", layer=0, head=2))
            >>> dict(mean.named_shape)
            {'position': 5, 'head_dim': 24}
        """
        return self._record(prompts, where, edits, bos, labelled, average=True)

    def grad(
        self,
        prompts: PromptsLike,
        where: Selection,
        *edits: Edits,
        metric: MetricLike,
        bos: bool | None = None,
        labelled: bool = False,
    ) -> Any:
        """Compute the gradient of a metric with respect to the selected activations.

        Each entry is the derivative of its own prompt's metric. Prompts are run in chunks, so there
        may be any number of them.

        Args:
            prompts: The prompts, in any form that `ji.Prompts` takes.
            where: The activations to differentiate by, from `ji.at`.
            *edits: Edits to apply, in order. At an edited site, the gradient is with respect to the
                edited value.
            metric: One of `ji.metrics`, or a function from the logits to one number for each
                prompt.
            bos: Whether each prompt starts with the BOS token. By default the tokenizer decides.
            labelled: Whether to return an `xarray.DataArray` in place of a NamedArray.

        Returns:
            The gradients, with the type and axes that `ji.Model.record` returns.

        Example:
            Only the last token of the last layer's output can affect the next token.

            >>> model = ji.load("embedded")
            >>> prompts = ["12+34=", "50+27="]
            >>> metric = ji.metrics.logit_diff(["46", "77"], ["75", "40"])
            >>> output = ji.at("resid_post", layer=3)
            >>> gradient = model.grad(prompts, output, metric=metric, labelled=True)
            >>> (gradient != 0).any(["prompt", "embed"]).values.tolist()
            [False, False, False, False, True]

        Notes:
            - The gradient is 0 at padding, and at keys that a query cannot see.
            - Each token's choice of experts is held fixed.
            - `ji.metrics.kl` and `ji.metrics.indirect_effect` need an edit to compare with.
        """
        prompts, where = as_prompts(prompts, bos), as_selection(where)
        by_site = site_gradients(self.network, codec(self), prompts, where, edits, metric)
        return self._presented(by_site, where, labelled)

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
        """Generate a continuation of each prompt.

        Args:
            prompts: The prompts, in any form that `ji.Prompts` takes.
            *edits: Edits to apply, in order. An edit with no position also changes the new tokens.
            max_tokens: The most new tokens to generate for each prompt.
            temperature: 0 always takes the likeliest token. Above 0, tokens are sampled.
            seed: The seed for sampling. The same seed, prompts and edits give the same samples.
            stop: A string, or a list of strings, at which a continuation ends.
            bos: Whether each prompt starts with the BOS token. By default the tokenizer decides.
            top_k: Sample only among this many of the likeliest tokens.
            top_p: Sample only among the fewest likeliest tokens whose probabilities reach this sum.
            record: Activations to record in the finished texts, from `ji.at`.
            labelled: Whether the recording is an `xarray.DataArray` in place of a NamedArray.

        Returns:
            A list with only the new part of each text. It holds strings for text prompts, and lists
            of token ids for id prompts. With `record`, the result is the pair `texts, values`,
            where `values` is what `ji.Model.record` returns.

        Raises:
            InputError: The logits are not finite, or an edit has no values for the new tokens.

        Example:
            >>> model = ji.load("embedded")
            >>> prompts, source = ["12+34=", "50+27="], ["41+34=", "13+27="]
            >>> model.generate(prompts)
            ['46', '77']
            >>> first_number = ji.at("resid_pre", layer=0, position=1)
            >>> model.generate(prompts, ji.patch(first_number, source))
            ['75', '40']

        Notes:
            - Source and reference prompts have no values for the new tokens. So give `ji.patch` or
              `ji.mean` a position, or `position="prompt"`. The entry of `ji.Edit` says which new
              tokens an edit changes.
            - The temperature applies first, then `top_k`, then `top_p`. Tokens that tie are kept
              together. At temperature 0, `top_k` and `top_p` change nothing and give a warning.
            - A text ends at the tokenizer's EOS, and at each `eos_token_id` of
              `generation_config.json`, or of `config.json` if that file names none. The sampling
              settings in `generation_config.json` are not used.
            - The end token is left out of the result, although transformers keeps it. A `stop`
              string is left out too, and for id prompts so is every token that holds part of it.

            These rules hold with `record`.

            - The values come from one more pass over the finished texts, under the edits, so the
              last token has values too. The end token and the tokens of a `stop` string are not
              recorded.
            - With `position="generated"`, the `position` axis holds the new tokens, from the first.
              After the end of a text the values are 0, or NaN if `labelled`.
            - With no position, the axis holds each prompt and its new tokens, padded on the left.
            - An index or a name selects a token of the prompt, as it does in an edit.
        """
        if labelled and record is None:
            raise InputError("labelled=True labels a recording. Say what to record, with record=.")
        where = None if record is None else as_selection(record)
        prompts = as_prompts(prompts, bos)
        options = GenerationOptions(max_tokens, temperature, seed, stop, top_k, top_p)
        network, endings = self.network, endings_of(self, prompts, options)
        results, values = continue_prompts(
            network, endings, prompts, as_edits(edits), options, where
        )
        if broken := [row for row, continuation in enumerate(results) if not continuation.finite]:
            raise InputError(
                f"The logits after prompt {broken[0]} are not finite, so no token can be chosen. "
                'Look for an edit that gives NaN or overflows, or load with dtype="float32".'
            )
        texts = [continuation.output for continuation in results]
        return texts if where is None else (texts, self._presented(values, where, labelled))

    def run_with_cache(self, prompts: PromptsLike, names_filter: Any = None) -> tuple[Any, Any]:
        """Run the model and keep its activations, with TransformerLens's hook names and shapes.

        This runs all prompts at once and without `jax.jit`. `ji.Model.record` is the compiled way.

        Args:
            prompts: The prompts, in any form that `ji.Prompts` takes.
            names_filter: The hooks to keep: a name, a list of names, or a function that tests a
                name. By default all are kept except `hook_result`, `hook_in` and `hook_expert_out`.

        Returns:
            The pair `logits, cache`. The logits are a NumPy array [prompt, position, vocab]. The
            cache is a dict from hook name to NumPy array, in which `cache["z", 5]` is short for
            `cache["blocks.5.attn.hook_z"]`.

        Example:
            >>> model = ji.load("embedded")
            >>> logits, cache = model.run_with_cache(["12+34=", "50+27="], "blocks.0.attn.hook_z")
            >>> cache["z", 0].shape
            (2, 5, 4, 24)

        Notes:
            These are the hooks, each with its site and its axes after `prompt`. None needs a flag.
            ::

                hook_embed                         embed           position, embed
                blocks.L.hook_resid_pre            resid_pre       position, embed
                blocks.L.attn.hook_in              attn_in         position, embed
                blocks.L.attn.hook_q               q               position, head, head_dim
                blocks.L.attn.hook_k               k               position, head, head_dim
                blocks.L.attn.hook_v               v               position, head, head_dim
                blocks.L.attn.hook_attn_scores     scores          head, position, key_position
                blocks.L.attn.hook_pattern         pattern         head, position, key_position
                blocks.L.attn.hook_z               z               position, head, head_dim
                blocks.L.attn.hook_result          head_out        position, head, embed
                blocks.L.hook_attn_out             attn_out        position, embed
                blocks.L.hook_resid_mid            resid_mid       position, embed
                blocks.L.mlp.hook_in               mlp_in          position, embed
                blocks.L.mlp.hook_pre              mlp_pre         position, neuron
                blocks.L.mlp.hook_post             mlp_post        position, neuron
                blocks.L.hook_mlp_out              mlp_out         position, embed
                blocks.L.hook_resid_post           resid_post      position, embed
                ln_final.hook_normalized           (no site)       position, embed
                ln_final.hook_out                  final_norm      position, embed

            The names for delta layers and experts are jaxinterp's own. ::

                blocks.L.attn.hook_decay           decay           position, head
                blocks.L.attn.hook_write_strength  write_strength  position, head
                blocks.L.mlp.hook_router_logits    router_logits   position, expert
                blocks.L.mlp.hook_router_weights   router_weights  position, expert
                blocks.L.mlp.hook_expert_out       expert_out      position, expert, embed
                blocks.L.mlp.hook_shared_out       shared_out      position, embed

            - In a layer with experts, `hook_pre` and `hook_post` have the axes position, expert and
              neuron.
            - `ln_final.hook_normalized` comes before the final norm's gain and bias.
            - Qwen3, Gemma 3 and OLMo norm their queries and keys. There `hook_q` and `hook_k` are
              the sites `q_unnormed` and `k_unnormed`, and `hook_q_normed` and `hook_k_normed` are
              `q` and `k`. The normed hooks have the axes head, position and head_dim in Qwen3 and
              Gemma 3. In OLMo they have position, and one axis for the entries of all heads.
            - Other names are refused, such as `hook_pos_embed`, `hook_rot_q` and the hooks of the
              norms inside a block.
        """
        return hooks.run_with_cache(self.network, codec(self).batch(prompts), names_filter)

    def run_with_hooks(
        self,
        prompts: PromptsLike,
        fwd_hooks: Sequence[tuple[Any, Callable[..., Any]]] = (),
        **unsupported: Any,
    ) -> Any:
        """Run the model with Python functions attached to TransformerLens's hook names.

        This runs all prompts at once and without `jax.jit`. An edit is the compiled way. The entry
        of `ji.Model.run_with_cache` lists the hooks and their shapes.

        Args:
            prompts: The prompts, in any form that `ji.Prompts` takes.
            fwd_hooks: A list of `(names, fn)` pairs. `names` is a hook name, a list of names, or a
                function that tests a name. `fn(value, hook)` gets a NumPy array, and may change it
                in place, return a new array of the same shape, or return None. `hook.name` and
                `hook.layer()` say where it was called.
            **unsupported: Other arguments of TransformerLens, such as `bwd_hooks`, which are
                refused.

        Returns:
            The logits, as a NumPy array [prompt, position, vocab].

        Example:
            Giving the second prompt the embeddings of the first gives it the first one's answer.

            >>> model = ji.load("embedded")
            >>> prompts = ["12+34=", "50+27="]
            >>> def copy_first(embeddings, hook):
            ...     embeddings[1] = embeddings[0]
            >>> logits = model.run_with_hooks(prompts, [("hook_embed", copy_first)])
            >>> print(logits[:, -1].argmax(-1))
            [46 46]

        Notes:
            - After a hook on `hook_pattern`, attention to later tokens and to padding is still 0.
            - A hook on `hook_router_weights` may give weight to any expert, so all experts of that
              layer are run.
        """
        hooks.refuse(unsupported)
        return hooks.run_with_hooks(self.network, codec(self).batch(prompts), fwd_hooks)

    def randomized(self, seed: int = 0) -> Model:
        """Make an untrained model of the same shape, for use as a control.

        Args:
            seed: The seed of the random weights.

        Returns:
            A new `ji.Model` with the same tokenizer and attached dictionaries. Its matrices are
            normal with standard deviation 0.02, its norm gains are 1, and its biases are 0.

        Example:
            >>> control = ji.load("embedded").randomized()
            >>> weights = control.weight("W_out", layer=3).unwrap("neuron", "embed")
            >>> print(round(float(np.std(weights)), 2))
            0.02
        """
        outline(self.spec).require_parts("model.randomized")
        dtype = self.network.dtype_name
        network = random_network(self.spec.for_layer(None), seed=seed, dtype=dtype, mesh=self.mesh)
        network = attaching.with_dictionaries_of(network, self.network)
        return self._with_network(network, "untrained")

    def attach(
        self,
        dictionary: attaching.Dictionary | list[attaching.Dictionary],
        name: str = sites.FEATURES,
    ) -> Model:
        """Add a sparse autoencoder or transcoder to the model, so that its features become a site.

        The logits do not change until you edit a feature. An edit adds the change in the features,
        times the decoder, to the activation that the dictionary reconstructs. The entry of
        `ji.features.Dictionary` has the rules.

        Args:
            dictionary: A `ji.features.Dictionary`, such as `ji.features.load` returns, or a list of
                them for several layers.
            name: The name of the new site. Dictionaries of the same size and site may share a name
                if they are in different layers.

        Returns:
            A new `ji.Model` with one more site, which has a `feature` axis.

        Example:
            This dictionary's features are the first eight coordinates of the residual stream.

            >>> model = ji.load("embedded")
            >>> prompts = ["12+34=", "50+27="]
            >>> decoder = np.eye(8, model.spec.width)
            >>> sae = ji.features.Dictionary(decoder.T, decoder, site="resid_post", layer=2)
            >>> features = model.attach(sae).record(prompts, ji.at("features", layer=2))
            >>> dict(features.named_shape)
            {'prompt': 2, 'position': 5, 'feature': 8}
        """
        network = self.network
        for each in dictionary if isinstance(dictionary, list) else [dictionary]:
            network = attaching.attached(network, each, name, self.name)
        return self._with_network(network)

    def weight(self, name: str, layer: int | None = None) -> NamedArray:
        """Read a weight by its TransformerLens name.

        The values are those of the checkpoint. No norm is folded in, and nothing is centred or
        scaled.

        Args:
            name: The name of the weight, such as "W_out". The notes list them all.
            layer: The layer to read. If you leave it out, a weight of the blocks has a `layer`
                axis.

        Returns:
            A `ji.NamedArray`, in float32 or wider.

        Raises:
            InputError: The model lacks the weight. Or `layer` is left out, although only some
                layers have the weight or its size differs between layers.

        Example:
            >>> model = ji.load("embedded")
            >>> dict(model.weight("W_out", layer=3).named_shape)
            {'neuron': 256, 'embed': 96}

        Notes:
            These are the weights, each with its axes and its bias. ::

                W_E              vocab, embed
                W_pos            position, embed          (in GPT-2)
                W_Q, W_K, W_V    embed, head, head_dim    b_Q, b_K, b_V
                W_O              head, head_dim, embed    b_O
                W_in, W_gate     embed, neuron            b_in, b_gate
                W_out            neuron, embed            b_out
                W_U              vocab, embed             b_U

            - Only a gated MLP has `W_gate`.
            - With grouped queries, the `head` axis of `W_K` and `W_V` counts key/value heads.
            - In a layer with experts, `W_in`, `W_gate` and `W_out` begin with an `expert` axis.
            - In a delta layer, `W_Q`, `W_K` and `W_V` come before the convolution.

            Models with experts or delta layers have more weights.

            - `W_router` (embed, expert) gives the site `router_logits`.
            - `W_shared_in` and `W_shared_gate` (embed, neuron) give the shared expert's neurons,
              and `W_shared_out` (neuron, embed) gives its output.
            - `W_shared_router` (embed) gives the input of the sigmoid that scales that output.
            - `W_z_gate` (embed, head, head_dim) gives the input of the gate on `z`, in both the
              attention layers and the delta layers of Qwen3.5.
            - `W_conv` (tap, channel) is the convolution. The last tap reads the current token, and
              the channels are those of q, then k, then v.
            - `W_decay` (embed, head) and `b_decay` give the input of the softplus in `decay`.
            - `W_write_strength` (embed, head) gives the input of the sigmoid in `write_strength`.
        """
        return named_weights.weight(self.network, name, layer)

    def with_weight(self, name: str, value: NamedArray, layer: int | None = None) -> Model:
        """Make a copy of the model in which one weight is replaced.

        The copy shares all other weights with this model, which does not change. The method works
        under `jax.jit` and `jax.grad`.

        Args:
            name: The name of the weight, as in `ji.Model.weight`.
            value: A NamedArray with the axes that `ji.Model.weight` gives, in any order.
            layer: The layer to change. If you leave it out, a weight of the blocks needs a `layer`
                axis.

        Returns:
            A new `ji.Model`.

        Example:
            Doubling the unembedding doubles the logit difference.

            >>> model = ji.load("embedded")
            >>> prompts = ["12+34=", "50+27="]
            >>> metric = ji.metrics.logit_diff(["46", "77"], ["75", "40"])
            >>> doubled = model.with_weight("W_U", 2 * model.weight("W_U"))
            >>> before, after = (ji.measure(m, prompts, metric=metric) for m in (model, doubled))
            >>> print((after / before).values.round(2))
            [2. 2.]

        Notes:
            - If the embeddings are tied, a new "W_E" or "W_U" changes only that matrix, and unties
              them. To change both, set both.
            - With `dtype="mixed"`, the new weight is held in float32, unless the type of the old
              one holds it exactly. With `dtype="bfloat16"`, it is rounded, with a warning.
            - On a mesh, the new weight is split over the devices as the old one was.
            - A sweep's store knows a model by the values of its weights, so a store of this model
              refuses the copy.
        """
        network = named_weights.with_weight(self.network, name, value, layer)
        return self._with_network(network, "edited")

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model to a folder in Hugging Face format, for `ji.load` or transformers.

        The folder gets the weights, the config, the tokenizer and the ids of the end tokens. It is
        written whole or not at all.

        Args:
            folder: A folder that is new or empty, or that holds an earlier save and nothing else.

        Raises:
            InputError: The folder holds any other file, or a file of an earlier save was changed.

        Example:
            >>> ji.load("embedded").save("saved")
            >>> ji.load("saved").generate(["12+34=", "50+27="])
            ['46', '77']

        Notes:
            - The weights are written as safetensors, in shards of up to 5 GB.
            - Each weight keeps the type that the model holds it in. If the types differ, the config
              names float32, so that transformers rounds none of them.
            - An adapter is saved merged, experts are saved one by one, and FP8 weights are saved in
              the type that they were read into. Of a multimodal model, only the text model is
              saved.
            - Attached dictionaries are left out, because the format has no place for them.
            - `jaxinterp-saved.json` lists the hashes of the saved files, which is how a later save
              recognises the folder.
            - On several hosts, every process must call `save`, and the first one writes.
        """
        outline(self.spec).require_parts("model.save")
        if (config := json.loads(self._config)) is None:
            raise InputError("This model has no config.json to save. Get it from ji.load.")
        network = self.network.without_dictionaries()
        saving.save(folder, network, config, self.tokenizer, self._end_ids)

    def _with_network(self, network: Network, note: str | None = None) -> Model:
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
        self, prompts: Any, where: Any, edits: Any, bos: bool | None, labelled: bool, average: bool
    ) -> Any:
        network, batch, bound = self._bind(prompts, edits, bos)
        region = Region(as_selection(where), self.spec, batch).require_any()
        by_site = recording.record(network, batch, bound, region, average=average)
        return self._presented(by_site, region.selection, labelled)

    def _presented(self, by_site: dict[str, Any], where: Selection, labelled: bool) -> Any:
        """Give a dict for a selection of several sites, and otherwise the one site's array."""
        if labelled:
            by_site = {site: with_labels(values, codec(self)) for site, values in by_site.items()}
        # `hook_q` and `q` are two sites only in a model that norms its queries.
        is_one_site = len(where.sites) == len(by_site) == 1
        return next(iter(by_site.values())) if is_one_site else by_site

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
    """Load a language model from the Hugging Face hub or from a folder.

    Loading does not need torch. The guide to models lists the supported families.

    Args:
        name: A hub id, a folder in Hugging Face format, or "embedded" for the small arithmetic
            model that comes with the package. The id or folder may hold a LoRA adapter.
        revision: A branch, tag or commit on the hub. In a folder of checkpoints it is a subfolder,
            and the default is the last checkpoint.
        dtype: "float32", "mixed", "bfloat16" or "float64". "mixed" and "bfloat16" are for a GPU or
            TPU. "mixed" keeps the weights as they were published. Its single passes have float32's
            accuracy, and its sweeps err by under 1% of a typical effect. "float64" needs
            `JAX_ENABLE_X64=1`.
        mesh: How to use several devices. `{"data": 2, "model": 2}` splits the work over "data", and
            the weights over "model".

    Returns:
        A `ji.Model`.

    Raises:
        InputError: The model or revision is gated, missing or out of reach, or its files are
            refused for one of the reasons below. The message names the key, weight or file.

    Example:
        The embedded model has not yet learned to add at step 0 of its training.

        >>> prompts, metric = ["12+34=", "50+27="], ji.metrics.accuracy(["46", "77"])
        >>> for revision in ("step0", "step6000"):
        ...     model = ji.load("embedded", revision=revision)
        ...     print(ji.measure(model, prompts, metric=metric).values)
        [0. 0.]
        [1. 1.]

    Notes:
        Models on the hub follow these rules.

        - For a gated model, run `hf auth login` first.
        - A model in the hub's cache loads offline. It stays there until a newer commit has been
          fetched whole, and all of a model's files come from one commit.
        - If the hub is busy (HTTP 429 or 5xx) or hangs up, it is asked up to five times.

        A tokenizer is optional.

        - A folder without a tokenizer gives a model that takes token ids.
        - If a folder such as `checkpoint-500` has no tokenizer, that of the folder above is used.
        - A lone `tokenizer.model` needs `pip install sentencepiece protobuf`.

        Weights may be safetensors or `pytorch_model.bin`, in one file or in shards.

        - A `.bin` file is a pickle. It is refused if it names anything but tensors, and nothing in
          it is run.
        - Leftover buffers and harmless unknown config keys are ignored.
        - Of a multimodal Gemma 3 or Qwen3.5, only the text model is read. The vision tower is
          downloaded but skipped, and so are Qwen3.5's `mtp.*` weights.
        - Experts may be stored one by one, or fused as `gate_up_proj` and `down_proj`.
        - FP8 weights with a `weight_scale_inv` for each block are multiplied by their scales, and
          "mixed" holds the result in bfloat16. Activations are not quantized.
        - If the config has `transformers_weights`, the file or index that it names is read.
        - If a hub revision has shards beside a single file, the shards are read, with a warning. On
          many of Pythia's branches, the single file is that of the final model.
        - If a folder has shards beside a single file that transformers would read, it is refused
          unless their weights are equal.
        - Safetensors shards beside `pytorch_model.bin` are read, as in transformers, with a
          warning.
        - If the index names a shard that is gone, the single file is read, with a warning.
        - Weights are read and converted on one thread for each core, up to 16. Each is read a slab
          at a time, straight into the array that the model keeps.

        A LoRA adapter saved by peft is merged as the model loads, and peft is not needed.

        - An adapter beside full weights is merged into those weights. An adapter on its own is
          merged into the model that its `base_model_name_or_path` names, which also supplies the
          tokenizer if the adapter has none. That base model stays in the hub's cache, even in a
          series of checkpoints with `delete_downloads`.
        - `use_rslora`, `rank_pattern`, `alpha_pattern` and `fan_in_fan_out` work as in peft. So
          does LoRA on a fused qkv, on the embeddings or on the head.
        - `modules_to_save`, trained biases and added tokens replace the weights of the base model.
        - Changes to Gemma 3's vision tower or projector are skipped, since text never reaches them.
        - If the adapter changes the embedding or head of a tied model, the model gets two matrices.
          It computes what peft computes with the adapter attached.
        - With "mixed", a merged weight is float32, so an adapter on every matrix doubles the memory
          of a 16-bit model. With "bfloat16", the sum is rounded, with a warning.

        These models are refused.

        - The config has an unsupported architecture, layer type or RoPE type, or any quantization
          but FP8 in blocks.
        - The config has a key that would change the arithmetic, such as experts or a cap in a
          family that has none.
        - The config has a setting in `rope_parameters` that transformers drops because there is
          also a `rope_scaling`. Or, in GPT-NeoX and OLMo 3, its top-level `rope_theta` differs from
          the one that transformers uses.
        - A weight or an FP8 scale is missing, extra, misshapen, truncated or not finite, a scale is
          not above 0, or a file is a Git LFS pointer.
        - An untied model has no `lm_head`, or a tied model has one that differs from its embedding.
        - The adapter is not LoRA, or is a variant such as DoRA, activated LoRA, `lora_bias` or
          `trainable_token_indices`.
        - The adapter's initialisation changes the base model, as PiSSA and LoftQ do.
        - A weight of the adapter does not fit the base model, or a folder has the adapter's weights
          without its config.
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
