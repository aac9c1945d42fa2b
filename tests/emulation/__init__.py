"""A CUDA device made of host memory, for `make emulated`.

Its tensors are plain tensors on cuda:0 with real values, so CUDA's autocast rules, autograd's
device thread and Stoker's own code for a GPU all run. The kernels are the CPU's. It says nothing of
speed, real kernels, streams, a graph's memory, Triton or NCCL. What passes here has not run on a
GPU.

| Module | Is |
|---|---|
| `driver` | the two calls of NVIDIA's driver that torch's C++ makes |
| `device` | tensors, kernels and graphs |
| `rules` | what a real device refuses, waits for, or does in no fixed order |
| `recurrent` | cuDNN's recurrent layers |
| `runtime` | `torch.cuda` |
| `guards` | what fails a test |
"""
