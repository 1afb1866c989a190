"""Run a sweep: apply an edit once for each cell, and measure the metric each time.

1. `problem` checks the arguments, `listing` lists the cells, and `changes` finds where each starts.
2. `schedule` goes through the prompts in chunks. `base_run` runs each chunk once, unedited.
3. `plan` packs the cells into tiles, and `exact` runs each tile on from that unedited run.
4. `tiles` scores the final hidden states, and `ledger` keeps the results, on disk if asked.

`attribution` and `gradients` estimate the same cells from one backward pass.
"""
