"""The prompts of make_sweeps.py, which the tests give to jaxinterp too."""

import numpy as np

FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_moe", "olmoe", "mixtral")
BASE = [[5, 9, 2, 44, 17, 3, 80], [7, 60, 12], [5, 9, 30, 31, 8]]
SOURCE = [[5, 9, 2, 14, 71, 33, 8], [70, 6, 21], [5, 9, 3, 13, 88]]
ANSWERS = [[11, 12], [13], [14, 15]]
LONG = np.random.default_rng(0).integers(101, size=(2, 300)).tolist()
NEW_TOKENS = 8
