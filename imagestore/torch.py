"""PyTorch datasets over a store. They need the `torch` extra.

Example:
    from imagestore.torch import ImageDataset

    loader = DataLoader(ImageDataset(store, columns=["label"]), batch_size=64, shuffle=True)
"""

from imagestore._torch.feed_dataset import FeedDataset
from imagestore._torch.feed_loader import FeedLoader
from imagestore._torch.image_dataset import ImageDataset

__all__ = ["FeedDataset", "FeedLoader", "ImageDataset"]

# Pickles and tracebacks then name the public path, which never moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
