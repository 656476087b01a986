"""Writing and reading the arrays of a packed tensor."""
