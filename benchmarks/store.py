"""What the store and the runner cost. Run on a quiet machine, one measure at a time:

python benchmarks/store.py tracking|writer|jobs|memory
python benchmarks/store.py listing STORE ENSEMBLE
"""

import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil

import pgmech
from pgmech.runner.claim import Claim
from pgmech.runner.request import make_request
from pgmech.runner.worker import run_stretch
from pgmech.store.client import Store
from pgmech.store.ensembles import require_roster, write_roster
from pgmech.training.replica import advance
from pgmech.training.state import initial_state


def seconds(call, *arguments, **options):
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def warm_store(folder):
    """An existing store, with every import done."""
    store = Store(folder, create=True)
    pgmech.train(1000, epochs=1, store=store)
    return store


def tracking(folder):
    """A default `train`, less the bare loop."""
    store = warm_store(folder)
    for seed in (7, 0, 1):
        spec = make_request(seed).spec
        bare = seconds(advance, spec, initial_state(spec), 1500)
        tracked = seconds(pgmech.train, seed, threads=1, store=store)
        retreats = len(pgmech.show(f"seed-{seed}", store=store).events)
        print(f"seed {seed}, {retreats} retreats: {bare:.2f} s bare, tracking adds {tracked - bare:.2f} s")


def writer(folder):
    """The command's own time for each replica of a default ensemble, against a worker's."""
    store, writing, working = warm_store(folder), [], []
    for seed in range(8):
        start = time.perf_counter()
        claim = Claim(store, make_request(seed, keep="events"), None)
        job = claim.next_job()
        handed = time.perf_counter()
        run_stretch([job], float("inf"))
        working.append(time.perf_counter() - handed)
        claim.save(job)
        claim.next_job()
        claim.close("FINISHED")
        writing.append(time.perf_counter() - start - working[-1])
    write, work = statistics.mean(writing), statistics.mean(working)
    print(f"{1 / write:.2f} replicas a second; a worker takes {work:.1f} s, so it feeds {work / write:.0f}")


def jobs(folder, count=16):
    """The whole ensemble, the workers' start included."""
    times, digests = {}, set()
    for n in (1, 2):
        store, start = warm_store(folder / str(n)), time.perf_counter()
        result = pgmech.ensemble(range(count), jobs=n, store=store)
        times[n] = time.perf_counter() - start
        digests.add(tuple(result.replicas["weights_digest"]))
    print(f"{count} replicas: {times[1]:.0f} s with one job, {times[2]:.0f} s with two")
    print(f"{times[1] / times[2]:.2f} times the throughput; identical digests: {len(digests) == 1}")


def memory(folder, count=200):
    """The command's resident memory as replicas of the default model, one epoch each, come in."""
    sizes = {}

    def note(done, total, detail):
        sizes[round(done / total * count)] = psutil.Process().memory_info().rss / 1e6

    pgmech.ensemble(range(count), epochs=1, jobs=2, store=folder, progress=note)
    print({done: f"{sizes[done]:.0f} MB" for done in range(count // 5, count + 1, count // 5)})


def listing(folder, source, name, count=2000):
    """Whole commands on a store that holds copies of a real ensemble's runs, all but their metric curves."""
    store = Store(shutil.copytree(source, folder / "store"))
    roster, entries = require_roster(store, name), []
    with closing(sqlite3.connect(store.location.database)) as database, database:
        for seed in range(count):
            entry, copy = roster.entries[seed % len(roster.entries)], uuid.uuid4().hex
            query = "SELECT run_uuid FROM tags WHERE key = 'replica_run_id' AND value = ?"
            events = database.execute(query, [entry.run_id]).fetchall()
            for old, new in [(entry.run_id, copy), *((event, uuid.uuid4().hex) for (event,) in events)]:
                for table in ("runs", "tags", "params", "latest_metrics"):
                    rows = database.execute(f"SELECT * FROM {table} WHERE run_uuid = ?", [old]).fetchall()
                    renamed = {old: new, entry.run_id: copy, entry.spec.key: copy}
                    rows = [[renamed.get(cell, cell) for cell in row] for row in rows]
                    database.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows)
            entries.append(replace(entry, seed=seed, run_id=copy))
    write_roster(store, replace(roster, name="large", entries=tuple(entries)))
    for command in (["runs"], ["events"], ["events", "large"]):
        start = time.perf_counter()
        program = Path(sys.executable).with_name("pgmech")
        out = subprocess.check_output([program, *command, "--store", str(store.location)], text=True)
        print(f"{' '.join(command)}: {out.splitlines()[0]} in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (tracking, writer, jobs, memory, listing)}
    with tempfile.TemporaryDirectory() as scratch:
        measures[sys.argv[1]](Path(scratch), *sys.argv[2:])
