import os
import time

import pytest

from pgmech.errors import PgmechError
from pgmech.runner.pool import open_pool


def test_a_failed_map_leaves_nothing_for_the_next():
    with open_pool(2) as pool:
        with pytest.raises(ZeroDivisionError):
            list(pool.map(divmod, [(1, 0), (7, 2), (9, 2)]))
        assert sorted(pool.map(abs, [(-1,), (-2,)])) == [(0, 1), (1, 2)]


def test_a_task_that_always_kills_its_worker_is_given_up():
    with open_pool(2) as pool, pytest.raises(PgmechError, match="kept dying"):
        list(pool.map(os._exit, [(1,)]))


def test_renewing_a_worker_that_has_grown_is_silent(monkeypatch, recwarn):
    def grow():
        vars(os).setdefault("ballast", []).append(b"x" * 20_000_000)
        time.sleep(1.1)  # loky looks at a worker's memory once a second.
        return os.getpid()

    monkeypatch.setenv("LOKY_MAX_MEMORY_LEAK_SIZE", "1e7")
    with open_pool(2) as pool:
        workers = {worker for _, worker in pool.map(grow, [()] * 5)}
    assert len(workers) > 2
    assert not recwarn.list
