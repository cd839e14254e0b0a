"""A light MLflow server on loopback, for the UI."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from typing import IO

from pgmech.errors import PgmechError
from pgmech.store.failures import one_line
from pgmech.store.location import Location

HOST = "127.0.0.1"
_START_SECONDS = 180


def free_port(preferred: int) -> int:
    """`preferred` if nothing listens on it, or else any free port."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, preferred))
        except OSError:
            probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def answers(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=2)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def _last_words(output: IO[bytes]) -> str:
    output.seek(0)
    return one_line((output.read().decode(errors="replace").strip().splitlines() or ["no message"])[-1])


@contextmanager
def serve(location: Location, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run an MLflow server for the length of a `with` block, which starts once the server answers."""
    command = [sys.executable, "-m", "mlflow", "server"]
    command += ["--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--no-serve-artifacts", "--default-artifact-root", location.artifacts("other").as_uri()]
    # The job runner would add nine processes. The URI may hold a password, so it is no argument.
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": location.uri}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        server = subprocess.Popen(
            command,
            env=os.environ | settings,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not answers(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise PgmechError(f"The MLflow server did not start: {_last_words(output)}")
                time.sleep(0.2)
            yield server
            if server.poll():
                raise PgmechError(f"The MLflow server stopped: {_last_words(output)}")
        finally:
            for stop in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                    os.killpg(server.pid, stop)
                    server.wait(5)
