"""The commands of `python -m fastk`."""
