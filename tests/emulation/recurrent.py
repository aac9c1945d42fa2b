"""cuDNN's recurrent layers, out of torch's own decompositions. They apply no dropout."""

from functools import partial

import torch
from torch._decomp import decompositions
from torch.utils._pytree import tree_map_only

_LAYERS = {
    "lstm.input": decompositions.lstm_impl,
    "lstm.data": decompositions.lstm_data_impl,
    "gru.input": decompositions.gru_impl,
    "gru.data": decompositions.gru_impl_data,
    "rnn_tanh.input": decompositions.rnn_tanh_input,
    "rnn_tanh.data": decompositions.rnn_tanh_data,
    "rnn_relu.input": decompositions.rnn_relu_input,
    "rnn_relu.data": decompositions.rnn_relu_data,
}


def register():
    """They last as long as the library that this returns."""
    library = torch.library.Library("aten", "IMPL")
    for name, layer in _LAYERS.items():
        library.impl(name, partial(_as_cudnn, layer), "AutogradCUDA")
    return library


def _as_cudnn(layer, *args):
    """Under any autocast it computes in fp16, as aten/src/ATen/cudnn/AutocastRNN.cpp has it."""
    if torch.is_autocast_enabled("cuda"):
        args = tree_map_only(torch.Tensor, lambda x: x.half() if x.is_cuda else x, args)
    with torch.autocast("cuda", enabled=False):
        return layer(*args)


# It stands for a part of torch, and is not to be taken for the user's code.
_as_cudnn.__code__ = _as_cudnn.__code__.replace(co_filename=decompositions.__file__)
