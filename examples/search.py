"""Finds the ten nearest of a million embeddings in int8, 4 bits and 1 bit, with recall and time beside NumPy."""

import argparse
import timeit

import numpy as np

import fastk as fk

BEST, QUERIES = 10, 32


def made_up(count, width):
    """Unit vectors in clusters of about 20, as embeddings of related texts are."""
    rng = np.random.default_rng(0)
    centres, vectors = rng.standard_normal((count // 20, width), np.float32), np.empty((count, width), np.float32)
    for part in np.array_split(vectors, 64):
        part[:] = centres[rng.integers(len(centres), size=len(part))] + rng.standard_normal(part.shape, np.float32)
        part /= np.linalg.norm(part, axis=1, keepdims=True)
    return vectors


def searches(vectors):
    """For each way to store the vectors: its name, its bytes, and a function from queries to the best indices."""

    def with_numpy(queries):
        return np.argpartition(queries @ vectors.T, -BEST)[:, -BEST:]

    yield "NumPy, float32", vectors.nbytes, with_numpy

    int8 = fk.quantize(vectors, fk.calibrate(vectors, np.int8, axis=0, symmetric=True))

    def in_int8(queries):
        codes = fk.quantize(queries, fk.calibrate(queries, np.int8, symmetric=True))
        return fk.topk(fk.dot(int8, codes[:, None]), BEST)[1]

    yield "int8", int8.data.nbytes + 4 * len(vectors), in_int8

    q4 = fk.quantize(vectors, "q4_0")
    yield "4 bits", q4.nbytes, lambda queries: fk.topk(fk.dot(q4, fk.quantize(queries[:, None], "q8_0")), BEST)[1]

    signs = np.packbits(vectors > 0, axis=-1)

    def by_signs(queries):
        distances = fk.hamming(signs, np.packbits(queries > 0, axis=-1)[:, None], dtype=np.uint16)
        return fk.topk(distances, BEST, largest=False)[1]

    yield "1 bit", signs.nbytes, by_signs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", nargs="?", help="an .npy file of unit vectors, a multiple of 32 wide (default: made up)"
    )
    parser.add_argument("--count", type=int, default=1_000_000, help="how many to make up")
    options = parser.parse_args()
    fk.set_num_threads(fk.get_num_threads())  # Start the threads at once, as NumPy does.
    everything = np.load(options.file).astype(np.float32) if options.file else made_up(options.count + QUERIES, 256)
    queries, vectors, truth = everything[:QUERIES], everything[QUERIES:], None
    print(
        f"| Stored as | MB | Recall of the best {BEST} | One query, ms | {QUERIES} queries, ms |\n" + "|---" * 5 + "|"
    )
    for name, size, search in searches(vectors):
        found = search(queries)
        truth = found if truth is None else truth
        recall = np.mean([np.isin(*pair) for pair in zip(found, truth, strict=True)])
        one, many = (min(timeit.repeat(lambda: search(each), number=1, repeat=3)) for each in (queries[:1], queries))  # noqa: B023
        print(f"| {name} | {size / 1e6:.0f} | {recall:.2f} | {one * 1e3:.1f} | {many * 1e3:.0f} |")


if __name__ == "__main__":
    main()
