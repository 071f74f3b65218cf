"""Builds the C kernel. It is optional: without a compiler the install goes on and NumPy does the gather."""

from setuptools import Extension, setup

kernel = Extension("imagestore._kernel", ["imagestore/_kernel.c"], py_limited_api=True, optional=True)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
