// Poses as cuSOLVER, or with SIMULATED_HIP as rocSOLVER, with Jacobi's method on the simulator's streams.

#include <stddef.h>
#include <stdint.h>

#include <algorithm>
#include <complex>
#include <functional>
#include <numeric>
#include <vector>

// As in blas.cc.
struct Handle {
    void* stream;
};

extern "C" int simulated_enqueue(void* stream, std::function<void()> work);

using Number = std::complex<double>;

template <class Real> void store(Real& to, Number value) { to = value.real(); }
template <class Real> void store(std::complex<Real>& to, Number value) { to = value; }

// Diagonalises the Hermitian `a`, and applies the same rotations to the columns of `v`. Returns whether it has converged.
static bool jacobi(long n, std::vector<Number>& a, std::vector<Number>& v) {
    for (int sweep = 0; sweep < 40; sweep++) {
        double off = 0, all = 0;
        for (long at = 0; at < n * n; at++) all += norm(a[at]), off += at % (n + 1) ? norm(a[at]) : 0;
        if (off <= 1e-31 * all) return true;
        for (long q = 1; q < n; q++)
            for (long p = 0; p < q; p++) {
                const Number pivot = a[p + q * n];
                if (pivot == 0.0) continue;
                const double angle = atan(2 * abs(pivot) / (a[q + q * n] - a[p + p * n]).real()) / 2, c = cos(angle);
                const Number s = sin(angle) * pivot / abs(pivot);
                const auto rotate = [c](Number& x, Number& y, Number s) {
                    const Number old = x;
                    x = c * old - conj(s) * y, y = s * old + c * y;
                };
                for (long i = 0; i < n; i++) rotate(a[i + p * n], a[i + q * n], s), rotate(v[i + p * n], v[i + q * n], s);
                for (long j = 0; j < n; j++) rotate(a[p + j * n], a[q + j * n], conj(s));
                a[p + q * n] = a[q + p * n] = 0;
            }
    }
    return false;
}

template <class T, class Real> int syevd(Handle* handle, bool upper, long n, void* matrix, long lda, void* values, int* info) {
    if (lda < std::max(1L, n)) return 3;
    return simulated_enqueue(handle->stream, [=] {
        T* const stored = (T*)matrix;
        std::vector<Number> a(n * n), v(n * n);
        for (long j = 0; j < n; j++) {
            for (long i = 0; i < j; i++) {
                a[i + j * n] = upper ? Number(stored[i + j * lda]) : conj(Number(stored[j + i * lda]));
                a[j + i * n] = conj(a[i + j * n]);
            }
            a[j + j * n] = std::real(stored[j + j * lda]), v[j + j * n] = 1;
        }
        if ((*info = !jacobi(n, a, v))) return;
        std::vector<long> order(n);
        std::iota(order.begin(), order.end(), 0);
        std::sort(order.begin(), order.end(), [&](long x, long y) { return a[x + x * n].real() < a[y + y * n].real(); });
        for (long j = 0; j < n; j++) {
            ((Real*)values)[j] = a[order[j] * (n + 1)].real();
            for (long i = 0; i < n; i++) store(stored[i + j * lda], v[i + order[j] * n]);
        }
    });
}

#ifdef SIMULATED_HIP

enum { ORIGINAL = 211, UPPER = 121, LOWER = 122, INVALID_VALUE = 11 };

#define ROUTINE(name, T, Real)                                                                                       \
    extern "C" int rocsolver_##name(Handle* handle, int evect, int fill, int n, T* a, int lda, Real* d, Real* e, int* info) { \
        if (evect != ORIGINAL || (fill != UPPER && fill != LOWER) || !e) return INVALID_VALUE;                       \
        return syevd<T, Real>(handle, fill == UPPER, n, a, lda, d, info);                                            \
    }

ROUTINE(ssyevd, float, float)
ROUTINE(dsyevd, double, double)
ROUTINE(cheevd, std::complex<float>, float)
ROUTINE(zheevd, std::complex<double>, double)

#else

enum { R_32F = 0, R_64F = 1, C_32F = 4, C_64F = 5, VECTORS = 1, INVALID_VALUE = 3 };

extern "C" {
int cusolverDnCreate(Handle** handle) { return *handle = new Handle{}, 0; }
int cusolverDnDestroy(Handle* handle) { return delete handle, 0; }
int cusolverDnSetStream(Handle* handle, void* stream) { return handle->stream = stream, 0; }
int cusolverDnCreateParams(int** params) { return *params = new int, 0; }
int cusolverDnDestroyParams(int* params) { return delete params, 0; }

int cusolverDnXsyevd_bufferSize(Handle*, int*, int, int, int64_t n, int, void*, int64_t, int, void*, int, size_t* on_device, size_t* on_host) {
    return *on_device = 16 * n * n, *on_host = 24, 0;
}

int cusolverDnXsyevd(Handle* handle, int* params, int job, int upper, int64_t n, int of_a, void* a, int64_t lda, int of_values, void* values,
                     int compute, void* on_device, size_t device_bytes, void* on_host, size_t host_bytes, int* info) {
    if (!params || job != VECTORS || (upper & ~1) || compute != of_a || of_values != (of_a & 1)) return INVALID_VALUE;
    if (!on_device || device_bytes < size_t(16 * n * n) || !on_host || host_bytes < 24) return INVALID_VALUE;
    switch (of_a) {
    case R_32F: return syevd<float, float>(handle, upper, n, a, lda, values, info);
    case R_64F: return syevd<double, double>(handle, upper, n, a, lda, values, info);
    case C_32F: return syevd<std::complex<float>, float>(handle, upper, n, a, lda, values, info);
    case C_64F: return syevd<std::complex<double>, double>(handle, upper, n, a, lda, values, info);
    default: return INVALID_VALUE;
    }
}
}

#endif
