"""What is computed, with no LLVM: vector expressions, the programs that they become, and rewrites of them."""
