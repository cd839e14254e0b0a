"""The walsh probe: `measure.py` has the function, and `power.py` its mathematics."""
