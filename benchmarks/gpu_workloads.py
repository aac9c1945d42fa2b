"""The workloads for a GPU: the same models, on enough data to keep it busy for a few seconds."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from benchmarks.images import PHOTO_SHAPE, image_workload, resnet, small_cnn
from benchmarks.workloads import WORKLOADS, Workload

_on_gpu = partial(image_workload, device="cuda", batch_size=128)

GPU_WORKLOADS: Mapping[str, Workload] = MappingProxyType(
    {
        **{
            f"gpu-{name}": replace(
                WORKLOADS[name], device="cuda", only=("lightning", "ignite", "tuned", "stoker")
            )
            for name in ("mlp", "transformer")
        },
        "gpu-cnn": _on_gpu(
            25_600,
            (1, 28, 28),
            28,
            model=small_cnn,
            epochs=8,
            lr=2e-4,
            only=("lightning_n", "alone", "stoker"),
        ),
        "gpu-resnet50": _on_gpu(
            1_024,
            PHOTO_SHAPE,
            224,
            model=partial(resnet, 50),
            epochs=50,
            lr=1e-4,
            precision="bf16",
            only=("alone", "stoker"),
        ),
    }
)
