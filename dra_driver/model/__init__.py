"""Frozen values and pure functions: no I/O, clock or thread."""
