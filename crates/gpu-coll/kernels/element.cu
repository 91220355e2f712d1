// The arithmetic of each element type. Every function here gives the same bits as its counterpart in
// allfold-core, apart from the payload of a NaN.

template <class T> struct Complex {
    T re, im;
};
struct F16 {
    u16 bits;
};
struct BF16 {
    u16 bits;
};
// LARGEST is the code of the greatest finite value. The code above it is infinity, unless that is 0x7f.
// In an FNUZ format every code is finite, and what would be negative zero is NaN.
template <u32 MANTISSA, u32 BIAS, u32 LARGEST> struct F8 {
    u8 bits;
    static constexpr bool FNUZ = LARGEST == 0x7f;
    static constexpr u32 SHIFT = 23 - MANTISSA, REBIAS = (127 - BIAS) << 23, LEAST_NORMAL = REBIAS + (1 << 23);
    // The float whose last place is worth one subnormal step of this format.
    static constexpr u32 GRID = LEAST_NORMAL + (SHIFT << 23);
};

template <class T> constexpr bool INTEGER = T(1) / T(2) == T(0);
template <class T> constexpr bool INTEGER<Complex<T>> = false;

template <class T> constexpr bool IS_BF16 = false;
template <> constexpr bool IS_BF16<BF16> = true;

// Converts to the accumulator type, exactly.
template <class T> INLINE T widen(T value) { return value; }
INLINE float widen(F16 value) { return half_to_float(value.bits); }
INLINE float widen(BF16 value) { return bit_cast<float>(u32(value.bits) << 16); }
template <u32 M, u32 B, u32 LARGEST> INLINE float widen(F8<M, B, LARGEST> value) {
    using F = F8<M, B, LARGEST>;
    const u32 code = value.bits & 0x7f;
    const u32 subnormal = bit_cast<u32>(bit_cast<float>(F::GRID + code) - bit_cast<float>(F::GRID));
    const u32 finite = code < 1 << M ? subnormal : (code << F::SHIFT) + F::REBIAS;
    const u32 special = code == LARGEST + 1 && code != 0x7f ? 0x7f800000 : 0x7fc00000;
    const bool is_special = F::FNUZ ? value.bits == 0x80 : code > LARGEST;
    return bit_cast<float>((is_special ? special : finite) | u32(value.bits & 0x80) << 24);
}

// Converts back, rounding to nearest even. The 8-bit floats saturate.
template <class T> INLINE void narrow(T& to, T value) { to = value; }
INLINE void narrow(F16& to, float value) { to.bits = float_to_half(value); }
INLINE void narrow(BF16& to, float value) { to.bits = float_to_bfloat16(value); }
template <u32 M, u32 B, u32 LARGEST> INLINE void narrow(F8<M, B, LARGEST>& to, float value) {
    using F = F8<M, B, LARGEST>;
    const u32 magnitude = bit_cast<u32>(value) & 0x7fffffff;
    const u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(F::GRID)) - F::GRID;
    const u32 half = (1 << (F::SHIFT - 1)) - 1 + (magnitude >> F::SHIFT & 1);
    const u32 normal = least((magnitude + half - F::REBIAS) >> F::SHIFT, LARGEST);
    const u32 finite = magnitude < F::LEAST_NORMAL ? subnormal : normal;
    const u32 sign = F::FNUZ && finite == 0 ? 0 : bit_cast<u32>(value) >> 24 & 0x80;
    const u32 nan = F::FNUZ ? 0x80 : 0x7f | sign;
    to.bits = value != value ? nan : finite | sign;
}

// The same for two neighbours, which NVIDIA's GPUs convert and pack with one instruction.
template <class T> INLINE void narrow_pair(T* to, float first, float second) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if constexpr (sizeof(T) == 2) {
        u32 packed;
        if constexpr (IS_BF16<T>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(first), "f"(second));
        else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(first), "f"(second));
        COPY_BITS(to, &packed, sizeof packed);
        return;
    }
#endif
    narrow(to[0], first), narrow(to[1], second);
}

// Adds `b` to `a` without widening them, and returns true, if this GPU can. A float has more than twice their
// digits, so one sum that is rounded twice has the same bits as one that is rounded once.
template <class T> INLINE bool add_packed(Vector& a, const Vector& b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    if constexpr (sizeof(T) == 2) {
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            if constexpr (IS_BF16<T>) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a.word[i]) : "r"(b.word[i]));
            else asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a.word[i]) : "r"(b.word[i]));
        }
        return true;
    }
#endif
    return false;
}

// Equal floats differ at most in the sign of zero, and -0 is the lesser.
template <bool LEAST, class Bits, class T> INLINE T extreme(T a, T b) {
    const Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
    if (a == b) return bit_cast<T>(Bits(LEAST ? x | y : x & y));
    return a != a || (LEAST ? a < b : a > b) ? a : b;
}

template <u32 OP, class T> INLINE T combine(T a, T b) {
    if constexpr (INTEGER<T>) {
        if constexpr (OP == OP_SUM) return T(u64(a) + u64(b));
        else if constexpr (OP == OP_PROD) return T(u64(a) * u64(b));
        else if constexpr (OP == OP_MIN) return a < b ? a : b;
        else if constexpr (OP == OP_MAX) return a > b ? a : b;
        else return OP == OP_AND ? a & b : OP == OP_OR ? a | b : a ^ b;
    } else if constexpr (OP == OP_SUM) return a + b;
    else if constexpr (OP == OP_PROD) return a * b;
    else if constexpr (sizeof(T) == 4) return extreme<OP == OP_MIN, u32>(a, b);
    else return extreme<OP == OP_MIN, u64>(a, b);
}
template <u32 OP, class T> INLINE Complex<T> combine(Complex<T> a, Complex<T> b) {
    if constexpr (OP == OP_SUM) return {a.re + b.re, a.im + b.im};
    else return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// A division is long and few calls need one, so it stays out of line.
template <class T> OUTLINE T divide(T sum, u32 ranks) { return sum / T(ranks); }
template <class T> INLINE T average(T sum, u32 ranks) {
    if constexpr (sizeof(T) < 4) return T(divide<i32>(sum, ranks));
    else return divide(sum, ranks);
}
template <class T> INLINE Complex<T> average(Complex<T> sum, u32 ranks) {
    return {divide(sum.re, ranks), divide(sum.im, ranks)};
}

template <u32 N> struct Constant {
    static constexpr u32 value = N;
};
template <class T> constexpr bool ORDERED = true;
template <class T> constexpr bool ORDERED<Complex<T>> = false;

// Calls `act(Constant<OP>())` for the operator that combines accumulators of type T.
template <class T, class Act> INLINE void with_op(u32 op, Act act) {
    if (op == OP_SUM || op == OP_AVG) act(Constant<OP_SUM>());
    else if (op == OP_PROD) act(Constant<OP_PROD>());
    else if constexpr (ORDERED<T>) {
        if (op == OP_MIN) act(Constant<OP_MIN>());
        else if (op == OP_MAX) act(Constant<OP_MAX>());
        else if constexpr (INTEGER<T>) {
            if (op == OP_AND) act(Constant<OP_AND>());
            else if (op == OP_OR) act(Constant<OP_OR>());
            else act(Constant<OP_XOR>());
        }
    }
}

// Calls `act(T())` for the element type T.
template <class Act> INLINE void with_type(u32 type, Act act) {
    switch (type) {
    case TYPE_I8: return act(i8());
    case TYPE_U8: return act(u8());
    case TYPE_I16: return act(i16());
    case TYPE_U16: return act(u16());
    case TYPE_I32: return act(i32());
    case TYPE_U32: return act(u32());
    case TYPE_I64: return act(i64());
    case TYPE_U64: return act(u64());
    case TYPE_F8E4M3: return act(F8<3, 7, 0x7e>());
    case TYPE_F8E5M2: return act(F8<2, 15, 0x7b>());
    case TYPE_F8E4M3FNUZ: return act(F8<3, 8, 0x7f>());
    case TYPE_F8E5M2FNUZ: return act(F8<2, 16, 0x7f>());
    case TYPE_F16: return act(F16());
    case TYPE_BF16: return act(BF16());
    case TYPE_F32: return act(float());
    case TYPE_F64: return act(double());
    case TYPE_C32: return act(Complex<float>());
    case TYPE_C64: return act(Complex<double>());
    }
}
