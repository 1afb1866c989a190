"""Running a network: selections resolved, edits turned into data, and one jitted step a layer.

A *stage* is one step of the pass: -1 is the embedding, 0 to L - 1 are the layers, and L is the
final norm. A *column* is a place in the padded batch, and a *slot* is a column being computed.
"""
