"""Our engines' speed beside stock PyTorch's, measured in one run."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from pgmech.analyses.bench import races
from pgmech.analyses.bench.races import NEVER, Workload
from pgmech.analyses.bench.report import bench_report, engine_row, thread_row
from pgmech.analyses.options import Words
from pgmech.analyses.options.training import BenchOptions
from pgmech.models.build import torch_device
from pgmech.options import checked_integer
from pgmech.progress import Progress, as_progress
from pgmech.public import public
from pgmech.results.display import Displayed
from pgmech.results.report import Report
from pgmech.runner.pool import allowed_cores
from pgmech.runner.request import make_request
from pgmech.spec import Spec
from pgmech.training import simd

WORKLOADS = {
    "epoch": Workload(Spec()),
    "long": Workload(Spec(length=20, train_size=24576, eval_every=NEVER)),
    "memorized": Workload(Spec(length=24, train_size=64, eval_every=NEVER), start=2000),
}
# The checkpoint that `make demo` probes.
HESSIAN = Workload(Spec(init_seed=7, order_seed=8), start=1500)
# The default and the largest stack.
_STACKS = {"cpu": (4, 64), "cuda": (256, 1024)}


@dataclass(frozen=True)
class BenchResult(Displayed):
    """A table is empty if its part was not run."""

    engines: pd.DataFrame
    threads: pd.DataFrame
    hessian: pd.DataFrame
    products: pd.DataFrame
    report: Report


def _workload(name: str, device: str) -> Workload:
    if name == "decoder":
        work = Workload(make_request(task="surface-code", eval_every=NEVER, engine="torch").spec)
    else:
        work = WORKLOADS[name]
    return replace(work, spec=replace(work.spec, device=device))


@public(BenchOptions)
def bench(
    work: Words = ("epoch", "long", "memorized"),
    *,
    repeats: int = 5,
    stack: int | None = None,
    threads: int | None = None,
    compiled: bool = False,
    device: str = "cpu",
    progress: bool | Progress = True,
) -> BenchResult:
    """Time our two engines beside stock PyTorch, taking turns within one run.

    Example:
        >>> pgmech.bench("epoch", repeats=1, stack=1, threads=1).engines.columns[:3].tolist()
        ['work', 'engine', 'ms']
    """
    options = BenchOptions.among(locals())
    progress = as_progress(progress)
    names, device, repeats = options.work, options.device, options.repeats
    torch_device(device)
    usual, most = _STACKS[device]
    stack = checked_integer("stack", options.stack or usual, 1, most)
    threads = options.threads or min(2, allowed_cores())

    loads = [_workload(name, device) for name in names if name != "hessian"]
    obstacle = simd.unsupported(Spec()) or simd.slow_here()
    with_simd, fastest = device == "cpu" and not obstacle, "torch" if obstacle else "simd"
    threaded = with_simd and threads > 1
    steps = len(loads) * (repeats + 1) * (1 + threaded) + (repeats + 3) * ("hessian" in names)
    done = itertools.count(1)

    def ticker(label: str) -> Callable[[], None]:
        return lambda: progress(next(done), steps, label)

    if options.compiled and loads:
        logging.getLogger("pgmech").info("torch.compile takes a minute or more for each kind of work.")
    engines, cores, hessian, products = [], [], [], []
    with _one_core():
        for load in loads:
            state = races.trained(load.spec, load.start, fastest)
            field = [races.stock(load, state)]
            field += [races.stock(load, state, compiled=True)] if options.compiled else []
            field += [races.ours(load, state, "torch", stack=size) for size in sorted({1, stack})]
            field += [races.ours(load, state, "simd")] if with_simd else []
            seconds = races.race(field, repeats, races.clock_for(device), ticker(load.label))
            engines += [engine_row(load, *entry, seconds[0]) for entry in zip(field, seconds, strict=True)]
            if threaded:
                field = [races.ours(load, state, "simd", threads=count) for count in (1, threads)]
                cores.append(
                    thread_row(
                        load, threads, *races.race(field, repeats, time.perf_counter, ticker(load.label))
                    )
                )
        if "hessian" in names:
            state = races.trained(HESSIAN.spec, HESSIAN.start, fastest)
            spec = replace(HESSIAN.spec, device=device)
            hessian = races.hessian_race(spec, state, ticker("Hessian"))
            products = races.product_race(spec, state, repeats, ticker("Hessian products"))

    tables = {
        "engines": pd.DataFrame(engines),
        "threads": pd.DataFrame(cores),
        "hessian": pd.DataFrame(hessian),
        "products": pd.DataFrame(products),
    }
    return BenchResult(**tables, report=bench_report(tables, device, repeats, obstacle, HESSIAN.start))


@contextmanager
def _one_core() -> Iterator[None]:
    usual = torch.get_num_threads()
    try:
        with threadpool_limits(1), torch.random.fork_rng(devices=[]):
            torch.set_num_threads(1)
            yield
    finally:
        torch.set_num_threads(usual)
