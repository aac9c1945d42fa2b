"""The zoo's models and data, written as tutorials write them and with no thought of Stoker."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from benchmarks.images import normalised
from benchmarks.workloads import Pair, Workload, classification, mlp, sentences


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _mislabelled(labels: Tensor, classes: int) -> Tensor:
    """A third are random, which gives every contender the same loss to reach."""
    generator = torch.Generator().manual_seed(1)
    others = torch.randint(classes, labels.shape, generator=generator)
    return torch.where(torch.rand(labels.shape, generator=generator) < 1 / 3, others, labels)


class Factorisation(nn.Module):
    def __init__(self, users: int, items: int, width: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, pairs: Tensor) -> Tensor:
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


def ratings(rows: int, users: int, items: int) -> Pair:
    draw = partial(torch.randn, generator=(generator := _seeded()))
    user, item = (torch.randint(count, (rows,), generator=generator) for count in (users, items))
    liking = (draw(users, 4)[user] * draw(items, 4)[item]).sum(1) / 2
    return torch.stack([user, item], 1), liking + 0.5 * draw(rows)


def conv1d(channels: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(channels, 16, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Conv1d(16, 32, 5, padding=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(32, classes),
    )


def signals(rows: int, channels: int, length: int, classes: int, *, by_time: bool = False) -> Pair:
    """Noisy waves, whose frequency tells the class."""
    generator, labels = _seeded(), torch.arange(rows) % classes
    phases = 7 * torch.rand(rows, channels, 1, generator=generator)
    waves = torch.sin(0.4 * (1 + labels[:, None, None]) * torch.arange(length) + phases)
    waves += 0.3 * torch.randn(waves.shape, generator=generator)
    return waves.mT.contiguous() if by_time else waves, _mislabelled(labels, classes)


class LeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        x = F.relu(self.fc1(torch.flatten(x, 1)))
        return self.fc3(F.relu(self.fc2(x)))


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], features: int, width: int, classes: int) -> None:
        super().__init__()
        self.rnn, self.head = kind(features, width, batch_first=True), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        outputs, _ = self.rnn(x)
        return self.head(outputs[:, -1])


class Autoencoder(nn.Module):
    def __init__(self, pixels: int, hidden: int, latent: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(pixels, hidden), nn.ReLU())
        self.mean, self.log_variance = nn.Linear(hidden, latent), nn.Linear(hidden, latent)
        self.decoder = nn.Sequential(mlp(latent, hidden, pixels), nn.Sigmoid())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.encoder(x)
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        code = mean + torch.randn_like(mean) * torch.exp(0.5 * log_variance)
        return self.decoder(code), mean, log_variance


def evidence_bound(model: nn.Module, x: Tensor) -> Tensor:
    rebuilt, mean, log_variance = model(x)
    divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
    return (F.binary_cross_entropy(rebuilt, x, reduction="sum") + divergence) / len(x)


def patterns(rows: int, pixels: int) -> tuple[Tensor]:
    draw = partial(torch.randn, generator=_seeded())
    return ((draw(rows, 4) @ draw(4, pixels) + 0.5 * draw(rows, pixels) > 1).float(),)


class UNet(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.down1, self.down2 = self._block(1, width), self._block(width, 2 * width)
        self.middle, self.pool = self._block(2 * width, 4 * width), nn.MaxPool2d(2)
        self.grow2 = nn.ConvTranspose2d(4 * width, 2 * width, 2, stride=2)
        self.grow1 = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.up2, self.up1 = self._block(4 * width, 2 * width), self._block(2 * width, width)
        self.head = nn.Conv2d(width, classes, 1)

    @staticmethod
    def _block(before: int, after: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(before, after, 3, padding=1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(inplace=True),
            nn.Conv2d(after, after, 3, padding=1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(inplace=True),
        )

    def forward(self, x: Tensor) -> Tensor:
        fine = self.down1(x)
        coarse = self.down2(self.pool(fine))
        x = self.middle(self.pool(coarse))
        x = self.up2(torch.cat([coarse, self.grow2(x)], 1))
        return self.head(self.up1(torch.cat([fine, self.grow1(x)], 1)))


def blobs(rows: int, side: int) -> Pair:
    draw = partial(torch.randn, generator=_seeded())
    field = F.interpolate(draw(rows, 1, 4, 4), side, mode="bilinear")
    return field + 0.3 * draw(field.shape), _mislabelled((field[:, 0] > 0).long(), 2)


class GraphNetwork(nn.Module):
    def __init__(self, features: int, width: int, rounds: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(features, width), mlp(width, width, 1)
        self.messages = nn.ModuleList(nn.Linear(width, width) for _ in range(rounds))
        self.updates = nn.ModuleList(nn.Linear(width, width) for _ in range(rounds))

    def forward(self, nodes: Tensor, edges: Tensor, owners: Tensor, graphs: int) -> Tensor:
        x, (senders, receivers) = self.embed(nodes), edges
        for message, update in zip(self.messages, self.updates, strict=True):
            heard = torch.zeros_like(x).index_add_(0, receivers, message(x)[senders])
            x = F.relu(update(x) + heard)
        return self.head(x.new_zeros(graphs, x.shape[1]).index_add_(0, owners, x) / 10)[:, 0]


def graph_error(
    model: nn.Module, nodes: Tensor, edges: Tensor, owners: Tensor, y: Tensor
) -> Tensor:
    return F.mse_loss(model(nodes, edges, owners, len(y)), y)


def rings(count: int, features: int) -> tuple[Tensor, Tensor, Tensor]:
    """The nodes of each graph, padded; how many it has; its target."""
    draw = partial(torch.randn, generator=(generator := _seeded()))
    nodes, sizes = draw(count, 24, features), torch.randint(8, 25, (count,), generator=generator)
    total = (nodes[..., 0] * (torch.arange(24) < sizes[:, None])).sum(1) / 4
    return nodes, sizes, total + 0.5 * draw(count)


class Graphs(Dataset[tuple[Tensor, Tensor, Tensor]]):
    def __init__(self, nodes: Tensor, sizes: Tensor, targets: Tensor) -> None:
        self.graphs = []
        for own, size, target in zip(nodes, sizes.tolist(), targets, strict=True):
            ring = torch.stack([torch.arange(size), torch.arange(size).roll(1)])
            self.graphs.append((own[:size], torch.cat([ring, ring.flip(0)], 1), target))

    def __len__(self) -> int:
        return len(self.graphs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.graphs[index]


def join_graphs(graphs: list[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, ...]:
    """One graph of them all, so hardly two batches have the same shape."""
    nodes, edges, targets = zip(*graphs, strict=True)
    sizes = torch.tensor([len(each) for each in nodes])
    starts = (sizes.cumsum(0) - sizes).tolist()
    joined = torch.cat([each + start for each, start in zip(edges, starts, strict=True)], 1)
    return torch.cat(nodes), joined, torch.repeat_interleave(sizes), torch.stack(targets)


def field(width: int) -> nn.Module:
    hidden = [each for _ in range(2) for each in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(nn.Linear(2, width), nn.Tanh(), *hidden, nn.Linear(width, 1))


def heat_residual(model: nn.Module, points: Tensor, measured: Tensor) -> Tensor:
    """u_t = 0.1 u_xx, beside noisy measurements of u."""
    points = points.clone().requires_grad_()
    u = model(points)
    (slopes,) = torch.autograd.grad(u, points, torch.ones_like(u), create_graph=True)
    (bends,) = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)
    return F.mse_loss(u, measured) + (slopes[:, 1] - 0.1 * bends[:, 0]).pow(2).mean()


def temperatures(rows: int) -> Pair:
    points = 2 * torch.rand(rows, 2, generator=(generator := _seeded())) - 1
    u = torch.sin(2 * points[:, :1]) * torch.exp(-0.4 * points[:, 1:])
    return points, u + 0.3 * torch.randn(rows, 1, generator=generator)


_ENCODER = MappingProxyType(
    {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
)


def bert(vocabulary: int, classes: int) -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=vocabulary, max_position_embeddings=64, num_labels=classes, **_ENCODER
    )
    return BertForSequenceClassification(config)


def bert_loss(model: nn.Module, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=tokens, attention_mask=mask, labels=labels).loss


def padded_sentences(rows: int, vocabulary: int, length: int, classes: int) -> tuple[Tensor, ...]:
    """From a quarter of the length to all of it. The second token tells the class."""
    tokens, _ = sentences(rows, vocabulary - 1, length, classes)
    lengths = torch.randint(length // 4, length + 1, (rows, 1), generator=_seeded())
    mask = (torch.arange(length) < lengths).long()
    tokens[:, 0], tokens[:, 1] = 0, 1 + torch.arange(rows) % classes
    tokens[:, 2:] = tokens[:, 2:].clamp(min=classes + 1)
    return (tokens + 1) * mask, mask, _mislabelled(torch.arange(rows) % classes, classes)


def gpt2(vocabulary: int) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": vocabulary, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))


def next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens).loss


def walks(rows: int, vocabulary: int, length: int) -> tuple[Tensor]:
    """Each token is one of the eight after the one before it."""
    strides = torch.randint(1, 9, (rows, length), generator=_seeded())
    return ((strides.cumsum(1) + torch.arange(rows)[:, None]) % vocabulary,)


def vit(classes: int) -> nn.Module:
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=28, patch_size=7, num_channels=1, num_labels=classes, **_ENCODER)
    return ViTForImageClassification(config)


def vit_loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return model(pixel_values=images, labels=labels).loss


_digits = partial(normalised, 4_096, (1, 28, 28), 28)
_series = partial(signals, 4_096, 8, 24, 4, by_time=True)

# Model, data, loss, batch size and epochs: each fit takes a peer two or three seconds.
ZOO: Mapping[str, Workload] = MappingProxyType(
    {
        "mlp": Workload(
            partial(mlp, 20, 64, 64, 5),
            partial(classification, 16_384, 20, 5),
            "cross_entropy",
            64,
            10,
        ),
        "embeddings": Workload(
            partial(Factorisation, 300, 500, 32),
            partial(ratings, 65_536, 300, 500),
            "mse",
            256,
            6,
            5e-3,
        ),
        "conv1d": Workload(
            partial(conv1d, 3, 4), partial(signals, 4_096, 3, 128, 4), "cross_entropy", 32, 12
        ),
        "lenet": Workload(LeNet, _digits, "cross_entropy", 64, 10),
        "lstm": Workload(partial(Recurrent, nn.LSTM, 8, 48, 4), _series, "cross_entropy", 32, 12),
        "gru": Workload(partial(Recurrent, nn.GRU, 8, 48, 4), _series, "cross_entropy", 32, 8),
        "vae": Workload(
            partial(Autoencoder, 256, 128, 8), partial(patterns, 8_192, 256), evidence_bound, 64, 12
        ),
        "unet": Workload(partial(UNet, 8, 2), partial(blobs, 512, 32), "cross_entropy", 8, 5),
        "graphs": Workload(
            partial(GraphNetwork, 8, 32, 3),
            partial(rings, 4_096, 8),
            graph_error,
            32,
            8,
            dataset=Graphs,
            collate=join_graphs,
        ),
        "pinn": Workload(partial(field, 32), partial(temperatures, 16_384), heat_residual, 128, 12),
        "bert": Workload(
            partial(bert, 1_000, 4),
            partial(padded_sentences, 8_192, 1_000, 24, 4),
            bert_loss,
            16,
            1,
        ),
        "gpt2": Workload(
            partial(gpt2, 128), partial(walks, 6_144, 128, 24), next_token_loss, 16, 1
        ),
        "vit": Workload(partial(vit, 10), _digits, vit_loss, 16, 2),
    }
)
