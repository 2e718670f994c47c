"""Functions of the prelude in which an element takes as many steps as its data asks.

A tile steps until its last element is done. Masked lanes take part, so no NaN or infinity may keep a loop going.
"""

_RECURRENCE = """
def {family}_recurrence(x, degree, first):
    value, _ = tl.broadcast(first, degree)
    before = tl.full(value.shape, 1, x.dtype)
    reached = tl.full([], 1, tl.int64)
    while any_lane((reached < degree) & (value == value)):
        for _step in tl.static_range(4):
            k = reached.to(x.dtype)
            before, value = value, tl.where(reached < degree, {following}, value)
            reached += 1
    return tl.where(degree > 0, value, (degree == 0).to(x.dtype))
"""
_FOLLOWING = {
    "chebyshev": "2 * x * value - before",
    "hermite_h": "2 * x * value - 2 * k * before",
    "hermite_he": "x * value - k * before",
    "laguerre": "libdevice.div_rn((2 * k + (1 - x)) * value - k * before, k + 1)",
    "legendre": "libdevice.div_rn((2 * k + 1) * x * value - k * before, k + 1)",
}

SOURCE = "".join(_RECURRENCE.format(family=family, following=step) for family, step in _FOLLOWING.items())
SOURCE += """
def any_lane(holds):
    return tl.max(tl.ravel(holds.to(tl.int32) + tl.zeros([1], tl.int32), can_reorder=True), 0) != 0

def euclid(a, b):
    a, b = tl.broadcast(tl.abs(a), tl.abs(b))
    while any_lane(a != 0):
        for _step in tl.static_range(4):
            a, b = tl.where(a != 0, b % tl.where(a != 0, a, 1), a), tl.where(a != 0, a, b)
    return b

def whole_degree(n):
    return tl.where(tl.abs(n) < 2.0**63, n, -1).to(tl.int64)

def chebyshev(x, n, first):
    # With x = cos t, each kind is cos nt + (first - x) sin nt / sin t. The angle of |x| is the more exact.
    degree = whole_degree(n)
    closed = (tl.abs(x) <= 1) & (degree > 8)
    count, sign = degree.to(x.dtype), libdevice.copysign(tl.full([], 1, x.dtype), x)
    angle = libdevice.acos(tl.abs(x))
    ratio = tl.where(angle == 0, count, libdevice.sin(count * angle) / libdevice.sin(angle))
    value = (libdevice.cos(count * angle) + (first - x) * sign * ratio) * tl.where(degree % 2 == 0, 1, sign)
    return tl.where(closed, value, chebyshev_recurrence(x, tl.where(closed, 0, degree), first))

def hermite(x, n, physicists: tl.constexpr):
    # Eager gives up at these degrees.
    degree = whole_degree(n)
    beyond = degree > (512 if x.dtype.is_fp64() else 128)
    degree = tl.where(beyond, 0, degree)
    value = hermite_h_recurrence(x, degree, 2 * x) if physicists else hermite_he_recurrence(x, degree, x)
    return tl.where(beyond, float("nan"), value)

def laguerre(x, n):
    degree = whole_degree(n)
    return laguerre_recurrence(x, tl.where(x == 0, tl.minimum(degree, 0), degree), 1 - x)

def legendre(x, n):
    degree = whole_degree(n)
    return legendre_recurrence(x, tl.where((tl.abs(x) == 1) & (degree > 0), degree % 2, degree), x)

def hurwitz_zeta(x, q):
    # Term by term to nine past zero or past q, and the rest by Euler and Maclaurin.
    x, q = tl.broadcast(x, q)
    pole = (x == 1) | (~(x < 1) & (q <= 0) & (q == libdevice.floor(q)))
    defined = ~pole & (x > 1) & ((q > 0) | (x == libdevice.floor(x)))
    steps = 9 + tl.where(defined & (q < 0), libdevice.ceil(-q), 0).to(tl.int64)
    total = tl.zeros_like(x)
    k = tl.full([], 0, tl.int64)
    while any_lane(k < steps):
        total += tl.where(k < steps, libdevice.pow(q + k.to(x.dtype), -x), 0)
        k += 1
    end = q + steps.to(x.dtype)
    # The Bernoulli numbers, each over its factorial.
    series = tl.full([], -174611 / 802857662698291200000, x.dtype)
    for n in tl.static_range(9, 0, -1):
        series = series * ((x + (2 * n - 1)) / end) * ((x + 2 * n) / end) + (
            1 / 12, -1 / 720, 1 / 30240, -1 / 1209600, 1 / 47900160, -691 / 1307674368000, 1 / 74724249600,
            -3617 / 10670622842880000, 43867 / 5109094217170944000,
        )[n - 1]
    rest = libdevice.pow(end, 1 - x)
    total += tl.where(rest == 0, 0, rest * (1 / (x - 1) + (0.5 + series * x / end) / end))
    return tl.where(pole, float("inf"), tl.where(defined, total, float("nan")))

def incomplete_gamma(shape, x, upper: tl.constexpr):
    # In float64, whose spare digits pay for the cancellations. Below a + 1 the lower function is a series, and
    # above it the upper is a continued fraction. Where both would be long, Temme's expansion needs one term.
    given, x = tl.broadcast(shape.to(tl.float64), x.to(tl.float64))
    a = tl.maximum(given, 2.0**-30)  # Below this, the upper function is in proportion to a.
    below, large = x < a + 1, a > 4096
    term = tl.where(below, 1, a / (x + 1 - a))
    total, ratio, k = term, term / a, tl.full([], 1, tl.float64)
    while any_lane(~large & (x > 0) & (tl.abs(term) > total * 2.0**-54)):
        divisor = x + 1 - a + 2 * k
        ratio = 1 / tl.where(below, a + k, divisor + k * (a - k) * ratio)
        term *= tl.where(below, x * ratio, divisor * ratio - 1)
        total += term
        k += 1
    near = total * libdevice.exp(a * libdevice.log(x) - x - libdevice.lgamma(a + 1))
    near = tl.where(x == float("inf"), 0, near)
    tail = tl.where(below, 1 - near, near) * (given / a)
    value = tail if upper else tl.where(below & (given == a), near, 1 - tail)
    excess = tl.minimum((x - a) / a, 8, tl.PropagateNan.ALL)
    eta = libdevice.copysign(tl.sqrt(2 * (excess - libdevice.log1p(excess))), excess)
    weight = tl.where(tl.abs(eta) < 2.0**-10, eta / 12 - 1 / 3, 1 / excess - 1 / eta)
    remainder = weight * libdevice.exp(a * eta * eta * -0.5) / tl.sqrt(a * 6.283185307179586)
    side = 1 if upper else -1
    value = tl.where(large, libdevice.erfc(side * eta * tl.sqrt(a / 2)) / 2 + side * remainder, value)
    value = tl.where((x == 0) | (a == float("inf")), 1 if upper else 0, value)
    defined = (given >= 0) & (x >= 0) & ((given != x) | ((x > 0) & (x < float("inf"))))
    return tl.where(defined, value, float("nan")).to(shape.dtype)
"""
