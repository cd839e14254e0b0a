import gc
import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest
from processes import wait_for

from pgmech.errors import PgmechError
from pgmech.runner.pool import allowed_cores, open_pool
from pgmech.training import memory


def test_a_failed_map_leaves_nothing_for_the_next():
    with open_pool(2) as pool:
        with pytest.raises(ZeroDivisionError):
            list(pool.map(divmod, [(1, 0), (7, 2), (9, 2)]))
        assert sorted(pool.map(abs, [(-1,), (-2,)])) == [(0, 1), (1, 2)]


@pytest.mark.slow
def test_a_task_that_always_kills_its_worker_is_given_up():
    with open_pool(2) as pool, pytest.raises(PgmechError, match="kept dying"):
        list(pool.map(os._exit, [(1,)]))


@pytest.mark.slow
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


def test_a_daemonic_process_does_the_work_itself(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with open_pool(2) as pool:
        assert list(pool.map(os.getpid, [()])) == [(0, os.getpid())]


@pytest.mark.slow
def test_workers_ignore_ctrl_c_from_their_first_moment(capfd):
    with open_pool(2) as pool:
        pool.submit(None, os.getpid)
        workers = [child.pid for child in multiprocessing.active_children()]
        for _ in range(10):
            for worker in workers:
                os.kill(worker, signal.SIGINT)
            time.sleep(0.02)
        assert pool.take()[1].result() in workers
    assert capfd.readouterr() == ("", "")
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


@pytest.mark.slow
def test_threads_and_open_files_grow_with_neither_tasks_nor_pools():
    def held():
        return psutil.Process().num_fds(), threading.active_count()

    def work(tasks):
        with open_pool(2) as pool:
            return max(held() for _ in pool.map(abs, [(1,)] * tasks))

    gc.disable()  # The command seldom collects.
    try:
        files, threads = work(2)
        most = work(200)
        assert most[0] <= files + 2 and most[1] <= threads + 1
        wait_for(lambda: held() < (files, threads), 5)
    finally:
        gc.enable()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out the control groups of a machine with 64 cores."""
    monkeypatch.setattr("loky.cpu_count", lambda: 64)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)

    def lay_out(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return lay_out


CGROUPS = {
    "v2, limited above its own group": {
        "own": "0::/slurm/job/step",
        "slurm/cpu.max": "800000 100000",
        "slurm/job/cpu.max": "250000 100000",
        "slurm/job/memory.max": 10**8,
        "slurm/job/step/cpu.max": "max 100000",
        "slurm/job/step/memory.max": "max",
        "slurm/other/cpu.max": "100000 100000",
    },
    "v1, with a group for each controller": {
        "own": "4:memory:/job/step\n3:cpuset:/other\n2:cpu,cpuacct:/job\n0::/",
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/job/cpu.cfs_quota_us": 150000,
        "cpu/job/cpu.cfs_period_us": 50000,
        "memory/job/memory.limit_in_bytes": 10**8,
        "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
    },
    "a container that sees its group as the root": {
        "own": "0::/docker/abc",
        "cpu.max": "300000 100000",
        "memory.max": 10**8,
    },
}


@pytest.mark.parametrize("layout", CGROUPS)
def test_control_groups_limit_cores_and_memory(machine, layout):
    machine(CGROUPS[layout])
    assert (allowed_cores(), memory.memory_limit()) == (3, 10**8)


@pytest.mark.parametrize(
    ("per_task", "on_node", "cores"), [("4", "16", 4), ("", "16", 16), ("128", "", 64), ("0", "2(x3)", 64)]
)
def test_slurm_limits_cores(machine, monkeypatch, per_task, on_node, cores):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", per_task)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", on_node)
    assert allowed_cores() == cores
