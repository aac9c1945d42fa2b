import numpy as np
import pytest
import torch

from stoker.tasks.skeleton.config import LAYOUTS, Topology
from stoker.tasks.skeleton.model import EfficientGCN, Norm

NTU = torch.tensor(LAYOUTS["ntu25"].adjacency())


@pytest.mark.parametrize(
    ("layer", "counts"),
    [("sg", [306_201, 534_465, 1_119_945]), ("epsep", [345_333, 814_401, 2_055_585])],
)
def test_the_models_have_the_published_sizes(layer, counts):
    models = [EfficientGCN(60, NTU, scale=scale, layer=layer) for scale in (0, 2, 4)]
    assert [sum(p.numel() for p in model.parameters()) for model in models] == counts


def test_ntus_graph_is_the_published_one(direct):
    assert (NTU > 0).sum((1, 2)).tolist() == [25, 48, 54]
    assert NTU.sum((1, 2)).tolist() == pytest.approx([1.05837, 1.99623, 2.21837], abs=1e-5)
    assert torch.equal(NTU, direct.adjacency())
    assert [parent + 1 for parent in LAYOUTS["ntu25"].parents()] == direct.PARENTS


def test_own_edges_may_count_from_0_or_1_and_lie_in_pieces():
    edges = [[0, 1], [1, 2], [2, 3], [3, 4], [5, 6]]
    topology = Topology.numbered(edges)
    assert topology == Topology.numbered((np.array(edges) + 1).tolist())
    assert (topology.joints, topology.centre) == (7, 2)
    assert topology.parents() == [1, 2, 2, 2, 3, 5, 5]
    assert Topology.numbered(edges, centre=0).parents()[:5] == [0, 0, 1, 2, 3]


@pytest.mark.parametrize(("scale", "layer"), [(0, "sg"), (2, "epsep")])
def test_outputs_gradients_and_statistics_equal_the_direct_transcriptions(direct, scale, layer):
    torch.manual_seed(0)
    ours = EfficientGCN(7, NTU, scale=scale, layer=layer).double()
    with torch.no_grad():
        for parameter in ours.parameters():  # so that no bias is 0, and no edge weight 1
            parameter.add_(0.1 * torch.randn_like(parameter))
    theirs = direct.Direct(7, scale, layer).double()
    theirs.take_weights(ours)
    inputs, found = torch.randn(2, 3, 6, 7, 25, 2, dtype=torch.float64), []
    for model in (ours, theirs):
        model.dropout.eval()
        (logits := model(inputs)).square().sum().backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        for name, buffer in model.named_buffers():
            if name.endswith("num_batches_tracked"):
                buffer.add_(200)  # until then, ours leaves out the statistics' start
        found.append([logits, *gradients, *model.buffers(), model.eval()(inputs)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("steps", [1, 30])
def test_a_short_training_is_evaluated_with_the_datas_statistics(steps):
    norm, inputs = Norm(3), 0.03 * torch.randn(50, 3, 20, 20) + 0.1
    torch.testing.assert_close(norm.eval()(inputs), torch.nn.BatchNorm2d(3).eval()(inputs))
    for _ in range(steps):
        trained = norm.train()(inputs)
    torch.testing.assert_close(norm.eval()(inputs), trained, atol=5e-3, rtol=0)


def test_the_activation_averages_to_the_predicted_logit():
    model, inputs = EfficientGCN(4, NTU).eval(), torch.randn(3, 3, 6, 8, 25, 2)
    torch.nn.init.normal_(model.classifier.bias)
    found = model.extract_features(inputs)
    assert found["activation"].shape == (3, 8, 25, 2)
    torch.testing.assert_close(found["activation"].mean((1, 2, 3)), model(inputs).amax(1))
    torch.testing.assert_close(model.classifier(found["embeddings"]), model(inputs))


def test_options_take_effect():
    model = EfficientGCN(4, NTU, num_inputs=1, attention=False, dropout=0.5)
    assert not any("attention" in name for name, _ in model.named_modules())
    assert model.dropout.p == 0.5
    assert model(torch.randn(1, 1, 6, 3, 25, 1)).shape == (1, 4)
