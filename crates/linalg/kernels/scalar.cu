// The element type, T. `Real` and `PARTS` are defined before this file.

struct T {
    Real part[PARTS];
};

constexpr int IM = PARTS - 1;

INLINE T operator+(T a, T b) {
    for (int i = 0; i < PARTS; i++) a.part[i] += b.part[i];
    return a;
}

INLINE T operator-(T a, T b) {
    for (int i = 0; i < PARTS; i++) a.part[i] -= b.part[i];
    return a;
}

INLINE T operator*(T a, T b) {
    T product;
    product.part[0] = a.part[0] * b.part[0];
    if (PARTS == 2) {
        product.part[0] -= a.part[IM] * b.part[IM];
        product.part[IM] = a.part[0] * b.part[IM] + a.part[IM] * b.part[0];
    }
    return product;
}

INLINE T operator/(T a, Real b) {
    for (int i = 0; i < PARTS; i++) a.part[i] /= b;
    return a;
}

INLINE T conjugate(T a) {
    if (PARTS == 2) a.part[IM] = -a.part[IM];
    return a;
}

// |re| + |im|, by which BLAS chooses pivots.
INLINE Real magnitude(T a) {
    Real sum = 0;
    for (int i = 0; i < PARTS; i++) sum += a.part[i] < 0 ? -a.part[i] : a.part[i];
    return sum;
}

// Scaling by the magnitude first keeps a complex division from overflowing.
INLINE T operator/(T a, T b) {
    if (PARTS == 1) return a / b.part[0];
    const Real size = magnitude(b);
    const T unit = b / size;
    return a / size * conjugate(unit) / (unit * conjugate(unit)).part[0];
}
