"""Blends two photographs through a round mask in one fused pass, and times that beside NumPy."""

import argparse
import time
import timeit

import numpy as np
from PIL import Image, ImageOps
from skimage import data

import fastk as fk


@fk.fuse
def blend(fg, bg, alpha):
    return fk.add(fk.mul(fg, alpha, scale=1 / 255), fk.mul(bg, fk.sub(255, alpha), scale=1 / 255))


def blend_with_numpy(fg, bg, alpha):
    """The same bits."""
    weight = alpha.astype(np.uint16)
    return np.minimum((fg * weight + 127) // 255 + (bg * (255 - weight) + 127) // 255, 255).astype(np.uint8)


def photograph(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):  # Pillow would clip 16-bit greys instead of scaling them.
        image = Image.fromarray(fk.mul(np.asarray(image), 1 / 257, dtype=np.uint8))
    return image.convert("RGB")


def seconds(call):
    """This thread's own time, which leaves out what other processes take on a busy machine."""
    count, total = timeit.Timer(call, timer=time.thread_time).autorange()
    return total / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", help="a foreground and a background (default: scikit-image's samples)")
    parser.add_argument("-o", "--output", default="blend.png")
    options = parser.parse_args()
    if len(options.images) not in (0, 2):
        parser.error("name two images, or none")
    try:
        front, back = (
            map(photograph, options.images)
            if options.images
            else map(Image.fromarray, (data.astronaut(), data.coffee()))
        )
        fg, bg = np.asarray(front), np.asarray(ImageOps.fit(back, front.size))
        y, x = np.ogrid[-1 : 1 : front.height * 1j, -1 : 1 : front.width * 1j]
        alpha = fk.cast((1.05 - np.hypot(x, y)) * 600, np.uint8)[..., None]
        frame = blend(fg, bg, alpha)
        Image.fromarray(frame).save(options.output)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")

    assert np.array_equal(frame, blend_with_numpy(fg, bg, alpha))
    fk.set_num_threads(1)  # As NumPy has.
    ours, numpy = seconds(lambda: blend(fg, bg, alpha, out=frame)), seconds(lambda: blend_with_numpy(fg, bg, alpha))
    print(f"Wrote {options.output} ({front.width} x {front.height}).")
    print(
        f"fastk {ours * 1e3:.3f} ms, NumPy {numpy * 1e3:.3f} ms: {numpy / ours:.0f} times as fast, with the same bits."
    )


if __name__ == "__main__":
    main()
