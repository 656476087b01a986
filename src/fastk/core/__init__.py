"""Types, tensors and policies: the vocabulary that every other layer shares."""
