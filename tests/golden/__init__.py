"""Stores of each released format, which every later version must open whole and append to.

`python -m tests.golden` writes those of the current format. Once a format is released, its file is never
written again, and `contents` never changes. They are compressed because shards are mostly empty space.
"""

from pathlib import Path

import numpy as np

HERE = Path(__file__).parent


def contents(variable, string_ids):
    """Ids, images, masks and columns of nine rows, by arithmetic that no library version can change."""
    ids = [f"é-{number}" if string_ids else number for number in range(9)]
    sizes = [(10 + number % 3, 12 - number % 4) if variable else (10, 12) for number in range(9)]
    images = [
        (np.arange(height * width * 3) * 263 + number).astype("uint16").reshape(height, width, 3)
        for number, (height, width) in enumerate(sizes)
    ]
    columns = {
        "label": [None if number == 4 else number % 3 for number in range(9)],
        "name": [f"image {number}" for number in range(9)],
        "box": [[number / 2, 1.0] for number in range(9)],
    }
    return ids, images, [image[..., 0] % 3 == 0 for image in images], columns
