"""Architectures: one block for every family, and reading their weights."""
