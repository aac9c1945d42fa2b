"""A prediction belongs to the crystal, and not to the way that it was written down."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, graphene, make_supercell
from ase.neighborlist import neighbor_list
from torch import nn
from torch.nn.functional import softplus

from stoker.tasks.crystal.family import GraphDataset
from stoker.tasks.crystal.graphs import Graphs, graph_of
from stoker.tasks.crystal.model import CGCNN, MPNN, element_properties

ELEMENTS = element_properties()


def irregular():
    positions = [[0, 0, 0], [0.45, 0.52, 0.1], [0.2, 0.3, 0.6], [0.8, 0.65, 0.55]]
    return Atoms("FeOOSi", scaled_positions=positions, cell=[3.9, 4.3, 4.8, 82, 95, 101], pbc=True)


def examples():
    # Rock salt has 6 + 12 neighbours. In the Heusler alloy, those that tie are of two elements.
    heusler = bulk("Cu", "fcc", a=5.9)
    heusler += Atoms("AlMnNi", np.outer([1, 2, 3], [5.9 / 4] * 3))
    ordered = bulk("Cu", "bcc", a=2.9, cubic=True).repeat((2, 1, 1))
    ordered.symbols[0] = "Zn"
    lonely = Atoms("Ar", cell=[20, 20, 20], pbc=True)
    return [bulk("NaCl", "rocksalt", a=5.64), heusler, ordered, irregular(), graphene(), lonely]


def graphs(structures):
    return Graphs.joined([graph_of(atoms, 12, 8.0) for atoms in structures])


def batch(structures):
    index = np.arange(len(structures))
    (graph,) = GraphDataset(graphs(structures), index, None).batch(index)
    return graph._make(each.float() if each.is_floating_point() else each for each in graph)


def shuffled(atoms, random):
    return atoms[random.permutation(len(atoms))]


def rotated(atoms, random):
    atoms.rotate(random.uniform(0, 360), random.normal(size=3), rotate_cell=True)
    return atoms


def moved(atoms, random):
    atoms.translate(random.normal(size=3) * 20)
    atoms.positions += random.integers(-3, 3, (len(atoms), 3)) * atoms.pbc @ atoms.cell.array
    return atoms


def recut(atoms, random):
    atoms.set_cell([[1, 3, 0], [0, 1, 0], [0, 0, -1]] @ atoms.cell.array)
    return atoms


def enlarged(atoms, random):
    if not atoms.pbc.all():
        return atoms.repeat((2, 3, 1))
    return make_supercell(atoms, [[1, 1, 0], [-1, 2, 0], [0, 0, 2]])


def rounded(atoms, random):
    """As in a file with four decimals, which breaks every tie and every symmetry."""
    atoms = enlarged(atoms, random)
    atoms.positions += random.uniform(-1e-4, 1e-4, (len(atoms), 3))
    return atoms


@pytest.fixture(params=["mpnn", "cgcnn"])
def predict(request):
    torch.manual_seed(0)
    model = MPNN(ELEMENTS, 4, 16, 2) if request.param == "mpnn" else CGCNN(ELEMENTS, 8, 4, 16, 2)
    return torch.no_grad()(lambda structures: model.eval()(batch(structures)).numpy())


@pytest.mark.parametrize("change", [shuffled, rotated, moved, recut, enlarged, rounded])
def test_a_prediction_is_that_of_the_crystal(predict, change):
    random = np.random.default_rng(0)
    expected, changed = predict(examples()), [change(atoms, random) for atoms in examples()]
    tolerance = 1e-3 if change is rounded else 1e-5
    assert np.abs(predict(changed) - expected).max() < tolerance * expected.std(0).mean() * 10
    if change is not rounded:
        assert graphs(changed).hashes.tolist() == graphs(examples()).hashes.tolist()


def test_batch_mates_change_nothing(predict):
    alone = np.concatenate([predict([atoms]) for atoms in examples()])
    np.testing.assert_allclose(predict(examples()), alone, atol=1e-5)
    assert len(np.unique(alone[:, 0].round(4))) == len(alone)


def test_neighbours_that_tie_share_the_last_places():
    sites, edges = graph_of(bulk("NaCl", "rocksalt", a=5.64, cubic=True), 12, 8.0)
    assert sites.tolist() == [[11, 4], [17, 4]]
    # Six of the other element, and twelve of its own that count for a half each.
    np.testing.assert_allclose(edges[:2, 1:4], [[0, 6, 5.64 / 2**0.5], [1, 6, 2.82]], atol=1e-3)


def test_angles_tell_hexagonal_from_cubic_packing():
    packings = [bulk("Co", "fcc", a=2.5 * 2**0.5), bulk("Co", "hcp", a=2.5, covera=(8 / 3) ** 0.5)]
    assert len(set(graphs(packings).hashes)) == 2


def test_cgcnn_is_the_published_network():
    """Against torch's own layers on every atom's list of neighbours, in training."""
    model = CGCNN(ELEMENTS, 8.0, 1, 64, 3)
    assert sum(each.numel() for each in model.parameters()) == 80_833
    structures = [bulk("Cu", "fcc", a=3.6, cubic=True), bulk("Mg", "hcp", a=3.2, c=5.0)]
    structures += [Atoms("AuCu3", structures[0].positions * 1.1, cell=[3.96] * 3, pbc=True)]
    numbers, lists, lengths = [], [], []
    for atoms in structures:
        centres, others, distances = neighbor_list("ijd", atoms, 5.0)
        for atom in range(len(atoms)):
            nearest = distances[centres == atom].argsort()[:12]
            lists.append(others[centres == atom][nearest] + len(numbers))
            lengths.append(distances[centres == atom][nearest])
        numbers += list(atoms.numbers)
    lengths = torch.tensor(np.array(lengths), dtype=torch.float32)
    edges = torch.exp(-((lengths[..., None] - torch.arange(41) * 0.2) ** 2) / 0.04)
    states = model.embedding(model.features[torch.tensor(numbers) - 1])
    for layer in model.layers:
        ends = states[:, None].expand(-1, 12, -1), states[torch.tensor(np.array(lists))]
        joined = layer.linear(torch.cat([*ends, edges], 2))
        gate, core = nn.BatchNorm1d(128)(joined.flatten(0, 1)).view_as(joined).chunk(2, 2)
        states = softplus(states + nn.BatchNorm1d(64)((gate.sigmoid() * softplus(core)).sum(1)))
    means = torch.stack([each.mean(0) for each in states.split(list(map(len, structures)))])
    expected = model.head(softplus(model.hidden[1](softplus(means))))
    torch.testing.assert_close(model(batch(structures)), expected, atol=5e-4, rtol=0)  # of rounding
