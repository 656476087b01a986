"""What each operation computes, as functions on `Vec`."""
