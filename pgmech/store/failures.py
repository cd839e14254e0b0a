"""What a failure of the disk, database or server means for the user: its cause, and a remedy."""

import re
import sqlite3

import urllib3
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from pgmech.store.location import Location
from pgmech.text import without_passwords

FAILURES = (OSError, sqlite3.Error, SQLAlchemyError, MlflowException, urllib3.exceptions.HTTPError)

# How MLflow and `requests` word a server's refusal: the status, then a first sentence of the reason.
_REFUSAL = re.compile(r"(40[13])(?: != 200\. Response body: '| Client Error: )([^.'<]+?)(?:[.']| for url)")

# Each remedy is keyed by words that appear in the cause.
_DATABASE_REMEDIES = {
    "out-of-date database schema": "Another version of MLflow wrote it. Install that version or, if it was "
    "older, run `mlflow db upgrade` on a copy.",
    "no password supplied": "Give the password in PGPASSWORD, or in the URI.",
    "password authentication failed": "Check the user and password, in the URI or in PGUSER and PGPASSWORD.",
    'fatal: database "': "Check the database's name, or create it with `createdb`.",
    "connection refused": "Check the host and port, and that the database server is running.",
    "permission denied for": "Ask the database's owner to grant you access.",
}
_SERVER_REMEDIES = {
    "certificate": "To trust the server's certificate, name its file in MLFLOW_TRACKING_SERVER_CERT_PATH.",
    "invalid host header": "Its administrator must add this host name to `mlflow server --allowed-hosts`.",
    "answers 401": "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD to your account there.",
    "answers 403": "If these experiments are someone else's, ask for permission or choose a --project of "
    "your own.",
}


def cause(error: BaseException) -> str:
    """The message of the innermost failure, on one line and without a password."""
    while not isinstance(error, DBAPIError):
        inner = error.__cause__ or error.__context__
        if not isinstance(inner, FAILURES):
            break
        error = inner
    if isinstance(error, DBAPIError):
        text = str(error.orig)
    elif isinstance(error, urllib3.exceptions.IncompleteRead):
        text = "Connection broken before the reply was complete"
    else:
        text = str(getattr(error, "strerror", None) or error)
    if refusal := _REFUSAL.search(text):
        text = f"the server answers {refusal[1]} ({refusal[2]})"
    return one_line(text) or type(error).__name__


def one_line(text: str) -> str:
    """A library's message on one line, without the password of any URI that it quotes.

    Splitting at spaces is safe, since `locate` has percent-encoded any in the password.
    """
    return " ".join(map(without_passwords, text.split()))[:400].rstrip(".")


def remedy(cause: str, location: Location, usual: str) -> str:
    if "answers 401" in cause and location.uri != location.public_uri:
        return "Check the user and password in the URI, which are used instead of any in the environment."
    remedies = _SERVER_REMEDIES if location.is_server else _DATABASE_REMEDIES
    return next((text for words, text in remedies.items() if words in cause.lower()), usual)
