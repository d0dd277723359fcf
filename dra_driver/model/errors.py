"""Errors whose text is written for the person who reads it, so they need no traceback."""


class DriverError(Exception):
    """Names the thing, the cause and the way out."""


class TransientError(DriverError):
    """May pass by itself within seconds, so it is worth another try."""
