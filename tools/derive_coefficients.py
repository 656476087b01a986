"""Derives the polynomials of exp, log and tanh, and prints the module `fastk.arithmetic.coefficients`.

Each is the Chebyshev interpolant of the part of the function that its leading terms leave over, which is
within a few percent of the minimax polynomial. Run: python tools/derive_coefficients.py
"""

import mpmath
import numpy as np

mpmath.mp.prec = 200
TANH_SERIES_LIMIT = 0.625


def exp_rest(r):
    return mpmath.nsum(lambda k: r**k / mpmath.factorial(k + 2), [0, 40])


def log_rest(z):
    return mpmath.nsum(lambda k: 2 * z**k / (2 * k + 3), [0, 60])


def tanh_rest(z):
    x = mpmath.sqrt(z)
    return (mpmath.tanh(x) / x - 1) / z


HALF_LN2 = mpmath.ln(2) / 2 * 1.001
LARGEST_S = (mpmath.sqrt(2) - 1) / (mpmath.sqrt(2) + 1)

# Name: what it approximates, the function, its interval, and the number of terms for 32 and 64 bits.
POLYNOMIALS = {
    "EXP": ("(exp(r) - 1 - r) / r**2 in r, for |r| <= ln(2) / 2", exp_rest, [-HALF_LN2, HALF_LN2], (5, 10)),
    "LOG": ("(2 atanh(s) / s - 2) / s**2 in s**2, for |s| <= 0.172", log_rest, [0, LARGEST_S**2], (3, 7)),
    "TANH": (
        "(tanh(x) / x - 1) / x**2 in x**2, up to the limit",
        tanh_rest,
        [0, TANH_SERIES_LIMIT**2],
        (5, 11),
    ),
}


def module_text():
    lines = [
        '"""Written by tools/derive_coefficients.py. By float width, from the highest power down."""',
        "",
    ]
    lines.append(f"TANH_SERIES_LIMIT = {TANH_SERIES_LIMIT}")
    for name, (meaning, function, interval, counts) in POLYNOMIALS.items():
        lines += ["", f"#: {meaning}.", f"{name} = {{"]
        for dtype, count in zip((np.float32, np.float64), counts, strict=True):
            terms = [f"        {dtype(float(term))!s}," for term in mpmath.chebyfit(function, interval, count)]
            lines += [f"    {np.finfo(dtype).bits}: (", *terms, "    ),"]
        lines.append("}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(module_text(), end="")
