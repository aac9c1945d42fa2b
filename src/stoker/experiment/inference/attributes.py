"""What training has changed in a model beside its weights, such as an annealed temperature."""

import torch
from torch import nn

from stoker.runs.folder import RunFolder
from stoker.state.attributes import restore_model
from stoker.state.weights import load_weights


def restore_attributes(model: nn.Module, folder: RunFolder, device: torch.device) -> None:
    if not folder.is_intact(folder.attributes, folder.read()) or folder.attributes.exists():
        restore_model(model, load_weights(folder.verified(folder.attributes))["changes"], device)
