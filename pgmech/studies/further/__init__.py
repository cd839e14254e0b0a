"""Studies that go beyond the paper. They have findings, and no claims on its scorecard."""
