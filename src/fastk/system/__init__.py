"""What fastk needs of the machine: its CPU, its float mode, safe loading and atomic files."""
