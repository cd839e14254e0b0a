"""`tasks` and `models`: what can be trained."""
