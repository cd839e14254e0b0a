"""The options of `runs`."""

from dataclasses import dataclass

from pgmech.options import Options, Rule, as_name, option


@dataclass(frozen=True, kw_only=True)
class RunsOptions(Options):
    ensemble: str | None = option(None, Rule(as_name), "Only this ensemble's replicas.", metavar="NAME")
