"""Views of traced values: slices, pads, windows, stacks. They become the accesses of loads, and buffers."""
