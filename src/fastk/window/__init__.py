"""The geometry of a kernel's work: which of its iterations a thread runs."""
