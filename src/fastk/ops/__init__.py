"""A file for each family of operations, with their arithmetic, their public functions and their kernels."""
