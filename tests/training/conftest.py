import numpy as np
import pytest

from tests.kinds import random_images


@pytest.fixture
def images():
    return random_images(103, (20, 24, 3))


@pytest.fixture
def store(new_store, images):
    """103 colour images, each with a mask that is its first channel, and labelled with ten times its id."""
    store = new_store()
    store.append(images, columns={"label": 10 * np.arange(103)}, fields={"mask": images[..., 0].astype("int16")})
    return store
