"""Compiles the C kernels where that can be done. Everything else about the package is in setup.cfg."""

import os
import runpy
import sysconfig

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = runpy.run_path("precision_kit/kernels/native/sources.py")


class BuildLibrary(build_ext):
    """Builds a plain shared library. It uses neither Python's headers nor torch's, so it serves them all."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")[:-1], SOURCES["LIBRARY_NAME"])


kernels = Extension(
    "precision_kit.kernels.native.kernels",
    sources=[str(path) for path in SOURCES["files"]() if path.suffix == ".c"],
    depends=[str(path) for path in SOURCES["files"]()],
    define_macros=[("SOURCE_CHECKSUM", f"{SOURCES['checksum']()}u")],
    extra_compile_args=SOURCES["FLAGS"],
    extra_link_args=SOURCES["FLAGS"],
    libraries=["m"],
    optional=True,  # Without a compiler the install goes on, and the other backends run.
)

setup(
    ext_modules=[kernels] if sysconfig.get_platform() == "linux-x86_64" else [],
    cmdclass={"build_ext": BuildLibrary},
    options={"bdist_wheel": {"py_limited_api": "cp310"}, "build_ext": {"force": True}},
)
