from itertools import combinations

import pytest

from pgmech.analyses.contrast.figures import contrast_figure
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
