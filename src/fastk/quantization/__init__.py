"""Schemes, the packing of their blocks, and calibration."""
