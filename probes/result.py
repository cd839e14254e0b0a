"""What every probe's result offers to the tables and to `contrast`, and a `Reading` of one.

It imports nothing slow.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pgmech.text import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """The base of every probe's result. Fields hold only numbers, text and lists, which survive JSON."""

    # The single numbers that sum a result up: these are logged as metrics, and contrasted.
    SCALARS: ClassVar[tuple[str, ...]] = ()
    # Lists by position that `contrast` averages at the peak and at the retreat.
    PROFILES: ClassVar[tuple[str, ...]] = ()
    # Lists to print side by side. The first of each group labels the rows.
    TABLES: ClassVar[tuple[tuple[str, ...], ...]] = ()
    # The one such group that is printed without --full.
    BRIEF: ClassVar[tuple[str, ...]] = ()

    n_inputs: int
    undefined: dict[str, str] = field(default_factory=dict)  # Why a field is None, or holds a None.
    notes: list[str] = field(default_factory=list)  # What a reader must know before using the numbers.

    def __init_subclass__(cls) -> None:
        setattr(cls, "__repr__", Result.__repr__)  # noqa: B010  # Or `dataclass` would list every field.

    def __repr__(self) -> str:
        shown = [f"{name}={value:.4g}" for name, value in self.scalars().items() if value is not None]
        return f"{type(self).__name__}({', '.join([f'n_inputs={self.n_inputs}', *shown])}, ...)"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        return cls(**saved)

    def scalars(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in self.SCALARS}

    @property
    def over_inputs(self) -> str:
        return f"over {counted(self.n_inputs, 'input')}"

    def findings(self) -> list[str]:
        """The answer in a few sentences. A probe that words none of its own lists its single numbers."""
        parts = [
            f"{name} = {with_error(value, getattr(self, f'{name}_se', None))}"
            for name, value in self.scalars().items()
            if value is not None
        ]
        return [f"Measured {self.over_inputs}: {', '.join(parts)}."] if parts else []

    def figure(self, title: str) -> Figure:
        """A bar for each single number, for a probe that has no figure of its own."""
        from pgmech.results.panels import floats
        from pgmech.results.style import panels

        figure, (axis,) = panels(height=2.2, title=title)
        axis.bar_label(axis.barh(self.SCALARS, floats(list(self.scalars().values()))), fmt="%.4g")
        return figure


@dataclass(frozen=True, kw_only=True, repr=False)
class OwnResult(Result):
    """Of a probe that gives a dict. Each of its `values` is an attribute too."""

    values: dict[str, Any]

    def __post_init__(self) -> None:
        scalars = tuple(name for name, one in self.values.items() if not isinstance(one, list))
        vars(self).update(self.values, SCALARS=scalars)

    def to_dict(self) -> dict[str, Any]:
        return {name: one for name, one in asdict(self).items() if name != "values"} | self.values

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        values = dict(saved)
        shared = {name: values.pop(name) for name in ("n_inputs", "undefined", "notes")}
        return cls(**shared, values=values)


@dataclass(frozen=True)
class Reading:
    """A probe's result at one checkpoint. For a file or a module, the fields that need a run are None."""

    name: str
    inputs: str
    weights_digest: str
    result: Any  # A `Result`, of the class that goes with the probe's kind.
    reused: bool
    run_id: str | None = None
    seed: int | None = None
    epoch: float | None = None
    moment: str = ""  # Such as `peak`, if the epoch was asked for by that word.
    cell: dict[str, Any] = field(default_factory=dict)
    eval_block_acc: float | None = None  # As the run logged it, if it was evaluated then.

    def __repr__(self) -> str:
        when = "" if self.epoch is None else f" at epoch {self.epoch:g}"
        return f"Reading({self.name}{when}: {self.result!r})"

    def values(self) -> dict[str, Any]:
        return {
            **{name: value for name, value in vars(self).items() if name != "result"},
            **self.result.to_dict(),
        }


def with_error(value: float, se: float | None) -> str:
    """A value and any standard error, to as many digits as that supports.

    >>> with_error(0.12771, 0.00512), with_error(1130.2, 48.1), with_error(185.5523, None)
    ('0.128 (SE 0.005)', '1130 (SE 48)', '185.6')
    """
    from pgmech.results.wording import decimals

    if se is None:
        return f"{value:.4g}"
    places = decimals(-2 * se, 2 * se)
    if places is None:
        return f"{value:.4g} (SE {se:.2g})"
    return f"{value:z.{places}f} (SE {se:.{places}f})"


def loss_sentence(loss: float, grad_norm: float, result: Result) -> str:
    return f"The loss is {loss:.4g} and its gradient's norm {grad_norm:.4g}, {result.over_inputs}."


def largest_share(layers: list[str], shares: list[float]) -> str:
    """Such as `layer blocks.0.attn (41%)`."""
    return f"layer {layers[shares.index(max(shares))]} ({max(shares) / sum(shares):.0%})"


def layers_height(layers: list[str]) -> float:
    """The height in inches of a figure with a bar for each layer."""
    from pgmech.results.panels import TALL

    return min(TALL, 1.6 + 0.1 * len(layers))


def late_positions(length: int) -> slice:
    """The second half of the positions: Fig. A1's j ≥ 6 at L = 12."""
    return slice((length + 1) // 2, length)
