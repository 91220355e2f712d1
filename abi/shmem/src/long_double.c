/* What libshmem does with a long double by value. */
#include <math.h>
#include <pshmem.h>
#include <string.h>

_Static_assert(sizeof(long double) == 16, "the Rust side takes it to have 16 bytes");

#pragma GCC visibility push(hidden)

void allfold_long_double_ctx_p(shmem_ctx_t ctx, long double *dest, long double value, int pe) {
    pshmem_ctx_longdouble_put(ctx, dest, &value, 1, pe);
}

void allfold_long_double_p(long double *dest, long double value, int pe) {
    pshmem_longdouble_put(dest, &value, 1, pe);
}

long double allfold_long_double_ctx_g(shmem_ctx_t ctx, const long double *source, int pe) {
    long double value;
    pshmem_ctx_longdouble_get(ctx, &value, source, 1, pe);
    return value;
}

long double allfold_long_double_g(const long double *source, int pe) {
    return allfold_long_double_ctx_g(SHMEM_CTX_DEFAULT, source, pe);
}

/* As in ReduceOp. */
enum op { SUM, PRODUCT, MIN, MAX };

/* Minimum and maximum propagate NaN, and put -0 below +0. */
static long double apply(enum op op, long double a, long double b) {
    if (op == SUM || isnan(a) || isnan(b)) return a + b;
    if (op == PRODUCT) return a * b;
    int a_is_less = a == b ? !!signbit(a) : a < b;
    return a_is_less == (op == MIN) ? a : b;
}

void allfold_long_double_combine(char *right, const char *left, size_t count, enum op op) {
    for (size_t at = 0; at < count * sizeof(long double); at += sizeof(long double)) {
        long double a, b;
        memcpy(&a, left + at, sizeof a);
        memcpy(&b, right + at, sizeof b);
        b = apply(op, a, b);
        memcpy(right + at, &b, sizeof b);
    }
}
