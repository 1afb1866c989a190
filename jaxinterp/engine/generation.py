"""Generate tokens under edits: read the prompts once, then add one token at a time to a cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxinterp.engine import costs, devices
from jaxinterp.engine.buckets import power_of_two
from jaxinterp.engine.forward import Edits, Pass, Past, take_rows
from jaxinterp.engine.jobs import MemoryNeed, Report
from jaxinterp.engine.slots import Slots
from jaxinterp.engine.step import Taps, compiled, recorded
from jaxinterp.interventions.prompts import Batch
from jaxinterp.nn.context import PAST_POINT, Context, LayerPast, Stream
from jaxinterp.nn.ends import Unembedding
from jaxinterp.nn.network import Network, Packed
from jaxinterp.nn.outline import outline
from jaxinterp.nn.sharding import axis_size, replicate
from jaxinterp.nn.sublayer import Mixer
from jaxinterp.nn.transformer import forward
from jaxinterp.nn.wrapped import OUTPUT

Cache = dict[int, LayerPast]
IsFinished = Callable[[int, list[int]], bool]  # of a prompt's index and its tokens so far
NO_TOKEN = -1  # stands where the logits were not finite, and must end its text
WORTH_SHRINKING = 2  # times `Device.spare_flops`, since a smaller batch compiles every stage again


class Cutoff(NamedTuple):
    """Sample among the `top_k` likeliest tokens, and then the fewest that make up `top_p`."""

    top_k: int
    top_p: float


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    temperature: float
    seed: int
    finished: IsFinished
    cutoff: Cutoff | None = None
    forced: Sequence[list[int]] = ()  # the tokens that each row's reply must begin with


class _Sampling(NamedTuple):
    temperature: float
    seed: int
    draws: Int[ArrayLike, " prompt"]  # the number of each prompt's stream of random numbers
    earlier: int  # how many tokens came before this one
    cutoff: Cutoff | None


def need(
    network: Network,
    length: int,
    *,
    new_tokens: int,
    edits: Edits | None = None,
    cutoff: Cutoff | None = None,
) -> MemoryNeed:
    """Estimate a prompt's cache, and the temporaries of reading the prompt, which happens once."""
    cache = costs.cache_bytes(network, _capacity(length + new_tokens))
    reading = costs.stage_bytes(network, length, length, () if edits is None else edits.sites)
    choosing = (8 if cutoff is None else 24) * network.spec.vocab
    step = costs.stage_bytes(network, 1, length + new_tokens)
    held = cache + max(reading, choosing) + (0 if edits is None else edits.n_bytes(length))
    return MemoryNeed(held, step, together=edits is not None and edits.needs_full_batch)


def _capacity(keys: int) -> int:
    """A cache's size: every step reads all of it, so it has at most 31 keys too many."""
    return -(-keys // 32) * 32


class _Decoder:
    """Reads some prompts, and then takes one more token of each at a time."""

    def __init__(self, network: Network, batch: Batch, edits: Edits, reading: Pass | None) -> None:
        self.network, self.batch, self.edits = network, batch, edits
        layers, last = network.spec.layers, batch.width - 1
        reading = reading or Pass.of(network, batch.cut(batch.width), edits, last, layers)
        first, count = reading.key_columns.start, batch.width - reading.key_columns.start
        self.keys = range(first, first + _capacity(batch.columns - first))
        self.mixers = tuple(block.mixer for block in outline(network.spec).blocks)
        self.cache: Cache = {
            stage: _started(self.mixers[stage], reading.past.layers[stage], count, len(self.keys))
            for stage in range(reading.entry[0] if reading.entry else 0)
        }
        record = {**dict.fromkeys(range(layers), (PAST_POINT,)), layers: ("final_norm",)}
        for stage, _, value in reading.run(record):
            if stage < layers:
                self.cache[stage] = _started(self.mixers[stage], value, count, len(self.keys))
            else:
                self.hidden = _slot(value, last - reading.start)
        self.stages = compiled(network, -1, layers)

    def advance(self, tokens: Int[ArrayLike, " prompt"], column: int) -> None:
        slots = Slots.of([column], column + 1, self.keys)
        view = slots.view(self.batch)

        def context_of(stage: int) -> Context:
            wanted = (PAST_POINT,) if stage in self.cache else ()
            taps = Taps(ops=self.edits.ops(stage, slots), record=wanted)
            return Context(view, taps, self.cache.get(stage))

        steps = list(forward(self.stages, jnp.asarray(np.asarray(tokens)[:, None]), context_of))
        new = {stage: recorded(c)[PAST_POINT] for stage, _, c in steps if stage in self.cache}
        self.hidden = steps[-1][1]
        self.cache = _extended(self.mixers, self.cache, new, column - self.keys.start)

    def drop_finished(self, running: Sequence[int], tokens_left: int) -> np.ndarray | None:
        """Shrink the batch if that is worth compiling anew, and list the rows that stay."""
        devices_used = axis_size(self.network.mesh, "data")
        size = devices_used * power_of_two(-(-len(running) // devices_used))
        spared = (len(self.batch) - size) * costs.pass_flops(self.network, tokens_left)
        is_worth_it = spared > WORTH_SHRINKING * devices.current().spare_flops
        if not is_worth_it or self.edits.needs_full_batch:
            return None
        rows = np.pad(running, (0, size - len(running)), "edge")
        self.batch, self.edits = self.batch.take(rows), self.edits.take(rows)
        self.cache = {stage: take_rows(past, rows) for stage, past in self.cache.items()}
        return rows


class _Rerunner:
    """A `_Decoder` for a wrapped module, which has no cache: each token takes a whole pass."""

    def __init__(self, network: Network, batch: Batch, edits: Edits) -> None:
        self.network, self.edits = network, edits
        self.batch = replace(batch, tokens=batch.tokens.copy())
        self.advance(batch.tokens[:, batch.width - 1], batch.width - 1)

    def advance(self, tokens: Int[ArrayLike, " prompt"], column: int) -> None:
        self.batch.tokens[:, column] = tokens
        run = Pass(self.network, self.batch.cut(column + 1), self.edits, 0, Past())
        ((_, _, logits),) = run.run({self.network.spec.layers: (OUTPUT,)})
        self.hidden = logits[:, -1:]


Decoder = _Decoder | _Rerunner


def start(network: Network, batch: Batch, edits: Edits, reading: Pass | None = None) -> Decoder:
    """Read the prompts. A `reading` that resumes another run spares the work before its entry."""
    if network.spec.wrapped is not None:
        return _Rerunner(network, batch, edits)
    return _Decoder(network, batch, edits, reading)


def decode(
    decoder: Decoder,
    prompts: Int[np.ndarray, " real"],
    draws: Int[np.ndarray, " row"],
    how: Decoding,
    report: Report = lambda _: None,
) -> list[list[int]]:
    """Generate for the first rows, which `how.finished` knows as `prompts`. The rest is padding."""
    unembedding = decoder.network.unembedding
    results = [list(tokens) for tokens in how.forced] or [[] for _ in prompts]
    running = {row: row for row in range(len(prompts))}  # each one's place in the decoder's batch
    for count in range(how.max_tokens):
        sampling = _Sampling(how.temperature, how.seed, draws, count, how.cutoff)
        choice = _choose(unembedding, decoder.hidden, sampling if how.temperature else None)
        chosen, finite = map(np.array, jax.device_get(choice))
        for row, place in list(running.items()):
            if count < len(results[row]):  # a forced token is read in place of the chosen one
                chosen[place] = results[row][count]
                continue
            results[row].append(int(chosen[place]) if finite[place] else NO_TOKEN)
            if how.finished(int(prompts[row]), results[row]):
                del running[row]
        if not running or not (tokens_left := how.max_tokens - 1 - count):
            break
        if isinstance(decoder, _Decoder):
            kept = decoder.drop_finished(list(running.values()), tokens_left)
            if kept is not None:
                chosen, draws = chosen[kept], draws[kept]
                running = {row: place for place, row in enumerate(running)}
        decoder.advance(chosen, decoder.batch.width + count)
        report((count + 1) / how.max_tokens)
    return results


@jax.jit
def _choose(
    unembedding: Packed[Unembedding], hidden: Stream, sampling: _Sampling | None
) -> tuple[Int[Array, " prompt"], Bool[Array, " prompt"]]:
    """Choose each prompt's next token, and say whether its logits were finite."""
    logits = unembedding.unpack()(hidden[:, 0])
    finite = jnp.isfinite(logits).all(-1)
    if sampling is not None:

        def noise(row: Array) -> Array:
            # Keyed by the prompt and sample, so that how prompts are chunked does not matter.
            key = jax.random.fold_in(jax.random.key(sampling.seed), row)
            return jax.random.gumbel(jax.random.fold_in(key, sampling.earlier), logits.shape[1:])

        if sampling.cutoff is not None:
            least = _least_kept(logits, sampling.temperature, sampling.cutoff)
            logits = jnp.where(logits < least, -jnp.inf, logits)
        logits = logits + sampling.temperature * jax.vmap(noise)(jnp.asarray(sampling.draws))
    chosen = logits.argmax(-1).astype(jnp.int32)
    return replicate(unembedding.mesh, chosen), replicate(unembedding.mesh, finite)


def _least_kept(
    logits: Float[Array, "prompt vocab"], temperature: float, cutoff: Cutoff
) -> Float[Array, "prompt 1"]:
    """The smallest logit that may be sampled. Tokens that tie with it are all kept."""
    ranked = jnp.sort(logits, descending=True, stable=False)
    in_top_k = ranked >= ranked[:, cutoff.top_k - 1, None]
    shares = jax.nn.softmax((ranked - ranked[:, :1]) / temperature, where=in_top_k)
    # Summed from the smallest up, so that rounding loses no token at top_p = 1.
    from_here_on = jax.lax.cumsum(shares, 1, reverse=True)
    kept = (in_top_k & (from_here_on > 1 - cutoff.top_p)).at[:, 0].set(True)
    return jnp.where(kept, ranked, jnp.inf).min(1, keepdims=True)


@jax.jit
def _slot(x: Stream, slot: int) -> Stream:
    return jax.lax.dynamic_slice_in_dim(x, slot, 1, 1)


@jax.jit(static_argnums=(0, 3))
def _started(mixer: Mixer, past: LayerPast, count: Int[Array, ""], capacity: int) -> LayerPast:
    return mixer.start_cache(past, count, capacity)


@jax.jit(static_argnums=0, donate_argnums=1)
def _extended(mixers: tuple[Mixer, ...], cache: Cache, new: Cache, key: int) -> Cache:
    """The cache is given up to this call, so that it is changed in place."""
    return {layer: mixers[layer].extend_cache(cache[layer], new[layer], key) for layer in cache}
