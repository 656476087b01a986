"""Quantization parameters from data: `calibrate` for one array, and `Observer` for many."""
