// Poses as cuBLAS, or with SIMULATED_HIP as rocBLAS, with textbook loops that run on the simulator's streams.

#include <stddef.h>

#include <array>
#include <complex>
#include <functional>

struct Blas {
    void* stream;
};

// Of the runtime that this library is linked to.
extern "C" int simulated_enqueue(void* stream, std::function<void()> work);

static int enqueue(Blas* blas, std::function<void()> work) { return simulated_enqueue(blas->stream, work); }

enum { INVALID_VALUE = 7 };

template <class T> T conjugate(T value) { return value; }
template <class T> std::complex<T> conjugate(std::complex<T> value) { return conj(value); }

template <class T> T element(const T* matrix, long stride, int op, long row, long col) {
    if (op == 0) return matrix[row + col * stride];
    return op == 1 ? matrix[col + row * stride] : conjugate(matrix[col + row * stride]);
}

struct Bf16 {
    unsigned short bits;
    operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};

template <class T, class In>
int gemm(Blas* blas, int op_a, int op_b, int m, int n, int k, T alpha, const In* a, int lda, const In* b, int ldb, T beta, T* c, long ldc) {
    if (lda < std::max(1, op_a ? k : m) || ldb < std::max(1, op_b ? n : k) || ldc < std::max(1, m)) return INVALID_VALUE;
    return enqueue(blas, [=] {
        for (int j = 0; j < n; j++)
            for (int i = 0; i < m; i++) {
                T sum = 0, &to = c[i + j * ldc];
                for (int l = 0; l < k; l++) sum += element(a, lda, op_a, i, l) * element(b, ldb, op_b, l, j);
                to = beta == T(0) ? alpha * sum : alpha * sum + beta * to;
            }
    });
}

// `types` are those of A, B, C and the sums. The other two are what the vendor calls them for bf16 and for i8.
using Types = std::array<int, 4>;
static int gemm_ex(Blas* blas, int op_a, int op_b, int m, int n, int k, const void* alpha, const void* a, int lda, const void* b, int ldb,
                   const void* beta, void* c, int ldc, Types types, Types bf16, Types i8) {
    if (types == bf16) return gemm(blas, op_a, op_b, m, n, k, *(float*)alpha, (Bf16*)a, lda, (Bf16*)b, ldb, *(float*)beta, (float*)c, ldc);
    // Only these use cuBLAS's integer tensor cores.
    if (types != i8 || op_a != 1 || op_b != 0 || (lda | ldb | size_t(a) | size_t(b) | size_t(c)) % 16 || (m | k | ldc) % 4) return INVALID_VALUE;
    return gemm(blas, op_a, op_b, m, n, k, *(int*)alpha, (signed char*)a, lda, (signed char*)b, ldb, *(int*)beta, (int*)c, ldc);
}

template <class T>
int trsm(Blas* blas, int right, int upper, int op, int unit, int m, int n, T alpha, const T* t, int ldt, T* x, long ldx) {
    const int order = right ? n : m, count = right ? m : n;
    if (ldt < std::max(1, order) || ldx < std::max(1, m)) return INVALID_VALUE;
    // From the right, the rows of X solve the transposed system.
    const bool backward = upper ^ (op != 0) ^ right;
    return enqueue(blas, [=] {
        const auto factor = [&](int i, int j) { return right ? element(t, ldt, op, j, i) : element(t, ldt, op, i, j); };
        for (int system = 0; system < count; system++) {
            const auto unknown = [&](long i) -> T& { return right ? x[system + i * ldx] : x[i + system * ldx]; };
            for (int step = 0; step < order; step++) {
                const int i = backward ? order - 1 - step : step;
                T sum = alpha * unknown(i);
                for (int j = backward ? i + 1 : 0; j < (backward ? order : i); j++) sum -= factor(i, j) * unknown(j);
                unknown(i) = unit ? sum : sum / factor(i, i);
            }
        }
    });
}

#ifdef SIMULATED_HIP

// rocBLAS numbers its options as CBLAS does.
enum { NONE = 111, CONJUGATE = 113, UPPER = 121, LOWER, NON_UNIT = 131, UNIT, LEFT = 141, RIGHT };

static bool is_within(int value, int least, int most) { return least <= value && value <= most; }

#define ROUTINES(x, T)                                                                                              \
    int rocblas_##x##gemm(Blas* blas, int op_a, int op_b, int m, int n, int k, const T* alpha, const T* a, int lda, \
                          const T* b, int ldb, const T* beta, T* c, int ldc) {                                      \
        if (!is_within(op_a, NONE, CONJUGATE) || !is_within(op_b, NONE, CONJUGATE)) return INVALID_VALUE;           \
        return gemm(blas, op_a - NONE, op_b - NONE, m, n, k, *alpha, a, lda, b, ldb, *beta, c, ldc);                \
    }                                                                                                               \
    int rocblas_##x##trsm(Blas* blas, int side, int fill, int op, int diagonal, int m, int n, const T* alpha,       \
                          const T* t, int ldt, T* unknowns, int ldx) {                                              \
        if (!is_within(side, LEFT, RIGHT) || !is_within(fill, UPPER, LOWER)) return INVALID_VALUE;                  \
        if (!is_within(op, NONE, CONJUGATE) || !is_within(diagonal, NON_UNIT, UNIT)) return INVALID_VALUE;          \
        return trsm(blas, side == RIGHT, fill == UPPER, op - NONE, diagonal == UNIT, m, n, *alpha, t, ldt, unknowns, ldx); \
    }

extern "C" {
int rocblas_create_handle(Blas** blas) { return *blas = new Blas{}, 0; }
int rocblas_destroy_handle(Blas* blas) { return delete blas, 0; }
int rocblas_set_stream(Blas* blas, void* stream) { return blas->stream = stream, 0; }
int rocblas_gemm_ex(Blas* blas, int op_a, int op_b, int m, int n, int k, const void* alpha, const void* a, int of_a, int lda, const void* b,
                    int of_b, int ldb, const void* beta, const void* c, int of_c, int ldc, void* d, int of_d, int ldd, int sums,
                    int algorithm, int solution, unsigned flags) {
    if (c != d || of_c != of_d || ldc != ldd || algorithm || solution || flags) return INVALID_VALUE;
    if (!is_within(op_a, NONE, CONJUGATE) || !is_within(op_b, NONE, CONJUGATE)) return INVALID_VALUE;
    return gemm_ex(blas, op_a - NONE, op_b - NONE, m, n, k, alpha, a, lda, b, ldb, beta, d, ldd, {of_a, of_b, of_c, sums},
                   {168, 168, 151, 151}, {160, 160, 162, 162});
}
ROUTINES(s, float)
ROUTINES(d, double)
ROUTINES(c, std::complex<float>)
ROUTINES(z, std::complex<double>)
}

#else

#define ROUTINES(X, T)                                                                                              \
    int cublas##X##gemm_v2(Blas* blas, int op_a, int op_b, int m, int n, int k, const T* alpha, const T* a, int lda, \
                           const T* b, int ldb, const T* beta, T* c, int ldc) {                                     \
        return gemm(blas, op_a, op_b, m, n, k, *alpha, a, lda, b, ldb, *beta, c, ldc);                              \
    }                                                                                                               \
    int cublas##X##trsm_v2(Blas* blas, int right, int upper, int op, int unit, int m, int n, const T* alpha,        \
                           const T* t, int ldt, T* x, int ldx) {                                                    \
        return trsm(blas, right, upper, op, unit, m, n, *alpha, t, ldt, x, ldx);                                    \
    }

extern "C" {
int cublasCreate_v2(Blas** blas) { return *blas = new Blas{}, 0; }
int cublasDestroy_v2(Blas* blas) { return delete blas, 0; }
int cublasSetStream_v2(Blas* blas, void* stream) { return blas->stream = stream, 0; }
int cublasGemmEx(Blas* blas, int op_a, int op_b, int m, int n, int k, const void* alpha, const void* a, int of_a, int lda, const void* b,
                 int of_b, int ldb, const void* beta, void* c, int of_c, int ldc, int sums, int algorithm) {
    if (algorithm != -1) return INVALID_VALUE;
    return gemm_ex(blas, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, {of_a, of_b, of_c, sums}, {14, 14, 0, 68}, {3, 3, 10, 72});
}
ROUTINES(S, float)
ROUTINES(D, double)
ROUTINES(C, std::complex<float>)
ROUTINES(Z, std::complex<double>)
}

#endif
