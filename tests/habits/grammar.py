"""Small training programs from a grammar of researchers' habits.

A program keeps a number somewhere, uses it somehow, and has someone change it at some time. It has
a few further habits besides. Each `K0`, `K1`… in its source is a knob that an edit may turn.
"""

import random
import textwrap
from collections import defaultdict
from dataclasses import dataclass, field

TEMPLATE = """
import collections, copy, dataclasses, functools, json, math, os, types
import numpy as np, stoker, torch
from torch import nn
from torch.nn import functional as F

{top}

class Net(nn.Module):
    {members}
    def __init__(self):
        super().__init__()
        self.a, self.norm = nn.Linear(4, 6), nn.BatchNorm1d(6)
        self.b, self.c = nn.Linear(6, 6), nn.Linear(6, 1)
        model = self
        {init}

    def forward(self, x):
        model, h = self, self.a(x).tanh()
        {forward}
        return self.c(self.b(h).tanh())[:, 0]

class Objective(stoker.Task):
    def __init__(self):
        task = self
        {task_init}

    def loss(self, model, batch):
        task, (x, y) = self, batch
        out = model(x)
        loss = F.mse_loss(out, y)
        {loss}
        return stoker.Loss(loss * len(x), len(x))

    {task_hooks}

class Change(stoker.Callback):
    def __init__(self):
        {callback_init}

    {hooks}

def collate(samples):
    {collate}
    return tuple(map(torch.stack, zip(*samples)))

TASK = Objective()
"""
DEPTHS = {"top": 0, "members": 4, "hooks": 4, "task_hooks": 4, "collate": 4}

# Where a number is kept: the lines that set it up, and how it is read and written.
PLACES = {
    "attribute": ({"init": "self.{n} = {v}"}, "model.{n}"),
    "layer's attribute": ({"init": "self.b.{n} = {v}"}, "model.b.{n}"),
    "parameter's attribute": ({"init": "self.c.weight.{n} = {v}"}, "model.c.weight.{n}"),
    "class default": ({"members": "{n} = {v}"}, "model.{n}"),
    "class attribute": ({"members": "{n} = {v}"}, "type(model).{n}"),
    "dict": ({"init": "self.{n} = dict(k={v}, layers=[self.a])"}, "model.{n}['k']"),
    "nested list": ({"init": "self.{n} = [[0.0, {v}]]"}, "model.{n}[0][1]"),
    "namespace": ({"init": "self.{n} = types.SimpleNamespace(k={v})"}, "model.{n}.k"),
    "dataclass": (
        {
            "top": "@dataclasses.dataclass\nclass C{n}:\n    k: float",
            "init": "self.{n} = C{n}({v})",
        },
        "model.{n}.k",
    ),
    "slots": (
        {
            "top": "class C{n}:\n    __slots__ = ('k',)",
            "init": "self.{n} = C{n}(); self.{n}.k = {v}",
        },
        "model.{n}.k",
    ),
    "property": (
        {
            "members": "{n} = property(lambda s: s._{n}, lambda s, v: setattr(s, '_{n}', v))",
            "init": "self.{n} = {v}",
        },
        "model.{n}",
    ),
    "rebound tensor": ({"init": "self.{n} = torch.tensor({v})"}, "model.{n}"),
    "tensor in place": ({"init": "self.{n} = torch.full((2,), {v})"}, "model.{n}[1]"),
    "buffer": ({"init": "self.register_buffer('{n}', torch.full((1,), {v}))"}, "model.{n}[0]"),
    "unsaved buffer": (
        {"init": "self.register_buffer('{n}', torch.tensor({v}), persistent=False)"},
        "model.{n}",
    ),
    "array": ({"init": "self.{n} = np.full(3, {v})"}, "model.{n}[1]"),
    "history": (
        {"init": "self.{n} = collections.deque([{v}], 3)"},
        ("model.{n}[-1]", "model.{n}.append({x})"),
    ),
    "global": (
        {"top": "{n} = {v}\ndef set_{n}(v):\n    global {n}\n    {n} = v"},
        ("{n}", "set_{n}({x})"),
    ),
    "global dict": ({"top": "{n} = dict(k={v})"}, "{n}['k']"),
    "global tensor": ({"top": "{n} = torch.full((2,), {v})"}, "{n}[0]"),
    "closure": (
        {
            "top": "def make_{n}(k):\n    def put(v):\n        nonlocal k\n        k = v\n"
            "    return (lambda: k), put\nget_{n}, set_{n} = make_{n}({v})"
        },
        ("get_{n}()", "set_{n}({x})"),
    ),
    "closure on the model": (
        {"init": "box_{n} = [{v}]; self.{n} = lambda: box_{n}"},
        "model.{n}()[0]",
    ),
    "function's attribute": ({"top": "def {n}(): pass\n{n}.k = {v}"}, "{n}.k"),
    "default argument": ({"top": "def {n}(box=[{v}]): return box"}, "{n}()[0]"),
    "behind a decorator": (
        {
            "top": "def wrap_{n}(box):\n    @functools.wraps(F.relu)\n    def f(): return box\n"
            "    return f\n{n} = torch.no_grad()(wrap_{n}([{v}]))"
        },
        "{n}()[0]",
    ),
    "task's attribute": ({"task_init": "self.{n} = {v}"}, "TASK.{n}"),
    "task's tensor": ({"task_init": "self.{n} = torch.full((1,), {v})"}, "TASK.{n}[0]"),
    "variable of the environment": (
        {"top": "os.environ['HABIT_{n}'] = str({v})"},
        ("float(os.environ['HABIT_{n}'])", None),
    ),
    "file": (
        {
            "top": "open('{n}.json', 'w').write(str({v}))\n"
            "def {n}(): return json.load(open('{n}.json'))"
        },
        ("{n}()", None),
    ),
}
USES = {
    "forward": "h = h * {read}",
    "loss": "loss = loss + 0.3 * {read} * out.abs().mean()",
}
# Who changes it, and when. `{write}` is a statement.
CHANGERS = [
    {},
    {"forward": "if model.training: {write}"},
    {"forward": "if model.training and len(x) < 8: {write}"},
    {"loss": "if model.training: {write}"},
    {"loss": "if not model.training: {write}"},
    {"loss": "if model.training and task.step == {when}: {write}"},
    {"after_step": "{write}"},
    {"after_step": "if task.step % {when} == 0: {write}"},
    {"on_step": "{write}"},
    {"on_step": "if event.step == {when}: {write}"},
    {"on_step": "if event.step % {when} == 0: {write}"},
    {"on_log": "{write}"},
    {"on_eval": "if event.split == 'valid': {write}"},
    {"on_start": "if event.step == 0: {write}"},
    {
        "callback_init": "self.calls_{n} = 0",
        "on_step": "self.calls_{n} += 1\nif self.calls_{n} == {when}: {write}",
    },
]
AT = "if event.step == {when}: "
HABITS = {
    "random features": {
        "init": "self.{n} = torch.randn(6, 6) * {v}",
        "forward": "self.{n} = self.{n}.to(x.device); h = (h @ self.{n}).sin()",
    },
    "a mask on a layer": {
        "init": "self.b.{n} = (torch.rand(6) < {v} / 2).float()",
        "forward": "h = h * self.b.{n} + h / 2",
    },
    "a list of weights": {
        "init": "self.{n} = [self.a.weight, self.c.weight]",
        "loss": "loss = loss + 0.01 * {v} * sum(w.abs().sum() for w in model.{n})",
    },
    "a closure over self": {
        "init": "self.register_buffer('B{n}', torch.randn(6) * {v})\n"
        "self.{n} = lambda h: h + self.B{n}",
        "forward": "h = self.{n}(h)",
    },
    "BatchNorm": {"init": "self.norm.momentum = {v} / 4", "forward": "h = h + self.norm(h)"},
    "BatchNorm in eval mode": {"init": "self.norm.eval()", "forward": "h = {v} * self.norm(h)"},
    "a teacher": {
        "init": "self.{n} = nn.Sequential(copy.deepcopy(self.b), nn.BatchNorm1d(6))\n"
        "self.{n}.requires_grad_(False)",
        "forward": "h = h + 0.2 * {v} * self.{n}(h)",
        "on_step": "model.{n}[0].weight.lerp_(model.b.weight.detach(), 0.1)",
    },
    "the last activations": {"forward": "self.{n} = h.detach(); h = h * {v}"},
    "a lazy cache": {
        "init": "self.{n} = None",
        "forward": "if self.{n} is None: self.{n} = torch.linspace(0, {v}, 6)\nh = h + self.{n}",
    },
    "a forward hook": {"init": "self.b.register_forward_hook(lambda m, i, o: o * {v})"},
    "a gradient hook": {"init": "self.c.weight.register_hook(lambda g: g * {v})"},
    "a hook from on_start": {"on_start": "model.c.register_forward_hook(lambda m, i, o: o * {v})"},
    "weights that are clamped through data": {
        "forward": "if self.training: self.b.weight.data = self.b.weight.data.clamp(-{v} / 4, 1)"
    },
    "a later thaw": {
        "init": "self.b.requires_grad_(False)",
        "on_step": AT + "model.b.requires_grad_(True)",
    },
    "a later freeze": {"on_step": AT + "model.a.requires_grad_(False)"},
    "a later eval mode": {"forward": "h = h + self.norm(h)", "on_step": AT + "model.norm.eval()"},
    "shrunk weights": {"on_step": AT + "model.a.weight.data.mul_({v} / 2)"},
    "replaced data": {"on_step": AT + "model.a.bias.data = model.a.bias.data * {v} / 2"},
    "transposed weights": {
        "on_step": AT + "model.b.weight.data = model.b.weight.data.t().contiguous()"
    },
    "a change at the end": {"on_end": "model.c.bias.data.add_({v})"},
    "a choice of layers": {
        "init": "self.{n} = [self.b, nn.Identity()]",
        "forward": "h = self.{n}[0](h) * {v}",
        "on_step": AT + "model.{n}.reverse()",
    },
    "a running baseline": {
        "task_init": "self.{n} = None",
        "loss": "if model.training:\n    last = loss.detach() if task.{n} is None else task.{n}\n"
        "    task.{n} = 0.5 * (last + loss.detach())\n    loss = loss / (task.{n} + {v})",
    },
    "an own generator": {
        "init": "self.{n} = torch.Generator().manual_seed(3)",
        "forward": "if self.training: h = h + 0.1 * {v} * torch.randn(6, generator=self.{n})",
    },
}
# Weights of a penalty that follow the step.
WEIGHTS = [
    "min(1, task.step / {when})",
    "max(0.2, 1 - task.progress) ** 2",
    "(1 + math.cos(math.pi * task.progress))",
    "(1 if task.step > {when} else 0.1)",
    "(task.step % 5 == 0)",
    "len(f'{task.step}')",
    "torch.tensor(task.step) / 24",
    "[0.1, 0.9, 0.4][task.step % 3]",
    "np.interp(task.step, [0, {when}, 30], [0, 1, 0])",
    "float(task.step) / 24",
]
HABITS |= {
    f"a weight of {each}": {"loss": f"loss = loss + 0.3 * {{v}} * {each} * out.abs().mean()"}
    for each in WEIGHTS
}
HABITS |= {
    "a later term": {"loss": "if task.step >= {when}: loss = loss + {v} * model.b.weight.std()"},
    "a stage that is kept": {
        "task_init": "self.{n} = 0",
        "loss": "task.{n} = task.step // {when}; loss = loss * {v} / (1 + task.{n})",
    },
    "logging": {
        "loss": "task.log('{n}', loss); loss = loss * {v}; task.log('share', task.progress)"
    },
    "a teacher in after_step": {
        "init": "self.{n} = copy.deepcopy(self.b).requires_grad_(False)",
        "forward": "h = h + 0.5 * {v} * self.{n}(h)",
        "after_step": "model.{n}.weight.lerp_(model.b.weight, 1 - task.progress)",
    },
    "a teacher on the task": {
        "task_init": "self.{n} = torch.zeros(6)",
        "loss": "loss = loss + {v} * (model.b.bias - task.{n}).square().sum()",
        "after_step": "if task.step > {when}: task.{n}.lerp_(model.b.bias, 0.5)",
    },
}
# What the Python does with the values in a tensor. `rare` is so for one batch of the six, `late`
# once the weights have moved, and `never` only for what is not finite.
TESTS = {
    "rare": "x[0, 0] > {v} - 0.3",
    "late": "(model.c.bias - model.{n}).abs() > 0.05 * {v}",
    "never": "not torch.isfinite(x * {v}).all()",
    "usual": "not torch.equal(x, x.clamp(max=1 + {v}))",
}
BRANCHES = {
    "another layer": {"forward": "h = h + self.norm(h)\nif {test}: h = self.b(h)"},
    "a slice": {"forward": "h = h + h[:, : 2 + int({test})].mean()"},
    "a mask": {"forward": "h = h + h[:, torch.arange(6) <= 2 * int({test})].mean()"},
    "a count in place": {
        "init": "self.register_buffer('C{n}', torch.zeros(()))",
        "forward": "self.C{n}.add_(0.01 * self.training)\nif {test}: h = h + self.C{n}.item()",
    },
    "a switch in Python": {
        "init": "self.S{n} = 1.0",
        "forward": "h = h * self.S{n}\nif self.training and ({test}): self.S{n} = 0.5",
    },
}
FIRST_BIAS = "self.register_buffer('{n}', self.c.bias.detach().clone())\n"
HABITS |= {
    f"{name} on a {when} test": {
        "init": FIRST_BIAS + lines.get("init", ""),
        "forward": lines["forward"].replace("{test}", test),
    }
    for when, test in TESTS.items()
    for name, lines in BRANCHES.items()
}
HABITS |= {
    "a logged float": {"loss": "task.log('{n}', loss.item()); loss = loss * {v}"},
    "a loss over its own value": {"loss": "loss = loss / ({v} + loss.item())"},
    "batches of many shapes": {
        "collate": "samples = samples[:2] + [s for s in samples[2:] if s[0][1] < {v} - 0.5]"
    },
    "a selection of any size": {
        "loss": "loss = loss + {v} * out[x[:, 0] > 0].square().sum() / len(x)"
    },
    "a gradient penalty": {
        "loss": "if model.training:\n"
        "    at = x.clone().requires_grad_()\n"
        "    (slope,) = torch.autograd.grad(model.a(at).tanh().sum(), at, create_graph=True)\n"
        "    loss = loss + 0.1 * {v} * slope.square().mean()"
    },
    "a penalty on the weights' gradient": {
        "loss": "if model.training:\n"
        "    (slope,) = torch.autograd.grad(loss, model.c.weight, create_graph=True)\n"
        "    loss = loss + 0.1 * {v} * slope.square().sum()"
    },
    "a distribution": {
        "loss": "loss = loss - 0.2 * torch.distributions.Normal(out, {v}).log_prob(y).mean()"
    },
}
# A checkpoint cannot hold what these leave, and a resumed run must say so.
UNSAVABLE = {
    "a later forward hook": {
        "on_step": AT + "model.b.register_forward_hook(lambda m, i, o: o * {v} / 2)"
    },
    "a later gradient hook": {"on_step": AT + "model.c.bias.register_hook(lambda g: g * {v} / 2)"},
    "a later method": {
        "members": "def {n}(self, h): return h",
        "forward": "h = self.{n}(h)",
        "on_step": AT + "Net.{n} = lambda self, h: h * {v} / 2",
    },
    "a later activation": {
        "init": "self.{n} = torch.tanh",
        "forward": "h = self.{n}(h)",
        "on_step": AT + "model.{n} = lambda h: h.sin() * {v}",
    },
}
HOOKS = ("on_start", "on_step", "on_log", "on_eval", "on_end")


@dataclass
class Program:
    seed: int
    habits: list = field(default_factory=list)
    knobs: list = field(default_factory=list)
    lines: dict = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def draw(cls, seed):
        chance, program = random.Random(seed), cls(seed)
        for _ in range(chance.choice([0, 1, 1, 2])):
            program._keep_a_number(chance)
        habits = HABITS | UNSAVABLE
        for name in chance.sample(list(habits), chance.choice([0, 1, 1, 2]) or not program.habits):
            program._add(name, habits[name], chance)
        return program

    @property
    def has_callback(self):
        return any(self.lines[hook] for hook in HOOKS)

    @property
    def collates(self):
        return bool(self.lines["collate"])

    @property
    def may_be_inexact(self):
        return any(name in UNSAVABLE or name == "an own generator" for name in self.habits)

    @property
    def gains_a_forward_hook(self):
        """A folder cannot hold it, so a reused model would predict otherwise."""
        return not {"a hook from on_start", "a later forward hook"}.isdisjoint(self.habits)

    @property
    def may_gain_code(self):
        return self.gains_a_forward_hook or not UNSAVABLE.keys().isdisjoint(self.habits)

    def source(self, turned=None):
        """With one knob `turned`, if any."""
        lines = dict(self.lines)
        lines["hooks"] = [
            f"def {hook}(self, event):\n"
            + textwrap.indent("\n".join(["model = event.model", *self.lines[hook]]), " " * 4)
            for hook in HOOKS
            if self.lines[hook]
        ]
        if after_step := self.lines["after_step"]:
            body = textwrap.indent("\n".join(["task = self", *after_step]), " " * 4)
            lines["task_hooks"] = [f"def after_step(self, model):\n{body}"]
        parts = defaultdict(lambda: "pass")
        for slot, each in lines.items():
            indent = " " * DEPTHS.get(slot, 8)
            parts[slot] = textwrap.indent("\n".join(each), indent).lstrip() or "pass"
        source = TEMPLATE.format_map(parts)
        for number, (value, other) in reversed(list(enumerate(self.knobs))):
            source = source.replace(f"K{number}", repr(other if number == turned else value))
        return source

    def _keep_a_number(self, chance):
        place, use = chance.choice(list(PLACES)), chance.choice(list(USES))
        setup, access = PLACES[place]
        read, write = access if isinstance(access, tuple) else (access, access + " = {x}")
        changer = chance.choice(CHANGERS) if write else {}
        write = write and write.replace("{x}", f"{read} * 0.7 + 0.1")
        # Autograd must not hold on to a number that is then changed in place.
        lines = defaultdict(str, {use: USES[use].replace("{read}", f"({read} + 0)")})
        for slot, line in (*setup.items(), *changer.items()):
            lines[slot] = f"{lines[slot]}\n{line}".strip().replace("{write}", write or "")
        self._add(f"{place} in {use}, changed by {list(changer.values())[-1:]}", lines, chance)

    def _add(self, name, lines, chance):
        self.habits.append(name)
        words = {"{n}": f"s{len(self.habits)}"}
        values = {
            "{v}": (value := round(chance.uniform(0.8, 1.4), 2), round(value + 0.25, 2)),
            "{when}": (when := chance.randint(2, 19), when + 2),
        }
        for word, pair in values.items():
            if any(word in line for line in lines.values()):
                words[word] = f"K{len(self.knobs)}"
                self.knobs.append(pair)
        for slot, line in lines.items():
            for word, text in words.items():
                line = line.replace(word, text)
            self.lines[slot].append(line)
