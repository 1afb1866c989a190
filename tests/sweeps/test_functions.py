"""A user's function compiles once for what it computes, and never runs stale."""

import gc
import weakref

import jax
import jobs
import numpy as np
import tiny

import jaxinterp as ji
from jaxinterp.engine.functions import UserFunction

WHERE = ji.at("mlp_out", layer=1)


def logits(edit, prompts=jobs.BASE):
    return np.asarray(tiny.load("llama").run(prompts, edit).unwrap("prompt", "position", "vocab"))


def identity(function):
    axes = ("prompt", "position", "embed")
    return UserFunction.of(function, axes, axes, jax.ShapeDtypeStruct((2, 3, 4), "float32"))


def test_an_inline_lambda_compiles_once_and_is_not_kept():
    def halved():
        function = lambda x: x / 2  # noqa: E731
        return logits(ji.apply(WHERE, function)), weakref.ref(function)

    first, _ = halved()
    with tiny.compiles() as compiles:
        again, functions = zip(*(halved() for _ in range(3)), strict=True)
    gc.collect()
    assert not compiles and all(function() is None for function in functions)
    np.testing.assert_array_equal(again, [first] * 3)


def test_an_equal_function_never_runs_in_the_place_of_another():
    def scaling(factors):
        return ji.apply(WHERE, lambda x: x * factors[0])

    factors = [3.0]
    changing = scaling(factors)
    logits(changing)
    factors[0] = 0.0
    np.testing.assert_allclose(logits(changing), logits(ji.scale(WHERE, 0.0)), atol=1e-5)
    # Beside another edit it is traced anew, and the first function no longer does the same.
    other = ji.scale(WHERE, 1.0)
    tripled = logits(ji.scale(WHERE, 3.0))
    np.testing.assert_allclose(logits([scaling([3.0]), other]), tripled, atol=1e-5)


def test_functions_that_differ_only_on_later_tokens_are_told_apart():
    def on_later_tokens(factor):
        return identity(lambda x: x * factor if x.named_shape["position"] == 1 else x)

    assert on_later_tokens(2) == on_later_tokens(2) != on_later_tokens(3)


def test_functions_with_callbacks_are_told_apart():
    def noting(seen):
        def function(x):
            jax.debug.callback(seen.append, 1)
            return x

        return function

    first = noting([])
    assert identity(first) != identity(noting([]))
