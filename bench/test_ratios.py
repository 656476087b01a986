"""Times each case through fastk's interfaces, its peers and a streaming loop."""

import ml_dtypes
import numpy as np

import fastk as fk
from bench import interfaces, operands, peers, streaming, timing

ROUNDS, FEWEST_ROUNDS = 7, 3
BUDGET = 0.06
"""Seconds of rounds for one case, unless the fewest rounds take longer."""
COMPARED = 20_000


def test_ratio(benchmark, case, pytestconfig, results):
    job = case.job()
    fk.set_num_threads(job.threads)
    ours = interfaces.contenders(job, pytestconfig.option.interfaces.split(","))
    rivals = peers.contenders(job)
    peers.set_threads(job.threads)
    theirs = [contender for _, contender in rivals]
    outputs = _check_agreement(job, ours + theirs)
    arrays = [source for source in job.sources if isinstance(source, np.ndarray)]
    streams = streaming.contenders(arrays, outputs, job.threads)
    for stream in streams:
        stream.result()
    peers.set_threads(job.threads)  # Numba's first launch resets PyTorch's count

    first_round = timing.run_round(ours + streams + theirs)
    field = ours + timing.in_the_running(streams, 1.3) + timing.in_the_running(theirs)
    rounds = pytestconfig.option.rounds or min(ROUNDS, max(FEWEST_ROUNDS, int(BUDGET / first_round)))
    benchmark.pedantic(timing.run_round, (field,), rounds=max(1, rounds - 1))

    while len(ours[0].samples) < ROUNDS and not all(contender.is_steady for contender in field):
        timing.run_round(field)

    record = {
        "workload": case.workload.name,
        "family": case.workload.family,
        "size": case.size,
        "layout": case.layout,
        "awkward": case.layout != case.workload.layout,
        "threads": case.threads,
        "shape": case.shape,
        "light": case.workload.light,
        "fastk": {contender.name: contender.seconds for contender in ours},
        "peers": {contender.name: contender.seconds for contender in theirs},
        "targets": {contender.name: peer.target or case.workload.target for peer, contender in rivals},
        "stream": min(stream.seconds for stream in streams),
    }
    results["cases"][case.id] = benchmark.extra_info = record
    if benchmark.stats:  # pytest-benchmark's own files then hold fastk's time, not the whole round's
        benchmark.stats.stats.data[:] = ours[0].samples


def _check_agreement(job, contenders):
    """Runs every contender once, checks that all do the same job, and returns the job's outputs."""
    original = job.out.copy() if job.out is job.sources[0] else None
    expected = outputs = None
    for contender in contenders:
        if original is not None:
            np.copyto(job.out, original)
        result = contender.result()
        result = [np.asarray(x) for x in (result if isinstance(result, tuple) else (result,))]
        # Both ends, so that the tail counts; only the start where a peer does only that.
        actual = np.concatenate([result[0].flat[:COMPARED], result[0].flat[max(COMPARED, result[0].size - 99) :]])
        if expected is None:
            expected, outputs = actual, result
        _assert_close(actual, expected if contender.work == 1 else expected[: actual.size], contender.name)
    return outputs if job.out is None else [job.out]


def _assert_close(actual, expected, name):
    """Equal up to rounding: a step for integers, a few ulp of the operands' magnitude for floats."""
    kind = operands.kind_of(expected.dtype)
    rtol = min(4 * float(ml_dtypes.finfo(expected.dtype).eps), 0.125) if kind in "fc" else 0
    atol = 1 if kind in "iu" else 4 * rtol
    wide = np.complex128 if kind == "c" else np.float64
    np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol, atol, err_msg=name)
