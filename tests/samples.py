"""Finds other people's sample files, which are not in the repository. Tests skip without them."""

import os
from pathlib import Path

import pytest

SAMPLES = Path(os.environ.get("IMAGESTORE_SAMPLES") or Path(__file__).parents[2] / "shared" / "samples")

needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="set IMAGESTORE_SAMPLES to the sample folder")
