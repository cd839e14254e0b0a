"""The mirror: what shows the record in the MLflow UI, as metrics, retreats' runs, figures and linked pages.

No result is read from it. All of it follows from the record, so it can be left out or cut short, and made up
later. Saving notes what it lacks in the run's `Unshown`.
"""
