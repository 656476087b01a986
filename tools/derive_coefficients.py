"""Derives the polynomials of the transcendental functions, and prints the module `fastk.arithmetic.coefficients`.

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


def atanh_tail(z):
    return sum(2 * z**k / (2 * k + 5) for k in range(60))


def log2_over_s(z):
    return (2 + z * atanh_rest(z)) / mpmath.ln(2)


def exp2_rest(r):
    return mpmath.ln(2) * (1 + mpmath.ln(2) * r * exp_rest(mpmath.ln(2) * r))


def sin_rest(z):
    return -sum((-z) ** k / mpmath.factorial(2 * k + 3) for k in range(40))


def atan_rest(z):
    return (mpmath.atan(mpmath.sqrt(z)) / mpmath.sqrt(z) - 1) / z


REACH = mpmath.ln(2) / 2 * 1.001

# Name: what it approximates, the function, its interval, and the number of terms by float width.
POLYNOMIALS = {
    "EXP": ("(exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2", exp_rest, [-REACH, REACH], {32: 5, 64: 10}),
    "LOG": ("(log(1 + f) - f) / f**2 for f in [-1/4, 1/2]", log_rest, [-0.25, 0.5], {32: 8}),
    "ATANH": ("(2 atanh(s) / s - 2) / s**2 in s**2, for |s| <= 1/5", atanh_rest, [0, 0.04], {64: 8}),
    "ATANH_TAIL": ("(2 atanh(s) - 2 s - 2 s**3 / 3) / s**5 in s**2, for |s| <= 1/5", atanh_tail, [0, 0.04], {64: 9}),
    "SHORT_LOG2": ("log2((1 + s) / (1 - s)) / s in s**2, for |s| <= 1/5, to 34 bits", log2_over_s, [0, 0.04], {64: 5}),
    "SHORT_EXP2": ("(2**r - 1) / r for |r| <= 1/2, to 27 bits", exp2_rest, [-0.5, 0.5], {64: 6}),
    "SIN": ("(sin(r) - r) / r**3 in r**2, for |r| <= 1.6", sin_rest, [0, 2.56], {32: 5, 64: 8}),
    "ATAN": ("(atan(t) - t) / t**3 in t**2, for |t| <= 1", atan_rest, [0, 1], {32: 9, 64: 21}),
}


def short_sine(count, top):
    """The float32 terms of SIN. Rounding the lowest would bias the peak by an ulp, so the others make up for that."""
    z = top * np.cos(np.linspace(0, np.pi / 2, 200, endpoint=False)) ** 2
    rest, weights, terms = np.array([float(sin_rest(mpmath.mpf(each))) for each in z]), z**1.5, []
    for power in range(count):
        fit = np.linalg.lstsq(weights[:, None] * z[:, None] ** np.arange(power, count), weights * rest)[0]
        terms.insert(0, np.float32(fit[0]))
        rest -= float(terms[0]) * z**power
    return terms


def module_text():
    lines = ['"""Written by tools/derive_coefficients.py. By float width, from the highest power down."""']
    for name, (meaning, function, interval, counts) in POLYNOMIALS.items():
        widths = []
        for bits, count in counts.items():
            rounded = np.float32 if bits == 32 else np.float64
            fit = (
                short_sine(count, interval[1])
                if (name, bits) == ("SIN", 32)
                else mpmath.chebyfit(function, interval, count)
            )
            terms = [str(rounded(float(term))) for term in fit]
            widths.append(f"{bits}: ({', '.join(terms)})")
        lines += ["", f"#: {meaning}.", f"{name} = {{{', '.join(widths)}}}"]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(module_text(), end="")
