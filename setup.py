"""Builds the C kernel. It is optional: without a compiler the install goes on and NumPy does the work."""

import os
import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

optional = os.environ.get("CIBUILDWHEEL") != "1"  # A wheel for others must have the kernel.
stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")  # Free-threaded Python has none.
# A fused multiply-add would round differently from NumPy. For MSVC, _native/c/platform.h forbids them.
flags = [] if sys.platform == "win32" else ["-O3", "-ffp-contract=off", "-fvisibility=hidden"]
kernel = Extension(
    "imagestore._kernel",
    sorted(glob("imagestore/_native/c/*.c")),
    depends=sorted(glob("imagestore/_native/c/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if stable_abi else [],
    extra_compile_args=flags,
    py_limited_api=stable_abi,
    optional=optional,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}} if stable_abi else {})
