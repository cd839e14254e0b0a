"""The one figure of the paper that no analysis draws."""

from matplotlib.figure import Figure

from pgmech.cells import Cell
from pgmech.results import style
from pgmech.training.history import retreats


def peaks_figure(cell: Cell) -> Figure:
    """Fig. A1a: the first five runs that retreat, up to then. Circles mark the peak, squares the retreat."""
    figure, (axis,) = style.panels(narrow=True)
    fallen = [member for member in cell.members if retreats(member.history)]
    for place, member in enumerate(fallen[:5]):
        history, event = member.history, retreats(member.history)[0]
        epochs, accuracy = history["update"] / cell.spec.updates_per_epoch, history["block_acc"]
        look = (
            {"color": style.LIGHT_GREY}
            if place
            else {"color": style.BLACK, "zorder": 3, "label": f"seed {member.seed}"}
        )
        axis.plot(epochs[: event.retreat + 1], accuracy[: event.retreat + 1], lw=1, **look)
        for name, mark in style.MOMENT_LOOKS.items():
            at = getattr(event, name)
            axis.plot(epochs[at], accuracy[at], ls="", zorder=4, label=None if place else name, **mark)
    axis.set(xlabel="epoch", ylabel="block accuracy", ylim=(-0.02, 1.03))
    style.legend(axis, loc="upper left")
    return figure
