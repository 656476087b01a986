"""`Kernel`, and the one path from arguments to compiled code that functions, kernels and `fuse` share."""
