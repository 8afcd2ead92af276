"""Console output, devices, size limits and optional dependencies."""
