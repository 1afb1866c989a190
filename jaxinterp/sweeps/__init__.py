"""Sweeps: list the cells, pack them into tiles, run the tiles, and keep the results."""
