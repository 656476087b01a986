"""Every fitted cost and threshold of the scheduler and the layouts. They change speed, never a result."""

from typing import NamedTuple


class Thresholds(NamedTuple):
    # The estimated cost of a call, in nanoseconds.
    ns_per_byte: float = 0.010
    ns_per_byte_past_l2: float = 0.015
    ns_per_transposed_byte: float = 0.04
    #: For each element, and each unit of the total weight of its arithmetic, with vectors of 64 bytes.
    ns_per_weight: float = 0.0025
    #: For each result of a reduction.
    ns_per_result: float = 0.5
    ns_per_row: int = 2
    sort_ns_per_row: float = 20.0
    #: For each byte that is sorted or that `topk` only scans, and for each element that is added to a counter.
    ns_per_sorted: float = 1.5
    ns_per_scanned: float = 0.05
    ns_per_tally: float = 0.3
    #: Taking the GIL back can cost a whole switch interval, so brief work keeps it.
    ns_worth_releasing_gil: int = 1_000
    #: Once calls with the same numbers or scales have taken this long in all, those values get a plan of their own.
    ns_worth_planning: int = 500_000
    #: Briefer calls do not count. Planning takes milliseconds, which would be a gap in a stream of audio blocks.
    ns_worth_a_pause: int = 8_000

    # Threads.
    #: No thread pays under this cost, so small calls read no profile and start no pool.
    least_thread_ns: int = 1_000
    #: The work that repays one more thread, by threading layer.
    thread_ns: tuple[tuple[str, float], ...] = ("omp", 5_500), ("tbb", 15_000), ("workqueue", 300_000)
    #: These families need more work for each thread, since their costs are overestimated: many steps are nearly free.
    thread_factors: tuple[tuple[str, float], ...] = ("integer", 1.2), ("quantized", 1.55), ("reduction", 1.3)
    #: What threads have lost is made up for by so many times that much work on one thread, before they are tried again.
    rest_factor: int = 8
    #: The credit of threads, in nanoseconds: the least, what they get for a new try, and the most. They start with the
    #: least, since resting that long takes about as long as importing Numba and starting its pool. The most outweighs
    #: one stall on a quiet machine.
    least_credit: int = -60_000_000
    trial_credit: int = 1_000_000
    most_credit: int = 40_000_000
    #: With fewer rows than this for each thread, whole rows do not divide evenly.
    rows_per_thread: int = 8
    #: In that case, rows that are longer than this are themselves split among the threads.
    long_row: int = 1024
    #: Planes of fewer elements are not split, if the outermost dimension has enough of them for all threads.
    large_plane: int = 16384
    #: Windows along a row start at multiples of this, since threads that share a cache line slow each other.
    row_granule: int = 64

    # Reductions.
    #: Up to so many results, threads may each take a share of every row and merge their states afterwards.
    few_results: int = 8192
    #: The room for the states of the rows that are reduced together.
    state_bytes: int = 64 << 10
    #: The elements that stay in the cache from one pass to the next.
    tile_elements: int = 32768
    #: Rows that lie side by side are taken at least so many at a time, or cache lines would be half used.
    narrowest_tile: int = 256
    #: Shorter rows are reduced side by side, unless there are fewer than `fewest_side_by_side` of them.
    shortest_folded_row: int = 25
    fewest_side_by_side: int = 5
    #: From so many rows on, a reduction over a few integers gets code for just that number of them.
    rows_worth_unrolling: int = 4096
    #: A reduction down rows of up to `widest_short_row` results, such as pixels, joins `widening` of them into one.
    widest_short_row: int = 64
    widening: int = 64
    #: The same room where a matrix is multiplied by vectors. Those are arranged anew for each tile, in so many bytes.
    dot_state_bytes: int = 192 << 10
    arranged_bytes: int = 96 << 10
    #: The bytes of rows that stay in the cache while a fold takes them for one vector after the other.
    shared_row_bytes: int = 256 << 10
    #: From so many elements on, each thread counts a share of them.
    elements_worth_own_counters: int = 1 << 17

    # Layouts.
    #: Short rows are joined into long ones. Up to this length, that is done in any layout.
    longest_flat_row: int = 16
    #: Up to this length and size, it is done where a source has one element for each row, as an alpha channel does.
    longest_spread_row: int = 48
    most_spread_bytes: int = 135
    #: Up to this length, it is done where a source is the same for every row, as a gain for each channel is.
    longest_repeated_row: int = 511
    #: The fewest rows that repay narrower vectors, joining rows, and joining them beside one element for each row.
    row_classes: tuple[int, int, int] = 16, 64, 512
    #: Shuffles gather elements from up to so many separate planes, or from up to so many elements apart.
    most_planes: int = 4
    longest_near_step: int = 4
    #: The two innermost loops count as small if they have fewer elements than this.
    small_box: int = 48
    #: The bytes of a tile of all operands, which stays in the first-level cache, and of a transposed one.
    tile_bytes: int = 16 << 10
    transposed_tile_bytes: int = 64 << 10
    #: Large operands are transposed in bands of whole rows, which keeps the other operands' runs long.
    band_bytes: int = 316 << 10
    bytes_worth_bands: int = 512 << 10

    # Buffers.
    #: The bytes of all buffers of one tile.
    buffer_bytes: int = 160 << 10
    #: Along each axis, a tile is at least so many times as long as the margin that its neighbour computes again.
    margins_per_tile: int = 4
    #: The cost of storing one byte in a buffer and loading it again, as a weight of arithmetic.
    weight_of_buffered_byte: int = 4

    # Prefetching.
    #: The bytes to fetch ahead from the last-level cache, from memory, and in all.
    ahead_in_cache: int = 1024
    ahead_in_memory: int = 8192
    most_prefetched: int = 16 << 10
    #: Prefetching starts once the operands exceed this share of each thread's L2 cache, and reaches further ahead once
    #: they exceed this share of the last-level cache.
    share_of_l2: float = 1.5
    share_of_last_level: float = 0.4


FITTED = Thresholds()
