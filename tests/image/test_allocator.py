import platform
import resource

import psutil
import pytest
import torch

from stoker.experiment.hardware import keeping_freed_memory


def faults_of_a_step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [torch.ones(3_000_000) for _ in range(16)]  # 192 MB
    del activations
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")
def test_a_step_reuses_the_pages_of_the_last_and_they_are_given_back_at_the_end():
    with keeping_freed_memory():
        faults = [faults_of_a_step() for _ in range(5)]
        held = psutil.Process().memory_info().rss
    assert min(faults) < 50
    assert psutil.Process().memory_info().rss < held - 100e6
