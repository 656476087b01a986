"""From Python to machine code: the embedded language, the targets, and the lowering of `Vec` operations."""
