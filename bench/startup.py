"""Short scripts, whose whole processes are timed."""

_PICTURE = """
import numpy as np
picture = np.resize(np.arange(251, dtype=np.uint8), (1080, 1920, 3))
"""

OPENCV = f"""{_PICTURE}
import cv2
gray = cv2.cvtColor(cv2.convertScaleAbs(picture, alpha=1.2, beta=10), cv2.COLOR_RGB2GRAY)
"""

TWO_FORMULAS = f"""{_PICTURE}
import fastk as fk
bright = fk.fuse(lambda p: 1.2 * p + 10)(picture)
gray = fk.fuse(lambda p: 0.299 * p[..., 0] + 0.587 * p[..., 1] + 0.114 * p[..., 2])(bright)
"""

DOZEN_CALLS = f"""{TWO_FORMULAS}
x = fk.cast(gray, np.float32)
fk.absdiff(picture, bright), fk.minmax(gray), fk.histogram(gray, 256, (0, 256)), fk.sum(gray), fk.mean(x, axis=1)
fk.softmax(x), fk.topk(x, 5), fk.dequantize(fk.quantize(x, "q4_0")), fk.quantize(x, "mxfp4")
"""
