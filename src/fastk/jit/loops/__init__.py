"""The compiled loops over rows: they store, fold, tally, pack, move and sort."""
