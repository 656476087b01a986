"""The NumPy-style functions, fusion and custom operators."""
