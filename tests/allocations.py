"""How much memory a call allocates."""

import tracemalloc


def peak_bytes(call, repeats=3):
    """The least peak of several calls. A temporary shows in each, while planning, which any one may do, does not."""
    peaks = []
    for _ in range(repeats):
        tracemalloc.start()
        try:
            call()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)
