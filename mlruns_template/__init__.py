"""The text from which a new store is made: its experiments, their descriptions and their saved views."""
