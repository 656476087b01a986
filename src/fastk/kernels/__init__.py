"""The kernels: validation and function tables."""
