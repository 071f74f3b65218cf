"""Migrate pickles and JPEGs and crop them, through an installed imagestore: `python main_job.py EXPECTED_GATHER`."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import imagestore

assert Path(imagestore.__file__).is_relative_to(sys.prefix), f"{imagestore.__file__} is not the installed package"
images = np.random.default_rng(0).integers(256, size=(3, 100, 300, 300), dtype=np.uint8)
for number, batch in enumerate(images):
    Path(f"batch_{number}.pkl").write_bytes(pickle.dumps(dict(enumerate(batch))))

command = Path(sys.executable).with_name("imagestore")
for name in ("photos.zarr", "photos.h5"):
    subprocess.run([command, "migrate", "batch_*.pkl", name], check=True)
    subprocess.run([command, "verify", name, "--against", "batch_*.pkl"], check=True)
    gather = json.loads(subprocess.check_output([command, "info", name, "--json"]))["gather"]
    assert gather == sys.argv[1], f"the gather is {gather}"
    with imagestore.ImageStore.open(name) as store:
        crops = store.crop(store.ids, np.s_[100:150, 20:70])
    assert np.array_equal(crops, images.reshape(-1, 300, 300)[:, 100:150, 20:70])

Path("jpegs").mkdir()
Image.fromarray(images[0, 0]).save(photo := Path("jpegs", "photo.jpg"))
subprocess.run([command, "migrate", "jpegs", "jpegs.zarr", "--compression", "original"], check=True)
subprocess.run([command, "export", "jpegs.zarr", "restored"], check=True)
assert Path("restored", photo.name).read_bytes() == photo.read_bytes()
with imagestore.ImageStore.open("jpegs.zarr") as store, Image.open(photo) as whole:
    assert np.array_equal(store.crop(0, np.s_[100:150, 20:70]), np.asarray(whole)[100:150, 20:70])

packaged = {path.name for path in Path(imagestore.__file__).parent.rglob("*")}
assert {"py.typed", "elements.js", "pictures.js", "explorer.js", "explorer.css"} <= packaged
print(f"The main job works with the {sys.argv[1]} gather.")
