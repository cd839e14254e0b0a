"""Errors whose message is meant for the user: the cause, then the remedy."""


class PgmechError(Exception):
    """The work could not be done. The command line exits with 1."""


class UsageError(PgmechError, ValueError):
    """The request itself is wrong. The command line exits with 2."""


class SignatureError(UsageError, TypeError):
    """A function was called with an argument that it lacks, or without one that it needs."""


class PluginError(UsageError):
    """A task, model or probe of the user's failed, or gave what it should not."""


class MissingPluginError(UsageError):
    """A task, model or probe is not at hand, or not as it was when a run was trained."""


class NoInputsError(UsageError):
    """A named set of inputs is empty."""


class DivergedError(PgmechError):
    """Training blew up."""


class ReplayError(PgmechError):
    """A checkpoint that is not stored could not be recomputed bit for bit."""


class StoreError(PgmechError):
    """The store could not be opened, read or written."""


class DamagedError(StoreError):
    """One run's tags or files are missing or damaged. Unlike an outage, this says nothing of other runs."""


class NoStoreError(UsageError):
    """There is no store at the location, or no such project in it."""


class ClusterError(PgmechError):
    """The scheduler can't be reached, or its workers don't match this installation."""
