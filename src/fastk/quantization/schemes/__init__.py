"""Schemes: how a block of values becomes scales and packed codes, and what those mean."""
