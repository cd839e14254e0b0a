"""Names that tests/conftest.py and analyses/rejudging.py still ask for."""

from pgmech.store.mirror.figures import retreat_figure, trajectory_figure  # noqa: F401


def draw_history(*_: object) -> object:
    return None
