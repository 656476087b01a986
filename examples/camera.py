"""A camera pipeline in one pass, from a Bayer mosaic to a sharpened picture.

    python examples/camera.py [PHOTO] [-o camera.png]

It makes the mosaic that a sensor would have recorded of the photograph, develops that, and shows both.
"""

import argparse
import timeit

import matplotlib.pyplot as plt
import numpy as np
import skimage
from numpy.lib.stride_tricks import sliding_window_view

import fastk as fk

MATRIX = (1.66, -0.52, -0.14), (-0.21, 1.48, -0.27), (0.03, -0.55, 1.52)
TONE = np.uint8(np.rint(255 * np.linspace(0, 1, 4096) ** (1 / 2.2)))
RED_GAIN, BLUE_GAIN = 2.0, 1.6


def demosaic(raw):
    """Even rows have red and green, and odd ones green and blue. A missing colour is the mean of its neighbours."""
    windows = sliding_window_view(np.pad(raw, 1, mode="reflect"), (3, 3))

    def pixels(row, column):
        w = windows[row::2, column::2]
        own, sides, ends = w[..., 1, 1], (w[..., 1, 0] + w[..., 1, 2]) / 2, (w[..., 0, 1] + w[..., 2, 1]) / 2
        cross, corners = (sides + ends) / 2, w[..., ::2, ::2].mean((-2, -1))
        colours = [(own, cross, corners), (sides, own, ends), (ends, own, sides), (corners, cross, own)]
        return np.stack(colours[2 * row + column], -1)

    quads = np.stack([np.stack([pixels(row, 0), pixels(row, 1)], 2) for row in (0, 1)], 1)
    return quads.reshape(*raw.shape, 3)


@fk.fuse
def camera(raw, red_gain, blue_gain):
    rgb = demosaic(raw)
    r, g, b = rgb[..., 0] * red_gain, rgb[..., 1], rgb[..., 2] * blue_gain
    picture = fk.lut(np.stack([x * r + y * g + z * b for x, y, z in MATRIX], -1), TONE)
    return 2 * picture - fk.correlate(picture, np.outer([1, 2, 1], [1, 2, 1]) / 16)


def recorded(photo):
    """The 12-bit mosaic from which `camera` gives about this photograph."""
    light = (photo[: len(photo) // 2 * 2, : photo.shape[1] // 2 * 2] / 255) ** 2.2
    sensed = light @ np.linalg.inv(MATRIX).T / (RED_GAIN, 1, BLUE_GAIN)
    rows, columns = np.indices(sensed.shape[:2])
    return np.uint16(np.rint(4095 * sensed[rows, columns, rows % 2 + columns % 2].clip(0, 1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", help="by default, Stefan van der Walt's cat from scikit-image")
    parser.add_argument("-o", "--output", default="camera.png")
    options = parser.parse_args()
    photo = skimage.util.img_as_ubyte(skimage.io.imread(options.photo)) if options.photo else skimage.data.chelsea()
    raw = recorded(skimage.color.gray2rgb(photo) if photo.ndim == 2 else photo[..., :3])
    picture = camera(raw, RED_GAIN, BLUE_GAIN)
    seconds = min(timeit.repeat(lambda: camera(raw, RED_GAIN, BLUE_GAIN, out=picture), number=1, repeat=20))
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
    left.imshow(TONE[raw], cmap="gray", interpolation="nearest")
    right.imshow(picture)
    for axes, title in (left, "The sensor's mosaic"), (right, "Developed in one pass"):
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(options.output, dpi=90)
    print(f"Developed {raw.shape[1]} x {raw.shape[0]} pixels in {seconds * 1e3:.2f} ms, and wrote {options.output}")


if __name__ == "__main__":
    main()
