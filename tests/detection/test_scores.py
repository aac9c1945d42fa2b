import copy
import math
import pickle

import numpy as np
import pytest
import torch

from stoker.tasks.detection.task import COCO_METRICS, coco_metrics


def image(index, truth, found, **flags):
    """Boxes are (left, top, right, bottom, label), and found ones end in their score."""
    truth, found = torch.tensor(truth).reshape(-1, 5), torch.tensor(found).reshape(-1, 6)
    target = {"boxes": truth[:, :4], "labels": truth[:, 4].long(), "index": torch.tensor(index)}
    output = {"boxes": found[:, :4], "labels": found[:, 4].long(), "scores": found[:, 5]}
    return output, target | {key: torch.tensor(value) for key, value in flags.items()}


def scores(*ranks):
    """As the engine does it: copied, updated on each rank, sent to the first and merged."""
    built, gathered = coco_metrics(["a", "b"]), []
    for images in ranks:
        gathered.append(figures := copy.deepcopy(built))
        for output, target in images:
            for figure in figures.values():
                figure.update([output], [target])
    first, *others = pickle.loads(pickle.dumps(gathered))
    results = {}
    for name, figure in first.items():
        for other in others:
            figure.merge(other[name])
        results |= {f"{name}/{k}".rstrip("/"): value for k, value in figure.compute().items()}
    return results


def test_figures_worked_out_by_hand():
    truth = [[0, 0, 10, 10, 0], [20, 20, 30, 30, 0], [0, 0, 100, 100, 1]]
    found = [[0, 0, 10, 10, 0, 0.9], [50, 50, 60, 60, 0, 0.8], [20, 20, 30, 30, 0, 0.7]]
    result = scores([image(0, truth, [*found, [0, 0, 100, 72, 1, 0.5]]), image(1, [], [])])
    a = (51 + 50 * 2 / 3) / 101  # a precision of 1 up to a recall of 0.5, and then 2/3
    expected = {"map/a": a, "map/b": 0.5, "map50/b": 1, "map75": a / 2, "map": (a + 0.5) / 2}
    expected |= {"map_small": a, "map_large": 0.5, "mar1": 0.5, "mar10": 0.75, "mar_small": 1}
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    assert math.isnan(result["map_medium"]) and COCO_METRICS.keys() <= result.keys()


def test_crowds_and_difficult_boxes_are_neither_missed_nor_false():
    truth = [[0, 0, 10, 10, 0], [50, 50, 90, 90, 0], [0, 50, 9, 59, 0]]
    hit, inside = [0, 0, 10, 10, 0, 0.5], [60, 60, 70, 70, 0, 0.9]
    flags = {"iscrowd": [0, 1, 0], "difficult": [False, False, True]}
    assert scores([image(0, truth, [hit], **flags)])["map"] == pytest.approx(1)
    found = [hit, inside, [0, 50, 9, 59, 0, 0.8]]
    assert scores([image(0, truth, found, **flags)])["map"] == pytest.approx(1)
    # Unlike a crowd, a difficult box does not excuse what merely lies inside it.
    difficult = image(0, truth, [hit, inside], difficult=[False, True, True])
    assert scores([difficult])["map"] == pytest.approx(0.5)


def test_ranks_change_nothing_even_with_tied_scores():
    random = np.random.default_rng(0)
    images = [
        image(n, [[0, 0, 40, 40, n % 2]], [[0, 0, 40, random.uniform(15, 40), n % 2, 0.5]])
        for n in range(9)
    ]
    np.testing.assert_equal(scores(images[1::2], [], images[::2]), scores(images))
    assert 0.1 < scores(images)["map"] < 0.9
