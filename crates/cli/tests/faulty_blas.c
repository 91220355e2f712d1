// A BLAS that sleeps through deep products, so that they reach 0.2 GFLOP/s at most on any machine.
// With ERRS_ONCE it spoils one element of a burn-in's first product instead.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>

typedef void gemm(const char *, const char *, const int *, const int *, const int *, const double *,
                  const double *, const int *, const double *, const int *, const double *, double *,
                  const int *);

void dgemm_(const char *op_a, const char *op_b, const int *m, const int *n, const int *k, const double *alpha,
            const double *a, const int *lda, const double *b, const int *ldb, const double *beta, double *c,
            const int *ldc) {
#ifndef ERRS_ONCE
    if (*op_b == 'T' && *k > 512) usleep(2.0 * *m * *n * *k / 200);
#endif
    ((gemm *)dlsym(RTLD_NEXT, "dgemm_"))(op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
#ifdef ERRS_ONCE
    static _Atomic int calls;
    if (*op_a == 'N' && *op_b == 'T' && *beta == 0 && calls++ == 0) c[0] += 1e-3;
#endif
}
