"""A GRU for a CPU, with its gradient derived by hand.

torch's own runs some forty kernels for each time step. Only eight need wait for the step before:
the rest is done once, for all the steps together.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from stoker.accel.substitutes import is_traced

_SHORTEST = 4  # time steps, that repay the work which is done for all of them


class FusedGRU(TorchFunctionMode):
    """Steps in below `nn.GRU`, which has checked its arguments and made the first state by then."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_padded = func is torch.gru and not kwargs and isinstance(args[2], list | tuple)
        return _gru(*args) if is_padded and _suits(*args) else func(*args, **(kwargs or {}))


def _suits(input: Tensor, first: Tensor, weights: Sequence[Tensor], *options: Any) -> bool:
    batch_first = options[-1]
    return (
        all(
            type(each) in (Tensor, torch.nn.Parameter) and each.is_cpu and each.dtype == input.dtype
            for each in (input, first, *weights)
        )
        and input.dtype in (torch.float32, torch.float64)
        and input.shape[batch_first] >= _SHORTEST
        and input.numel() > 0
        # With frozen weights torch's keeps no input, so the model may change that in place.
        and (all(each.requires_grad for each in weights) or not torch.is_grad_enabled())
        and not is_traced()
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def _gru(
    input: Tensor,
    first: Tensor,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor]:
    """As `torch.gru`, with the same masks for dropout."""
    x, count = input.transpose(0, 1) if batch_first else input, 4 if has_biases else 2
    x = x.contiguous()  # where torch's keeps a copy, so must this: `x += gru(x)[0]` may follow
    lasts: list[Tensor] = []
    for layer in range(layers):
        x = torch.dropout(x, dropout, training) if layer else x
        outputs = []
        for is_reversed in (False, True) if bidirectional else (False,):
            own = weights[len(lasts) * count :][:count]
            states = _Layer.apply(x.flip(0) if is_reversed else x, first[len(lasts)], *own)
            lasts.append(states[-1])
            outputs.append(states.flip(0) if is_reversed else states)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, torch.stack(lasts)


class _Layer(torch.autograd.Function):
    """One layer in one direction. With x of (time, batch, features):

    r, z = sigmoid(x Wᵢ + bᵢ + h Wₕ + bₕ), each with its third of the weights
    m = h Wₕ + bₕ, and n = tanh(x Wᵢ + bᵢ + r m), with the last third
    the next h = n + z (h − n)
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Tensor, *weights: Tensor) -> Tensor:
        (steps, batch, _), width = x.shape, first.shape[1]
        of_input, of_state, *biases = weights
        rows = x.flatten(0, 1)
        gates = torch.addmm(biases[0], rows, of_input.t()) if biases else rows @ of_input.t()
        gates = gates.view(steps, batch, 3 * width)  # to become r, z and m
        r, z, m = gates.split(width, 2)
        n = m.clone(memory_format=torch.contiguous_format)
        m.zero_()
        if biases:
            gates += biases[1]
        states = x.new_empty(steps + 1, batch, width)
        states[0] = first
        h, turned = states.unbind(), of_state.t()
        by_step = (each.unbind() for each in (gates, gates[..., : 2 * width], r, z, m, n))
        for t, (gates_t, rz_t, r_t, z_t, m_t, n_t) in enumerate(zip(*by_step, strict=True)):
            gates_t.addmm_(h[t], turned)
            rz_t.sigmoid_()
            n_t.addcmul_(r_t, m_t).tanh_()
            torch.lerp(n_t, h[t], z_t, out=h[t + 1])
        ctx.save_for_backward(gates, n, states, rows, x, first, *weights)
        return states[1:].clone()  # the model may change it in place

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        gates, n, states, rows, *inputs = ctx.saved_tensors
        is_batched = torch._C._functorch.is_legacy_batchedtensor(outer)
        if torch.is_grad_enabled() or is_batched or torch._C._are_functorch_transforms_active():
            return _by_autograd(outer, inputs, ctx.needs_input_grad)
        x, _, of_input, of_state, *biases = inputs
        width, before = n.shape[2], states[:-1]
        r, z, m = gates.split(width, 2)

        # The next h's slopes, by what goes into n's tanh and into r's and z's sigmoid, and by m.
        slopes = x.new_empty(*n.shape[:2], 3, width)
        by_r, by_z, by_m = slopes.unbind(2)
        by_n = torch.ops.aten.tanh_backward(1 - z, n)
        torch.mul(by_n, r, out=by_m)
        torch.addcmul(m, m, r, value=-1, out=by_r).mul_(by_m)
        torch.ops.aten.sigmoid_backward(before - n, z, grad_input=by_z)

        # Times the gradient of that h, they become gradients.
        of_states = torch.cat([outer.new_zeros(1, *outer.shape[1:]), outer]).contiguous()
        dh, spread = of_states.unbind(), of_states[1:, :, None].unbind()
        by_step = (each.unbind() for each in (slopes, slopes.flatten(2), z))
        for t, (slopes_t, flat_t, z_t) in reversed([*enumerate(zip(*by_step, strict=True))]):
            slopes_t.mul_(spread[t])
            dh[t].addcmul_(dh[t + 1], z_t).addmm_(flat_t, of_state)

        flat = slopes.view(len(rows), 3 * width)
        to_state, to_state_bias = flat.t() @ before.flatten(0, 1), flat.sum(0) if biases else None
        torch.mul(by_n, of_states[1:], out=by_m)  # the input goes into n, and not into m
        to_x = (flat @ of_input).view(x.shape) if ctx.needs_input_grad[0] else None
        to_biases = (flat.sum(0), to_state_bias) if biases else ()
        return to_x, dh[0], flat.t() @ rows, to_state, *to_biases


def _by_autograd(
    outer: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """For a gradient that is itself to be derived, as in a gradient penalty."""
    derives = torch.is_grad_enabled()
    with torch.enable_grad():
        # As views, so that tied weights each get their own part.
        x, first, *weights = own = [each.view_as(each) for each in inputs]
        states, _ = torch.gru(x, first[None], weights, len(weights) > 2, 1, 0, True, False, False)
    wanted = [each for each, is_needed in zip(own, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(states, wanted, outer, create_graph=derives))
    return tuple(next(found) if is_needed else None for is_needed in needed)
