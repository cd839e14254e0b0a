"""Small specs that many tests share."""

# Trains in a fraction of a second, and most seeds retreat. Look up which: it depends on the bits.
RETREATING = {
    "length": 5,
    "depth": 2,
    "train_size": 24,
    "batch_size": 4,
    "lr": 0.007,
    "beta2": 0.9,
    "epochs": 60,
    "eval_inputs": "all",
}


def flags(options=RETREATING, **changes):
    """The same settings for the command line."""
    merged = {name: value for name, value in {**options, **changes}.items() if value is not None}
    return [text for name, value in merged.items() for text in ("--" + name.replace("_", "-"), str(value))]
