import numpy as np
import tiny

import jaxinterp as ji


def test_scores_equal_attention_found_by_matching_tokens():
    model = tiny.load("llama")
    scores = ji.lens.head_scores(model, n=2, length=4)
    prompts = ji.tasks.induction(model, 2, length=4).prompts
    recorded = model.record(prompts, ji.at("pattern"))
    pattern = np.asarray(recorded.unwrap("prompt", "position", "key_position", "layer", "head"))
    expected = {"induction": [], "duplicate_token": [], "previous_token": []}
    for row, tokens in enumerate(prompts.items):
        for query, token in enumerate(tokens):
            if (first := tokens.index(token)) < query:
                for name, key in zip(expected, [first + 1, first, query - 1], strict=True):
                    expected[name].append(pattern[row, query, key])
    for name, values in expected.items():
        np.testing.assert_allclose(scores[name], np.mean(values, 0), atol=1e-6)
