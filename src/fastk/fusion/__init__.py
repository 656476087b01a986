"""`fuse`: tracing a Python function into one operation."""
