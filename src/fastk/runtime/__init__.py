"""Threads, scheduling, and the path from a call to compiled code."""
