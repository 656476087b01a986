"""The loop of a "dot": a matrix by up to 32 vectors at a time, with a lane for each row of the matrix.

The vectors are first *arranged*: for each group, their digits are put in the order in which the matrix has its codes.
Then each group of a few rows is unpacked once, and multiplied by every vector. A *period* is the elements after which
the layout of the matrix repeats.
"""
