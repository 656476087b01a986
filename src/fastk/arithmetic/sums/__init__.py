"""Exact sums of rows: an estimate with a bound on its error, and an exact tally where that leaves a doubt."""
