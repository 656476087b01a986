"""Every use of Numba: `prange`, a kernel's type in `@njit` code, and users' scalar functions."""
