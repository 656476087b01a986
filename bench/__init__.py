"""fastk against its peers: `pytest bench`, then `python -m bench.report`. See docs/performance.md."""
