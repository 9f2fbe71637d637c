"""The model, dataset and loss that the Fashion-MNIST scripts share."""

import gzip
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

DATASET_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def read_dataset() -> TensorDataset:
    def read_idx(name: str, header_size: int) -> torch.Tensor:
        content = bytearray(gzip.decompress((DATASET_DIRECTORY / name).read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header_size)

    images = read_idx("train-images-idx3-ubyte.gz", 16).view(-1, 784)
    return TensorDataset(images, read_idx("train-labels-idx1-ubyte.gz", 8).long())


def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    images, labels = batch
    return nn.functional.cross_entropy(model(images / 255), labels)
