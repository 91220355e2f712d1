// Poses as cuBLAS, with textbook loops that run on the streams of driver.cc.

#include <dlfcn.h>
#include <stddef.h>

#include <complex>
#include <functional>

struct Blas {
    void* stream;
};

static int enqueue(Blas* blas, std::function<void()> work) {
    struct Entry {
        size_t argument_bytes;
        void (*run)(const void*, unsigned, unsigned, unsigned);
    };
    static const Entry entry{sizeof(void*), [](const void* argument, unsigned, unsigned, unsigned) {
        auto* work = *(std::function<void()>* const*)argument;
        (*work)(), delete work;
    }};
    using Launch = int(const Entry*, int, int, int, int, int, int, int, void*, void**, void**);
    static const auto launch = (Launch*)dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel");
    auto* kept = new std::function<void()>(work);
    void* parameter = &kept;
    return launch(&entry, 1, 1, 1, 1, 1, 1, 0, blas->stream, &parameter, nullptr);
}

enum { INVALID_VALUE = 7 };

template <class T> T conjugate(T value) { return value; }
template <class T> std::complex<T> conjugate(std::complex<T> value) { return conj(value); }

template <class T> T element(const T* matrix, long stride, int op, long row, long col) {
    if (op == 0) return matrix[row + col * stride];
    return op == 1 ? matrix[col + row * stride] : conjugate(matrix[col + row * stride]);
}

template <class T>
int gemm(Blas* blas, int op_a, int op_b, int m, int n, int k, T alpha, const T* a, int lda, const T* b, int ldb, T beta, T* c, long ldc) {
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
ROUTINES(S, float)
ROUTINES(D, double)
ROUTINES(C, std::complex<float>)
ROUTINES(Z, std::complex<double>)
}
