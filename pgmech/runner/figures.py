"""Names that tests/conftest.py still asks for."""

from pgmech.store.mirror.figures import retreat_figure, trajectory_figure  # noqa: F401
