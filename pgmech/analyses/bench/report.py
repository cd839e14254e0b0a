"""What `bench` prints."""

import statistics
from importlib import metadata
from typing import Any

import pandas as pd

from pgmech.analyses.bench import races
from pgmech.analyses.bench.races import Workload
from pgmech.results.report import Report
from pgmech.runner.worker import hardware
from pgmech.spec import Spec
from pgmech.text import counted


def engine_row(
    load: Workload, one: races.Contender, seconds: list[float], stock: list[float]
) -> dict[str, Any]:
    median = statistics.median(seconds)
    speed = {"ms": 1e3 * median, "gflop_per_s": one.flops / median / 1e9}
    return {"work": load.label, "engine": one.name, **speed, **races.speedup(stock, seconds)}


def thread_row(load: Workload, threads: int, alone: list[float], shared: list[float]) -> dict[str, Any]:
    times = {"ms_on_one": 1e3 * statistics.median(alone), "ms": 1e3 * statistics.median(shared)}
    return {"work": load.label, "threads": threads, **times, **races.speedup(alone, shared)}


def bench_report(
    tables: dict[str, pd.DataFrame], device: str, repeats: int, obstacle: str | None, hessian_at: int
) -> Report:
    machine = hardware(Spec(device=device))
    versions = {name: metadata.version(name) for name in ("torch", "numba", "numpy")}
    clock = "processor time on one core" if device == "cpu" else "wall time on the card"
    about = {
        "engines": [
            f"Times are {clock}, per replica: medians of {counted(repeats, 'round')} of taking turns.",
            "A speedup is over the stock loop in the same round; the median and the range are given.",
            "GFLOP/s count the matrix products done. An epoch includes its evaluation, in which our engines "
            "compute a repeated input once.",
        ],
        "threads": ["Threads: the simd engine on one replica, in wall time, which needs an idle machine."],
        "hessian": [
            f"Hessian: {clock}, once each, on the held-out inputs after {hessian_at:,} updates.",
            "The plain method is two ARPACK solves, with the graph rebuilt for each product.",
        ],
        "products": [
            f"Products: the median of {counted(repeats, 'round')} with one random vector. The error is "
            "relative to the plain method in float64. The probe's graphs are built beforehand, untimed.",
        ],
    }
    notes = [note for name, table in tables.items() if len(table) for note in about[name]]
    if len(tables["products"]) and "curvlinops" not in set(tables["products"]["method"]):
        notes.append("The peer curvlinops was left out. `pip install curvlinops-for-pytorch` adds it.")
    if obstacle and device == "cpu":
        notes.append(f"The simd engine was left out: {obstacle}.")
    values = {
        "hardware": machine,
        "device": device,
        "versions": versions,
        "repeats": repeats,
        **tables,
        "notes": notes,
    }
    title = ", ".join([machine, *(f"{name} {version}" for name, version in versions.items())])
    return Report(title, values, tables, notes=notes)
