"""Exports the kernels into the package while the wheel is built."""

import os
import platform
import runpy
import shutil
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

import cute


class BuildKernels(build_py):
    def run(self):
        super().run()
        os.environ.setdefault("CUTE_CUDA_VERSION", "12")  # It loads on drivers for 12 and later.
        with tempfile.TemporaryDirectory() as folder:
            for name, variants in runpy.run_path("kernels.py")["bundles"]().items():
                cute.export.save(variants, folder, name)
                shutil.copy(Path(folder, f"{name}.so"), Path(self.build_lib, "fused_swiglu"))


class NativeDistribution(Distribution):
    def has_ext_modules(self):
        return True


class WheelForAnyPython(bdist_wheel):
    """A bundle uses neither Python's ABI nor PyTorch's, and needs at most glibc 2.28."""

    def get_tag(self):
        return "py3", "none", f"manylinux_2_28_{platform.machine()}"


setup(
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildKernels, "bdist_wheel": WheelForAnyPython},
)
