"""Train a small denoiser on patches, then clean a photograph that it has not seen, in a few seconds on a CPU.

    pip install ".[torch]" scikit-image
    python examples/denoiser.py [PICTURE.png]

The photographs ship with scikit-image, whose documentation credits each. The noise is added here.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image
from torch import nn

from imagestore import Field, GridCrop, ImageStore, RandomCrop
from imagestore.torch import FeedDataset

TRAINING, UNSEEN = ["astronaut", "coffee", "rocket"], "chelsea"
SCALING = (128, 64)


def fill(store: ImageStore) -> None:
    """Store photographs of different sizes, each as a noisy float32 image with a clean uint8 field."""
    random = np.random.default_rng(0)
    for name in [*TRAINING, UNSEEN]:
        clean = getattr(skimage.data, name)()
        noisy = (clean + random.normal(0, 25, clean.shape)).astype("float32")
        store.append([noisy], [name], fields={"clean": [clean]})


def train(images: ImageStore, epochs: int = 3) -> nn.Module:
    """A model that estimates the noise in a patch."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()),
        nn.Conv2d(16, 3, 3, padding=1),
    )
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    both = {"fields": ["clean"], "normalize": {"image": SCALING, "clean": SCALING}}  # they share each box and flip
    patches = FeedDataset(images, 16, RandomCrop(24, 24, patches=320), shuffle=True, flip="both", layout="CHW", **both)
    for epoch in range(epochs):
        patches.set_epoch(epoch)
        for batch in patches:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch["image"]), batch["image"] - batch["clean"]).backward()
            optimizer.step()
    return model


def denoise(model: nn.Module, store: ImageStore, name: str) -> np.ndarray:
    """Clean an image of any size patch by patch, averaging where patches overlap."""
    height, width = store.sizes(name)
    total, covered = np.zeros((height, width, 3)), np.zeros((height, width, 1))
    for batch in store.select([name]).batches(16, GridCrop(64, 64, stride=48), layout="CHW", normalize=SCALING):
        with torch.no_grad():
            patches = batch["image"] - model(torch.from_numpy(batch["image"])).numpy()
        for patch, top, left in zip(patches, batch["top"], batch["left"], strict=True):
            total[top : top + 64, left : left + 64] += patch.transpose(1, 2, 0)
            covered[top : top + 64, left : left + 64] += 1
    return total / covered * SCALING[1] + SCALING[0]


def psnr(image: np.ndarray, clean: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / np.mean((image - clean) ** 2)))


def main(picture: str | None = None) -> tuple[float, float]:
    """The unseen photograph's PSNR before and after. `picture` gets it noisy, denoised and clean."""
    any_size = {"shape": (None, None, 3), "fields": {"clean": Field(shape=(None, None, 3))}}
    with tempfile.TemporaryDirectory() as folder, ImageStore.create(Path(folder, "photos.zarr"), **any_size) as store:
        fill(store)
        denoised = denoise(train(store.select(TRAINING)), store, UNSEEN)
        noisy, clean = store[UNSEEN], store.field("clean")[UNSEEN]
    before, after = psnr(noisy, clean), psnr(denoised, clean)
    print(f"PSNR of {UNSEEN}: {before:.1f} dB noisy, {after:.1f} dB denoised")
    if picture:
        Image.fromarray(np.hstack([noisy, denoised, clean]).clip(0, 255).astype("uint8")).save(picture)
    return before, after


if __name__ == "__main__":
    main(*sys.argv[1:2])
