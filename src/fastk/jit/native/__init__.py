"""One call in native code: finding its plan, measuring its arrays, and walking its loops."""
