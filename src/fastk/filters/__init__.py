"""Filters, pools and resizing. Each is a short fused body over views."""
