"""The paper's experiments as declarations, and the scorecard. `catalogue` lists the studies."""
