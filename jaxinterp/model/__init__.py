"""`Model`, which users hold, with the ways to load one, wrap one, show it and hook it."""
