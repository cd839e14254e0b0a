import os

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
