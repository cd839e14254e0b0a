"""Running pgmech and servers as real processes."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


@contextmanager
def started(program, *arguments, **options):
    """A process in a group of its own, all of which is killed on the way out."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([BIN / program, *map(str, arguments)], **pipes | options) as process:
        try:
            yield process
        finally:
            for child in descendants(process):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, 9)


def descendants(process):
    try:
        return psutil.Process(process.pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def result_of(process):
    out, err = process.communicate(timeout=180)
    assert process.returncode == 0, err
    return json.loads(out)


@contextmanager
def ui_links(store, *arguments):
    """`pgmech ui`, and what it printed."""
    with started("pgmech", "ui", "--json", "--store", store, *arguments) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield process, json.loads(line)
