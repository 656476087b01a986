"""Vectors, loops and compilation: the only package that knows LLVM or an instruction set."""
