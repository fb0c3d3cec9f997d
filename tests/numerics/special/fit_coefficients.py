"""Prints the fitted coefficients of `leapjet.lowering.special`. Run it as a script."""

import mpmath as mp


def fit(function, points, top, bottom):
    """P / Q with Q(0) = 1 and the least squared relative error (Sanathanan-Koerner iteration)."""
    values = [function(x) for x in points]
    q = [1]
    for _ in range(5 if bottom else 1):
        rows, targets = [], []
        for x, y in zip(points, values, strict=True):
            weight = 1 / (y * mp.polyval(q, x, asc=True))
            rows.append(
                [weight * x**k for k in range(top + 1)]
                + [-weight * y * x**k for k in range(1, bottom + 1)]
            )
            targets.append(weight * y)
        solution = list(mp.qr_solve(mp.matrix(rows), mp.matrix(targets))[0])
        p, q = solution[: top + 1], [1, *solution[top + 1 :]]
    error = max(
        abs(mp.polyval(p, x, asc=True) / mp.polyval(q, x, asc=True) / y - 1)
        for x, y in zip(points, values, strict=True)
    )
    return tuple(map(float, p)), tuple(map(float, q)), float(error)


def main():
    mp.mp.dps = 120
    unit = [(1 - mp.cospi((k + mp.mpf(0.5)) / 60)) / 2 for k in range(60)]
    fits = {
        "log_gamma": (lambda t: mp.loggamma(1 + t) / (t * (t - 1)), [7 * u for u in unit], 8, 8),
        "erfcx": (lambda x: mp.erfc(x) * mp.exp(x * x), [4 * u / (1 - u) for u in unit], 9, 10),
        "sinpi": (lambda s: mp.sinpi(mp.sqrt(s)) / mp.sqrt(s), [u / 4 for u in unit], 7, 0),
    }
    for name, arguments in fits.items():
        print(name, *fit(*arguments), sep="\n")


if __name__ == "__main__":
    main()
