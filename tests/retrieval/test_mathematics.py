"""Models, losses and scores, against their descriptions written out plainly."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn
from torch.nn import functional as F

from stoker.tasks.retrieval.model import Norm, Packing, TransformerLayer, coot
from stoker.tasks.retrieval.task import (
    Encoded,
    Level,
    Objective,
    Scoring,
    cycle_errors,
    gallery_metrics,
    info_nce,
    max_margin,
)

INFO_NCE, MAX_MARGIN = partial(info_nce, temperature=0.1), partial(max_margin, margin=0.2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def level(count, labels=None, groups=None, noise=1.0):
    first = torch.randn(count, 6)
    numbers, ones = torch.arange(count), torch.ones(count, dtype=int)
    columns = [numbers, numbers if groups is None else groups, ones, ones]
    target = torch.column_stack(columns + ([] if labels is None else [labels]))
    return Level(F.normalize(first), F.normalize(first + noise * torch.randn(count, 6)), target)


def scores_of(pairs, *, by_class=False):
    metrics = gallery_metrics(Scoring(("a", "b"), by_class, 16), Objective(INFO_NCE, 0.0))
    for batch in zip(*(field.split(7) for field in pairs), strict=True):
        for metric in metrics.values():
            metric.update(Encoded(Level(*batch)), batch[2])
    found = {name: metric.compute() for name, metric in metrics.items()}
    return {f"{name}/{part}".rstrip("/"): v for name in found for part, v in found[name].items()}


def hinges(first, second):
    scores, count = first @ second.T, len(first)
    pairs = [(i, j) for i in range(count) for j in range(count) if i != j]
    total = sum(max(0, 0.2 + scores[i, j] - scores[k, k]) for i, j in pairs for k in (i, j))
    return total / count**2


def test_coot_has_the_published_size():
    with torch.device("meta"):
        model = coot({"video": 2048, "text": 1536}, True, width=384, heads=8, dropout=0)
    assert sum(parameter.numel() for parameter in model.parameters()) == 7_604_224


def test_a_layer_is_torchs_own_with_coots_norm():
    values = torch.randn(3, 8) * 3 + 1
    plain = (values - values.mean(1, keepdim=True)) / (values.std(1, keepdim=True) + 1e-6)
    torch.testing.assert_close(Norm(8)(values), plain)

    layer, own = TransformerLayer(8, 2, 0.0), nn.MultiheadAttention(8, 2)
    own.in_proj_weight.data = torch.cat([layer.query.weight, layer.memory.weight])
    own.in_proj_bias.data = torch.cat([layer.query.bias, layer.memory.bias])
    own.out_proj = layer.mix[0]

    def by_hand(queries, steps):
        mixed = layer.after_mix(queries + own(queries, steps, steps)[0])
        return layer.after_feed(mixed + layer.feed(mixed))

    steps, packing = torch.randn(8, 8), Packing.of(np.array([2, 5, 1]))
    each = steps.split([2, 5, 1])
    torch.testing.assert_close(layer(steps, packing), torch.cat([by_hand(s, s) for s in each]))
    crossed = [by_hand(query[None], s) for query, s in zip(values, each, strict=True)]
    torch.testing.assert_close(layer(steps, packing, values), torch.cat(crossed))


def test_info_nce_is_cross_entropy_both_ways():
    pairs = level(9, labels=torch.arange(9) % 2)
    logits, same = pairs.first @ pairs.second.T / 0.1, pairs.target[:, 4:] == pairs.target[:, 4]
    for share in (0.0, 0.3, 1.0):
        wanted = (1 - share) * torch.eye(9) + share * same / same.sum(1)
        expected = (F.cross_entropy(logits, wanted) + F.cross_entropy(logits.T, wanted)) / 2
        torch.testing.assert_close(Objective(INFO_NCE, share)(Encoded(pairs))[0], expected)


def test_coots_loss():
    pairs, contexts, parts, cycle = level(5), level(5), level(30, noise=0.3), torch.rand(5)
    total, terms = Objective(MAX_MARGIN, 0.0, 1.0, 0.01)(Encoded(pairs, contexts, parts, cycle))
    expected = {
        "alignment": sum(hinges(each.first, each.second) for each in (pairs, contexts, parts)),
        "cluster": sum(hinges(side, side) / 2 for side in (*pairs[:2], *parts[:2])),
        "cycle": 0.01 * cycle.mean(),
    }
    assert all(value > 0 for value in expected.values())
    torch.testing.assert_close(terms, expected)
    torch.testing.assert_close(total, sum(expected.values()))


def test_the_cycle_term():
    def weights(query, items):
        return (-(query - items).square().mean(1)).softmax(0)

    def errors(home, away):
        places = torch.arange(len(home)).float()
        arrivals = [weights(weights(each, away) @ away, home) @ places for each in home]
        return (torch.stack(arrivals) - places).square().mean()

    lengths, (clips, sentences) = [3, 1, 5], torch.randn(2, 9, 4)
    stories = zip(clips.split(lengths), sentences.split(lengths), strict=True)
    expected = torch.stack([errors(a, b) + errors(b, a) for a, b in stories])
    found = cycle_errors(clips, sentences, Packing.of(np.array(lengths)))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize("several_labels", [False, True])
def test_scores_over_the_whole_gallery(monkeypatch, by_class, several_labels):
    monkeypatch.setattr("stoker.tasks.retrieval.ranks._BLOCK", 3000)
    monkeypatch.setattr("stoker.tasks.retrieval.ranks._PIECE", 700)
    labels = (torch.rand(120, 9) < 0.15).long() if several_labels else torch.randint(9, (120,))
    hot = (labels if several_labels else F.one_hot(labels)).numpy()
    pairs, kin = level(120, labels), (hot @ hot.T + np.eye(120)) > 0
    found, both = scores_of(pairs, by_class=by_class), (pairs.first @ pairs.second.T).numpy()
    for direction, scores in (("a_to_b", both), ("b_to_a", both.T)):
        hits = np.take_along_axis(kin if by_class else np.eye(120), (-scores).argsort(1), 1)
        ranks = hits.argmax(1)
        expected = {f"r@{k}": (ranks < k).mean() for k in (1, 5, 10, 50)}
        expected |= {"median_rank": math.floor(np.median(ranks)) + 1, "mean_rank": ranks.mean() + 1}
        expected["map"] = average_precision_score(kin, scores, average="samples")
        assert {name: found[f"{name}/{direction}"] for name in expected} == pytest.approx(expected)
    assert found["r@5"] == pytest.approx((found["r@5/a_to_b"] + found["r@5/b_to_a"]) / 2)


def test_an_image_with_several_captions_counts_once():
    images, captions = F.normalize(torch.randn(20, 6)), F.normalize(torch.randn(60, 6))
    owners = torch.arange(60) // 3
    target = level(60, groups=owners).target
    target[:, 2] = torch.arange(60) % 3 == 0
    found = scores_of(Level(images[owners], captions, target))
    to_text = owners[(images @ captions.T).topk(5).indices] == torch.arange(20)[:, None]
    to_image = (captions @ images.T).topk(5).indices == owners[:, None]
    assert found["r@5/a_to_b"] == pytest.approx(to_text.any(1).double().mean())
    assert found["r@5/b_to_a"] == pytest.approx(to_image.any(1).double().mean())
    assert "map" not in found


def test_collapsed_and_broken_embeddings_do_not_score_well():
    target, same = level(30, torch.arange(30) % 3).target, torch.eye(6)[:1].repeat(30, 1)
    found = scores_of(Level(same, same, target))
    assert found["r@10"] == 0 and found["mean_rank"] == 30 and found["map"] < 1 / 3
    assert all(map(math.isnan, scores_of(Level(same, same * math.nan, target)).values()))
