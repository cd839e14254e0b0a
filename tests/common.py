"""Small specs and checks that many tests share."""

import pgmech.store  # noqa: F401  (turns MLflow's telemetry off)
from pgmech.runner.request import make_request
from pgmech.training.replica import advance
from pgmech.training.state import initial_state

# Trains in a fraction of a second, and most seeds retreat. Look up which: it depends on the bits.
RETREATING = {
    "length": 5,
    "depth": 2,
    "train_size": 24,
    "batch_size": 4,
    "lr": 0.007,
    "beta1": 0.5,
    "beta2": 0.9,
    "weight_decay": 0.5,
    "epochs": 60,
    "eval_inputs": "all",
}

# For tests of the store, to which it does not matter what is learned.
TINY = {"length": 5, "depth": 2, "train_size": 8, "batch_size": 4, "epochs": 2, "eval_inputs": "all"}


def flags(options=RETREATING, **changes):
    """The same settings for the command line."""
    merged = {name: value for name, value in {**options, **changes}.items() if value is not None}
    return [text for name, value in merged.items() for text in ("--" + name.replace("_", "-"), str(value))]


def expected_digest(seed, **changes):
    """The final weights of an undisturbed replica, by the bare loop."""
    request = make_request(seed, **RETREATING | changes)
    return advance(request.spec, initial_state(request.spec), request.budget)[0].digest


def mlflow_runs(store, kind, deleted_too=False):
    """What MLflow's own client finds."""
    from mlflow import MlflowClient
    from mlflow.entities import ViewType

    client = MlflowClient(store if "://" in str(store) else f"sqlite:///{store}/mlflow.db")
    experiment = client.get_experiment_by_name(f"pgmech-{kind}").experiment_id
    return client, client.search_runs(
        [experiment], run_view_type=ViewType.ALL if deleted_too else ViewType.ACTIVE_ONLY
    )


def assert_tidy(store, replicas):
    """One finished run for each spec and each retreat, and no step of a metric logged twice."""
    client, runs = mlflow_runs(store, "replicas")
    _, events = mlflow_runs(store, "events")
    assert len(runs) == len({run.data.tags["pgmech.key"] for run in runs}) == replicas
    assert len({run.info.run_name for run in events}) == len(events)
    assert len(events) == sum(run.data.metrics["end/retreats"] for run in runs)
    for run in [*runs, *events]:
        assert run.info.status == "FINISHED"
        for key in run.data.metrics.keys() & {"loss", "end/epoch", "aligned/m", "depth", "retreat_epoch"}:
            steps = sorted(point.step for point in client.get_metric_history(run.info.run_id, key))
            assert len(steps) == len(set(steps)), (run.info.run_name, key)
            if key in ("loss", "aligned/m"):
                assert steps == list(range(steps[0], steps[-1] + 1))
