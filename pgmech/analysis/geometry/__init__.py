"""Replica geometry (Sec. 4 and App. C). `analysis.analyse` is the entry; each other module is one concept."""
