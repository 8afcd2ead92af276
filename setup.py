"""Only `summ_ops` is installed; the other directories reach it through its symbolic links."""

from setuptools import find_namespace_packages, setup

setup(
    packages=find_namespace_packages(include=["summ_ops*"], exclude=["*.__pycache__"]),
    # The C++ kernels ship as source and compile against the user's own torch on first use.
    package_data={"": ["py.typed", "*.cpp", "*.h", "*.cu", "*.cuh", "*.html", "*.css", "*.js", "*.toml", "*.json"]},
)
