"""Turn selections and given values into masks and arrays, on the host. Nothing here runs a model.

1. `anchors` says how a position names a token: from the start, from the end or by name.
2. `indices` checks one `at(...)` against a model and a batch, and `regions` combines them.
3. `pairing` finds each selected token in a source or reference prompt.
4. `placing` lines given arrays and recordings up with the selection, as a `values.ValueTable`.
5. `requests` says what to read of a site, and `origins` and `labelled` what a recording holds.
"""
