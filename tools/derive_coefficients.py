"""Derives the polynomials of exp and log, and prints the module `fastk.arithmetic.coefficients`.

Each is the Chebyshev interpolant of the part of the function that its leading terms leave over, which is
within a few percent of the minimax polynomial. Run: python tools/derive_coefficients.py
"""

import mpmath
import numpy as np

mpmath.mp.prec = 200


def exp_rest(r):
    return mpmath.nsum(lambda k: r**k / mpmath.factorial(k + 2), [0, 40])


def log_rest(f):
    return -sum((-f) ** k / (k + 2) for k in range(200))


def atanh_rest(z):
    return mpmath.nsum(lambda k: 2 * z**k / (2 * k + 3), [0, 60])


REACH = mpmath.ln(2) / 2 * 1.001

# Name: what it approximates, the function, its interval, and the number of terms by float width.
POLYNOMIALS = {
    "EXP": ("(exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2", exp_rest, [-REACH, REACH], {32: 5, 64: 10}),
    "LOG": ("(log(1 + f) - f) / f**2 for f in [-1/4, 1/2]", log_rest, [-0.25, 0.5], {32: 8}),
    "ATANH": ("(2 atanh(s) / s - 2) / s**2 in s**2, for |s| <= 1/5", atanh_rest, [0, 0.04], {64: 8}),
}


def module_text():
    lines = ['"""Written by tools/derive_coefficients.py. By float width, from the highest power down."""']
    for name, (meaning, function, interval, counts) in POLYNOMIALS.items():
        widths = []
        for bits, count in counts.items():
            rounded = np.float32 if bits == 32 else np.float64
            terms = [str(rounded(float(term))) for term in mpmath.chebyfit(function, interval, count)]
            widths.append(f"{bits}: ({', '.join(terms)})")
        lines += ["", f"#: {meaning}.", f"{name} = {{{', '.join(widths)}}}"]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(module_text(), end="")
