"""PyTorch, Dask and files, each imported when first used."""
