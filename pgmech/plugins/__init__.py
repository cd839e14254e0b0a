"""Tasks, models and probes by name, both pgmech's and the user's. Nothing here imports anything slow."""
