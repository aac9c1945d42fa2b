"""Runs with `fsdp`. One process has nothing to shard, so its outcomes are the unsharded ones."""

import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import stoker

RANK, SIZE = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
WORDS = torch.randint(11, (37 + 7, 5), generator=torch.Generator().manual_seed(0))
# Batches of 12, 12, 12 and 1: a process has fewer passes than another, and then none at all.
TRAIN, VALID = ((part, part.sum(1) % 11) for part in WORDS.split(37))
USUAL = {
    "fsdp": True,
    "loss": "cross_entropy",
    "metrics": ["accuracy"],
    "batch_size": 12,
    "eval_batch_size": 2,
    "epochs": 2,
    "optimizer": {"type": "adamw", "lr": 0.01, "eps": 1e-4},
    "compile": False,
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.wide, self.narrow = nn.LayerNorm(8), nn.Linear(8, 13), nn.Linear(13, 8)
        self.gate = nn.Parameter(torch.ones(1))  # too short to go round

    def forward(self, values):
        return values + self.gate * self.narrow(F.gelu(self.wide(self.norm(values))))


class Tied(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.head.weight, self.recomputes = self.embed.weight, recomputes
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.last = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True))
        self.spare = nn.Linear(2, 2)

    def forward(self, words):
        values = self.embed(words)
        for block in self.blocks:
            recomputes = self.recomputes and self.training
            values = checkpoint(block, values, use_reentrant=False) if recomputes else block(values)
        return self.head(self.last(values).mean(1))


class Skipping(Tied):
    def forward(self, words):
        return self.head(self.blocks[RANK % 2](self.embed(words)).mean(1))


class Reaching(Tied):
    def forward(self, words):
        return self.head(self.blocks[0].narrow(self.blocks[1].wide(self.embed(words))).mean(1))


class Dropping(Tied):
    def forward(self, words):
        values = self.embed(words)
        for block in self.blocks[: 1 + RANK]:
            values = block(values)
        return self.head(values.mean(1))


class Choosing(Tied):
    def forward(self, words):
        return self.head([block(self.embed(words)) for block in self.blocks][RANK % 2].mean(1))


class Holding(Tied):
    def __init__(self):
        super().__init__()
        self.decayed = [self.embed.weight]

    def forward(self, words):
        return super().forward(words) * self.decayed[0].square().sum()


class Stashing(Block):
    def forward(self, values):
        output = super().forward(values)
        self.extra = self.wide(values).square().mean()
        return output


class Stashed(Tied):
    def __init__(self):
        super().__init__()
        self.blocks[1] = Stashing()

    def forward(self, words):
        return super().forward(words) * vars(self.blocks[1]).pop("extra")


class Aliased(Tied):
    def __init__(self):
        super().__init__()
        self.head.weight = nn.Parameter(self.embed.weight.data)


class Halving(Tied):
    def state_dict(self, **how):
        return {key: value.half() for key, value in super().state_dict(**how).items()}


class Constrained(Block):
    """It changes its own weights, and has one that only some samples use."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Parameter(torch.ones(8))

    def forward(self, values, words):
        self.wide.weight.data.clamp_(-0.2, 0.2)
        self.narrow.weight.data = self.narrow.weight.data.clamp(-0.1, 0.1)
        self.norm.requires_grad_(True)
        values, is_rare = super().forward(values), words[:, :1, None] == 0
        return {"values": (values + is_rare * self.rare if is_rare.any() else values)[:]}


class Positions(nn.Embedding):
    def forward(self):
        return self.weight


class Habits(Tied):
    def __init__(self):
        super().__init__()
        self.blocks[0] = checkpoint_wrapper(self.blocks[0])  # whose state has other keys
        self.odd = nn.ModuleList([Positions(5, 8), Constrained()])
        self.odd[1].norm.requires_grad_(False)
        self.odd[1].wide.bias.register_hook(lambda gradient: gradient * (torch.arange(13) % 2))

    def forward(self, words):
        values = self.odd[1](self.embed(words) + self.odd[0](), words)["values"].relu_()
        values = checkpoint(self.blocks[1], self.blocks[0](values), use_reentrant=self.training)
        return self.head(values.mean(1))


class Recurrent(Tied):
    def __init__(self):
        super().__init__()
        self.memory = nn.GRU(8, 8, batch_first=True)

    def forward(self, words):
        return self.head(self.memory(self.embed(words))[0].mean(1))


class Attending(Tied):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 9, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        nn.utils.parametrizations.weight_norm(self.last[0])

    def forward(self, words):
        is_padding = torch.arange(5) > 1 + words[:, :1] % 4
        values = self.encoder(self.embed(words), src_key_padding_mask=is_padding)
        return self.head(self.last(values[:, 0]))


REFUSED = {
    **dict.fromkeys([Reaching, Holding, Stashed], "outside the `forward` of its block"),
    **dict.fromkeys([Skipping, Dropping, Choosing], "run different blocks"),
    Aliased: "shares its memory",
    Halving: "state_dict does not hold embed.weight",
}


def made(kind=Tied, *arguments):
    torch.manual_seed(0)
    return kind(*arguments)


def outcome(model, train=TRAIN, valid=VALID, **options):
    options = {key: value for key, value in (USUAL | options).items() if value is not None}
    result = stoker.Trainer(model, **options).fit(train, valid)
    logged = result.history.select_dtypes("number")
    kept = [name for name in logged if name.endswith(("loss", "accuracy", "grad_norm"))]
    history = torch.tensor(logged[sorted(kept)].fillna(0).to_numpy())
    return {"weights": model.state_dict(), "metrics": result.metrics, "history": history}


def language_model(lora):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 23, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=11, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    model = made(LlamaForCausalLM, config)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2)) if lora else model
    rows = [{"input_ids": row, "labels": row.masked_fill(row < 3, -100)} for row in WORDS]
    return outcome(model, rows[:37], rows[37:], loss=None, metrics=None, micro_batch=3)


def outcomes(extent):
    clipped = {"clip_norm": 0.3, "clip_value": 0.1, "ema": 0.8, "micro_batch": 3, "batch_size": 13}
    found = {"clipped and averaged": outcome(made(Tied, True), **clipped)}
    if extent != "all":
        return found
    groups = {"type": "rmsprop", "lr": 0.003, "eps": 1e-3, "groups": [{"params": "*.bias"}]}
    thaws = {"params": "blocks.[01]", "until": "3 steps"}
    return found | {
        "plain": outcome(made()),
        "thawed": outcome(made(), freeze=thaws, fsdp="Block"),
        "torch's optimiser": outcome(made(), optimizer=groups, freeze="embed", fsdp="blocks.*"),
        "large steps": outcome(made(), optimizer={"type": "sgd", "lr": 0.2}, epochs=4),
        "recurrent": outcome(made(Recurrent)),
        "attending": outcome(made(Attending)),
        "bf16": outcome(made(), precision="bf16", optimizer={"type": "sgd", "lr": 0.01}),
        "llama": language_model(False),
        "lora": language_model(True),
    }


class Stop:
    def on_step(self, event):
        if str(event.step) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), int(os.environ["STOP_WITH"]))


def kept(directory, stop_at=None, by=signal.SIGINT, **options):
    os.environ.update(STOP_AT=str(stop_at), STOP_WITH=str(int(by)))
    saving = {"checkpoint": {"every": "3 steps"}, "callbacks": [Stop()], "ema": 0.8}
    try:
        return outcome(made(Habits), directory=directory, **saving, **options)
    except KeyboardInterrupt:
        return None


def refusal(model, **options):
    try:
        outcome(model, **options)
    except stoker.ConfigError as error:
        return str(error)
    return None


def copy(source, target):
    if RANK == 0:
        shutil.copytree(source, target)
    dist.barrier()


def main(extent):
    found = {"outcomes": outcomes(extent)}
    if extent == "all":
        from torch.distributed.fsdp import FSDPModule

        with suppress(AttributeError):  # the rest is as on an older torch
            del FSDPModule.set_reduce_scatter_unused_params
    found["unbroken"] = kept(f"unbroken on {SIZE}")
    kept(f"stopped on {SIZE}", stop_at=5)
    copy(f"stopped on {SIZE}", f"resumed on {SIZE}")
    kept(f"resumed on {SIZE}")
    copy(f"stopped on {SIZE}", f"unsharded on {SIZE}")
    found["unsharded"] = kept(f"unsharded on {SIZE}", fsdp=False, find_unused_parameters=True)
    for other in {1, 3} - {SIZE}:
        if Path(f"stopped on {other}").exists():
            copy(f"stopped on {other}", f"from {other} to {SIZE}")
            found[f"from {other}"] = kept(f"from {other} to {SIZE}")
    found["refusals"] = {
        "optimizer": refusal(made(), optimizer="lbfgs"),
        "name": refusal(made(), fsdp="Blok"),
        **{kind.__name__: refusal(made(kind)) for kind in REFUSED},
    }
    torch.save(found, f"{RANK} of {SIZE}.pt")


def families():
    for config in sorted(Path().glob("*.yaml")):
        for runs, fsdp in {"whole": False, "cut": True}.items():
            stoker.train(config, {"fsdp": fsdp}, runs=runs, verbose=0)


if __name__ == "__main__":
    if sys.argv[1] == "families":
        families()
    elif sys.argv[1] == "killed":
        kept("killed", stop_at=5 * (not Path("killed").exists()), by=signal.SIGKILL)
    else:
        main(sys.argv[1])
