"""Lightning's defaults, fed by torchvision's data sets and transforms, without workers."""

import lightning
import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

from benchmarks.contenders import updates_made
from benchmarks.contenders.lightning import Supervised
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
        dataset, workload.batch_size, True, num_workers=workers, persistent_workers=workers > 0
    )
    trainer = lightning.Trainer(
        max_epochs=workload.epochs, accelerator="cpu", default_root_dir=job.directory
    )
    trainer.fit(Supervised(job), loader)
    return updates_made(trainer.optimizers[0])
