"""The modules that a task holds beside the model, such as a loss with a running mean."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from stoker.engine.task import Task


def modules_of(task: Task) -> nn.Module:
    if isinstance(task, nn.Module):
        return task
    holder = nn.Module()
    holder._modules |= {k: held for k, held in vars(task).items() if isinstance(held, nn.Module)}
    return holder


class TaskBuffers:
    """Saves those that training changes. Constants, such as class weights, stay a fork's own."""

    def __init__(self, task: Task) -> None:
        self._modules = modules_of(task)
        self._first = {name: buffer.clone() for name, buffer in self._buffers().items()}

    def state_dict(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for name, buffer in self._buffers().items()
            if name not in self._first
            or not torch.equal(buffer, self._first[name].to(buffer.device))
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, buffer in self._buffers().items():
            if name in state and state[name].shape == buffer.shape:
                buffer.detach().copy_(state[name])

    def _buffers(self) -> dict[str, Tensor]:
        buffers = self._modules.named_buffers()
        return {name: buffer for name, buffer in buffers if buffer.layout is torch.strided}
