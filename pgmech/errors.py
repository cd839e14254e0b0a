"""Errors whose message is meant for the user: the cause, then the remedy."""


class PgmechError(Exception):
    """The work could not be done. The command line exits with 1."""


class UsageError(PgmechError, ValueError):
    """The request itself is wrong. The command line exits with 2."""


class DivergedError(PgmechError):
    """Training blew up."""


class ReplayError(PgmechError):
    """A checkpoint that is not stored could not be recomputed bit for bit."""


class StoreError(PgmechError):
    """The store could not be opened, read or written."""
