"""One cell's dynamics as tables. Times become epochs here, and what is undefined becomes a missing value."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pgmech.analyses.dynamics.cell import CellDynamics
from pgmech.analyses.dynamics.maths.alignment import OBSERVED, Aligned
from pgmech.analyses.dynamics.maths.nishimori import gap_peaks
from pgmech.analyses.dynamics.maths.two_time import REGIMES, TwoTime
from pgmech.analyses.dynamics.outputs import OutputDynamics
from pgmech.spec import Spec
from pgmech.stats.resampling import Mean
from pgmech.training.history import class_of, retreats

Tables = dict[str, pd.DataFrame]


def cell_tables(result: CellDynamics) -> Tables:
    """The tables by name. Those that are undefined for this cell are left out."""
    spec = result.cell.spec
    tables = {
        "replicas": _replicas(result),
        "over_time": _trajectories(spec, result.over_time, "epoch"),
        "gap": _gap(result),
        "gap_peaks": _peaks(result),
    }
    if result.crossing:
        tables["crossing"] = _trajectories(spec, result.crossing, "tau")
    if result.retreat and spec.positions > 1:
        tables |= _retreat(result, result.retreat)
    if result.outputs:
        tables |= _outputs(spec, result.outputs)
    return tables


def _numbers(values: Any) -> Any:
    """A masked array as a pandas column, in which the masked entries are missing values."""
    data, mask = np.ma.getdata(values).astype(np.float64), np.ma.getmaskarray(values)
    return pd.arrays.FloatingArray(data.flatten(), mask.flatten())


def _columns(**means: Mean) -> dict[str, Any]:
    """The columns `NAME` and `NAME_se` of each curve, as `Estimate.columns` gives them for one number."""
    columns: dict[str, Any] = {}
    for name, mean in means.items():
        columns |= {name: _numbers(mean.value), f"{name}_se": _numbers(mean.se)}
    return columns


def _epochs(spec: Spec, updates: ArrayLike) -> Any:
    """Updates as epochs, which stay integers if all of them are whole."""
    whole, rest = np.divmod(updates, spec.updates_per_epoch)
    return np.divide(updates, spec.updates_per_epoch) if rest.any() else whole


def _joined(parts: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.concat(map(pd.DataFrame, parts), ignore_index=True)


def _trajectories(spec: Spec, aligned: Aligned, time: str) -> pd.DataFrame:
    means = {name: aligned.mean(name) for name in (*OBSERVED, *["train_block_acc"] * spec.track_train)}
    return pd.DataFrame({time: _epochs(spec, aligned.tau), "n": aligned.n, **_columns(**means)})


def _replicas(result: CellDynamics) -> pd.DataFrame:
    settings, rows = result.settings, []
    origins = [aligned.origins if aligned else {} for aligned in (result.crossing, result.retreat)]
    for i, member in enumerate(result.cell.members):
        events = retreats(member.history, settings.thresholds)
        crossing, retreat = (result.cell.spec.epoch(own[i]) if i in own else None for own in origins)
        rows.append(
            {
                "seed": member.seed,
                "run_id": member.replica.run_id,
                "endpoint_class": class_of(result.cell.spec, member.history, settings.thresholds),
                "crossing_epoch": crossing,
                "retreat_epoch": retreat,
                "retreats": len(events),
                "recoveries": sum(event.recovery is not None for event in events),
                "gap_peaks": len(gap_peaks(member.history, settings.band)),
            }
        )
    table = pd.DataFrame(rows).astype({"crossing_epoch": "Float64", "retreat_epoch": "Float64"})
    if result.fit:
        fits = {i: result.cell.spec.epoch(update) for i, update in result.fit.origins.items()}
        table["fit_epoch"] = pd.Series(fits, dtype="Float64")
    return table


def _gap(result: CellDynamics) -> pd.DataFrame:
    return _joined(
        [
            {"pool": name, "n": int(pool.within.n), "observations": pool.observations, "peaks": pool.peaks}
            | _columns(within=pool.within, above=pool.above, delta_n=pool.delta_n)
            for name, pool in result.gap.items()
        ]
    )


def _peaks(result: CellDynamics) -> pd.DataFrame:
    parts, crossings = [], result.crossing.origins if result.crossing else {}
    for i, member in enumerate(result.cell.members):
        peaks = member.history[gap_peaks(member.history, result.settings.band)]
        parts.append(
            {"seed": member.seed, "epoch": _epochs(result.cell.spec, peaks["update"])}
            | {name: peaks[name] for name in ("delta_n", "block_acc", result.settings.thresholds.curve)}
            | {"after_crossing": peaks["update"] >= crossings.get(i, np.inf)}
        )
    return _joined(parts)


def _retreat(result: CellDynamics, aligned: Aligned) -> Tables:
    spec = result.cell.spec
    tau, seeds = _epochs(spec, aligned.tau), np.array([result.cell.members[i].seed for i in aligned.origins])
    profiles = {"m": "m_by_position", "q": "q_self_by_position"}
    group = {f"j_{name}": aligned.group_frontier(profile) for name, profile in profiles.items()}
    accuracies = "block_acc", result.settings.thresholds.curve
    means = {name: aligned.mean(name) for name in (*accuracies, "delta_n")}
    m, q_self = map(aligned.mean, profiles.values())
    places = {"tau": tau.repeat(spec.positions), "position": np.tile(np.arange(spec.positions), len(tau))}
    present = aligned.rows >= 0
    replica, time = np.nonzero(present)
    own = {f"j_{name}": aligned.frontiers(profile) for name, profile in profiles.items()}
    own |= {name: aligned.values(name) for name in accuracies}
    return {
        "frontiers": pd.DataFrame({"tau": tau, "n": aligned.n, **_columns(**group, **means)}),
        "profiles": pd.DataFrame({**places, "n": m.n.ravel(), **_columns(m=m, q_self=q_self)}),
        "replica_frontiers": pd.DataFrame(
            {"seed": seeds[replica], "tau": tau[time]} | {name: _numbers(own[name][present]) for name in own}
        ),
    }


def _outputs(spec: Spec, outputs: OutputDynamics) -> Tables:
    over_time, by_waiting, by_regime, persistence = [], [], [], []
    for window, result in outputs.two_time.items():
        if outputs.shared:
            where = {"window": window, "epoch": _epochs(spec, outputs.times), "n": len(outputs.seeds)}
            over_time.append(where | _columns(**outputs.overlaps[window], cross_cosine=result.cross))
        by_waiting += [{"window": window} | part for part in _by_waiting(spec, result)]
        for regime, found in result.by_regime.items():
            seen, where = found.pairs > 0, {"window": window, "regime": regime}
            by_regime.append(
                where
                | {
                    "lag": _epochs(spec, result.lags[seen]),
                    "n": found.overlap.n[seen],
                    "pairs": found.pairs[seen],
                }
                | _columns(c=found.overlap[seen])
                | {"staying_n": found.staying.n[seen], "staying_pairs": found.staying_pairs[seen]}
                | _columns(staying_c=found.staying[seen])
            )
            decay = [found.decay_lag, *(found.decay_lag_ci or (None, None))]
            lag, low, high = (None if updates is None else spec.epoch(updates) for updates in decay)
            persistence.append(
                where
                | {"cross_n": int(found.cross.n), "cross_pairs": found.cross_pairs}
                | _columns(cross_cosine=found.cross)
                | {
                    "decay_lag": pd.array([lag], "Float64"),
                    "decay_lag_ci": [found.decay_lag_ci and (low, high)],
                }
            )
    parts = {
        "overlaps": over_time,
        "two_time": by_waiting,
        "two_time_by_regime": by_regime,
        "decay": persistence,
    }
    return {name: _joined(rows) for name, rows in parts.items() if rows}


def _by_waiting(spec: Spec, result: TwoTime) -> list[dict[str, Any]]:
    parts = []
    for which, start in enumerate(result.waiting):
        # A long run would give millions of rows, so past the first 200 lags they are log-spaced.
        later = start + np.unique(np.geomspace(1, len(result.times) - start, 500).round().astype(int)) - 1
        later = np.union1d(later, np.arange(start, len(result.times))[:200])
        lags = _epochs(spec, result.times[later] - result.times[start])
        for regime in (None, *(REGIMES[i] for i in np.unique(result.regimes[:, start]))):
            curve = result.curve(which, regime)[later]
            where = {"regime": regime or "any", "waiting": spec.epoch(result.times[start])}
            parts.append(where | {"lag": lags, "n": curve.n} | _columns(c=curve))
    return parts
