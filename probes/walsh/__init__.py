"""The walsh probe: `measure.py` has the function, and `power.py` its mathematics."""

import pgmech.probes.walsh.measure  # noqa: F401  # It registers the probe.
