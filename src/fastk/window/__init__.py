"""The geometry of a kernel's work: windows, and the merged dimensions that they index."""
