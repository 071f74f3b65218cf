"""Train a small network to tell brick, grass and gravel apart, in a few seconds on a CPU.

    pip install ".[torch]" scikit-image
    python examples/classifier.py

The three photographs ship with scikit-image and are in the public domain (CC0).
"""

import tempfile
from pathlib import Path

import skimage.data
import torch
from torch import nn

from imagestore import GridCrop, ImageStore, RandomCrop
from imagestore.torch import FeedDataset, FeedLoader

TEXTURES = ("brick", "grass", "gravel")
AS_INPUT = {"columns": ["label"], "layout": "CHW", "normalize": (120, 35)}


def fill(store: ImageStore) -> None:
    """Store each photograph as four strips, and hold the last one out."""
    for label, name in enumerate(TEXTURES):
        strips = getattr(skimage.data, name)().reshape(4, 128, 512)
        store.append(strips, columns={"label": label, "held_out": [False, False, False, True]})


def accuracy(model: nn.Module, images: ImageStore) -> float:
    model.eval()
    with torch.no_grad():
        patches = FeedDataset(images, 64, GridCrop(32, 32), **AS_INPUT)
        right = torch.cat([model(batch["image"]).argmax(1) == batch["label"] for batch in patches])
    return right.float().mean().item()


def train(store: ImageStore, epochs: int = 4) -> list[float]:
    """The accuracy on the held-out strips, before training and after each epoch."""
    torch.manual_seed(0)
    layers = []
    for before, after in [(1, 8), (8, 16), (16, 32)]:
        layers += [nn.Conv2d(before, after, 3, stride=2), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(TEXTURES)))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)

    held_out = store.column("held_out")
    training, testing = store.where(~held_out), store.where(held_out)
    crop = RandomCrop(32, 32, patches=128)
    loader = FeedLoader(FeedDataset(training, 32, crop, shuffle=True, flip="both", **AS_INPUT))
    scores = [accuracy(model, testing)]
    for epoch in range(epochs):
        model.train()
        for batch in loader:  # each loop is a new epoch, with new crops
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
        scores.append(accuracy(model, testing))
        print(f"epoch {epoch}: {scores[-1]:.0%} of the held-out patches are right")
    return scores


def main() -> list[float]:
    with tempfile.TemporaryDirectory() as folder, ImageStore.create(Path(folder, "textures.zarr")) as store:
        fill(store)
        return train(store)


if __name__ == "__main__":
    main()
