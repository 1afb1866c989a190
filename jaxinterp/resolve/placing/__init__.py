"""Where each of an edit's given values goes.

A recording knows its origin, so its values go to the layers, heads and neurons that they came from,
and its tokens are paired with the prompts' as in `pairing`. Other arrays are placed by their sizes.
One that was computed from a recording is refused where the two would differ.
"""
