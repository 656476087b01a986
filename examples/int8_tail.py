"""The elementwise tail of an int8 network, with LiteRT's bits: requantize, residual add, ReLU6, gate."""

import numpy as np

import fastk as fk

INPUT_SCALE = np.float32(0.02)
CONVOLVED, SUMMED, GATED = (fk.QuantizationInfo(*each) for each in ((0.05, -3), (0.07, -40), (0.02, -128)))


def tail(accumulators, residual, gate, convention):
    convolved = fk.requantize(accumulators, CONVOLVED, np.int8, scale=INPUT_SCALE, convention=convention)
    summed = fk.add(convolved, residual, quantization=SUMMED, convention=convention)
    return fk.mul(fk.clamp(summed, 0, 6), gate, quantization=GATED, convention=convention)


def inputs():
    """A 1 x 1 convolution's int32 sums, with a weight scale for each channel, and the tail's other operands."""
    rng = np.random.default_rng(0)
    pixels, weights = rng.integers(-128, 128, (28 * 28, 32)), rng.integers(-127, 128, (64, 32))
    sums = np.int32(pixels @ weights.T)
    return (
        fk.QTensor(sums, fk.QuantizationInfo(rng.uniform(0.002, 0.005, 64), axis=1)),
        fk.QTensor(rng.integers(-128, 128, sums.shape, np.int8), fk.QuantizationInfo(0.03, 5)),
        fk.QTensor(rng.integers(-128, 128, 64, np.int8), fk.QuantizationInfo(1 / 256, -128)),
    )


if __name__ == "__main__":
    operands = inputs()
    device = fk.fuse(tail)(*operands, "litert")
    assert np.array_equal(device.data, tail(*operands, "litert").data)
    print("LiteRT's first outputs:", device.data[0, :12])
    print(
        f"{np.mean(device.data != tail(*operands, None).data):.2%} of its codes differ from the default arithmetic's."
    )
