"""What the options of every kind of probe have in common."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, cast

from pgmech.errors import NoInputsError, UsageError
from pgmech.options import Options, Rule, checked_integer, flag, option, real, whole
from pgmech.plugins.registry import add
from pgmech.recording import Recording
from pgmech.spec import SEED, Spec

if TYPE_CHECKING:
    from pgmech.probes.result import Result
    from pgmech.probes.subject import Subject

KINDS: dict[str, type[ProbeOptions]] = {}
# Raise it when the copy of a user's model, or its checks, change any probe's numbers.
COPY_VERSION = 1


@dataclass(frozen=True)
class ProbeOptions(Options):
    """A subclass registers the probe in the folder `kind`, and its docstring is the command's help."""

    kind: ClassVar[str]
    # The default inputs where every input can be listed, and where not.
    inputs: ClassVar[tuple[str, str]] = ("heldout", "heldout")
    needs_optimizer: ClassVar[bool] = False
    quick: ClassVar[bool] = True  # Takes less time than starting a worker does.
    # Raise it when the probe's numbers change, so that stored results are not reused.
    version: ClassVar[int] = 1

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls.kind, KINDS[kind] = kind, cls
            add("probe", kind, cls)

    def default_inputs(self, spec: Spec) -> str:
        if isinstance(spec, Recording):
            return "eval"
        from pgmech.data import is_listed, named_inputs  # NumPy is too slow an import for --help.

        name = self.inputs[0] if len(set(self.inputs)) == 1 or is_listed(spec) else self.inputs[1]
        if spec.seal and name == "heldout":
            try:
                named_inputs(spec, name)
            except NoInputsError:  # As where labels are random, and few inputs are possible.
                return "eval"
        return name

    def versions(self, spec: Spec) -> dict[str, int]:
        """What a stored result must match. That of a user's model also depends on how it is copied."""
        users = spec.seal is not None and spec.seal.has_own_model
        return {"version": self.version} | ({"copy_version": COPY_VERSION} if users else {})

    def changes(self) -> dict[str, Any]:
        """What sets a result apart from one with the default options."""
        return {
            name: value for name, value in self.keywords().items() if value != self.declared()[name].default
        }

    def measure(self, subject: Subject) -> Result:
        module = import_module(f"pgmech.probes.{self.kind}.measure")
        return cast("Result", getattr(module, self.kind)(subject, self))

    def result_type(self) -> type[Result]:
        module = import_module(f"pgmech.probes.{self.kind}.result")
        return cast("type[Result]", getattr(module, self.kind.capitalize()))

    def restored(self, saved: Mapping[str, Any]) -> Result:
        """The result whose `to_dict` this is."""
        return self.result_type()(**saved)


def seed_option(of: str) -> Any:
    return option(0, SEED, f"Seed of {of}.")


def layer_option() -> Any:
    help = "The block whose FFN is examined (0 is the first, -1 the last), or a linear layer's name."
    return option(-1, Rule(_block_or_name, metavar="K|NAME"), help)


def _block_or_name(name: str, value: Any) -> int | str:
    if isinstance(value, str) and not re.fullmatch(r"\s*[+-]?\d{1,12}\s*", value):
        if not re.fullmatch(r"[\w.-]+", value):
            raise UsageError(f"{flag(name)} must be a number or the name of a layer, not {value!r}.")
        return value
    return checked_integer(name, int(value) if isinstance(value, str) else value, -256, 255)


def tol_option() -> Any:
    help = "Largest residual of an eigenpair, relative to its eigenvalue."
    return option(2e-3, real(least=1e-14, most=0.5), help)


def restarts_option(default: int) -> Any:
    return option(default, whole(1, 10_000), "ARPACK restarts before it gives up.")
