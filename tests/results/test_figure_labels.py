from itertools import combinations

import pytest

from pgmech.analyses.contrast.report import contrast_figure
from pgmech.results import style


@pytest.mark.parametrize("scale", ["linear", "log"])
def test_labels_of_close_points_cover_neither_each_other_nor_a_point(scale):
    places = {"1": (0.0100, 0.889), "2": (0.0114, 0.897), "3": (0.0114, 0.897), "4": (0.7, 0.6)}
    figure, (axis,) = style.panels(height=3, narrow=True)
    axis.set_xscale(scale)
    axis.plot(*zip(*places.values(), strict=True), "o")
    style.label_points(axis, places)
    figure.draw_without_rendering()

    boxes = [text.get_window_extent() for text in axis.texts]
    assert [text.get_text() for text in axis.texts] == list(places)
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert not any(box.count_contains(axis.transData.transform(list(places.values()))) for box in boxes)


def test_a_contrast_names_its_quantities_in_symbols_or_words():
    rows = [
        {"quantity": name, "change": 1.0, "change_ci": (0.5, 1.5), "n_seeds": 4}
        for name in ("lambda_min", "a_new_probes_number")
    ]
    figure = contrast_figure([], [], rows, "hessian")
    figure.draw_without_rendering()
    assert [axis.get_xlabel() for axis in figure.axes] == [r"$\lambda_\min$", "a new probes number"]


def test_a_long_legend_wraps_to_stay_within_its_panel_and_the_page():
    figure, axes = style.panels(1, 2, height=7)
    for axis in axes:
        for number in range(8):
            axis.plot([0, number], label=f"a rather long label, number {number}")
        style.legend(axis, ncols=8, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    style.legend_below(figure, ncols=16)
    figure.draw_without_rendering()
    left, right, whole = (
        one.get_window_extent() for one in (*(axis.get_legend() for axis in axes), *figure.legends)
    )
    assert 0 <= left.x0 < left.x1 < right.x0 < right.x1 <= figure.bbox.width >= whole.width
