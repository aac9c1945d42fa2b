"""Lightning's defaults, fed by torchvision's data sets and transforms, without workers."""

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

from benchmarks.contenders import lightning
from benchmarks.workloads import Job, Pair

_MEAN, _STD = 0.5, 0.25  # of `pictures`


class Arrays(Dataset[Pair]):
    """Works as torchvision's FashionMNIST does."""

    def __init__(self, arrays, transform) -> None:
        self.images, self.labels, self.transform = arrays["images"], arrays["labels"], transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int):
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def fit(job: Job, workers: int = 0) -> int:
    workload = job.workload
    rest = [
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(_MEAN, _STD),
    ]
    if workload.are_photos:
        crop = transforms.RandomResizedCrop(workload.size, scale=(0.35, 1.0))
        dataset = datasets.ImageFolder(job.directory / "photos", transforms.Compose([crop, *rest]))
    else:
        crop = transforms.RandomCrop(workload.size, padding=2)
        dataset = Arrays(np.load(job.directory / "images.npz"), transforms.Compose([crop, *rest]))
    loader = DataLoader(
        dataset,
        workload.batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=workload.device == "cuda",
    )
    return lightning.fit(job, loader)
