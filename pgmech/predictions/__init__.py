"""The predictions of a set of replicas: from a cell of an ensemble, from arrays, or from files."""
