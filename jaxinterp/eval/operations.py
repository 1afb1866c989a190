"""The four operations, on integers or arrays of them. Division rounds down."""

import operator

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
