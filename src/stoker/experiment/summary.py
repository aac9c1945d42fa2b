"""model.txt."""

from torch import nn

from stoker.state.weights import Weights, unwrapped


def describe_model(model: nn.Module, flops: int) -> str:
    parameters = Weights(model).parameters()
    width = max(map(len, parameters))
    rows = [
        f"{name:<{width}}  {value.numel():>13,}  {tuple(value.shape)}"
        + "  frozen" * (not value.requires_grad)
        for name, value in parameters.items()
    ]
    trainable = sum(value.numel() for value in parameters.values() if value.requires_grad)
    totals = [
        f"Parameters: {sum(value.numel() for value in parameters.values()):,}",
        f"Trainable at the start: {trainable:,}",
        f"FLOPs in the first update: {flops:,} (forward and backward; matrix products, "
        "convolutions and attention)",
    ]
    return "\n".join([*totals, "", repr(unwrapped(model)), "", *rows, ""])
