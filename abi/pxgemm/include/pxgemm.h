/* allfold's libpxgemm: level-3 PBLAS, ScaLAPACK's Cholesky, LU and eigenvalue routines, p?gemr2d, and
 * COSMA's C interface.
 *
 * The routines take ScaLAPACK's arguments, and every process of the grid calls them. Each also has the
 * names in capitals, and without the underscore. p?gemm also has the prefix cosma_, and p?tran and p?gemr2d costa_.
 * A complex number is two reals, the real part first. The output must not overlap an input.
 *
 * Integers are as wide as those of the program's BLACS. Define PXGEMM_INT if that is not `int`.
 * Include <mpi.h> first for ?multiply_using_layout. */
#ifndef PXGEMM_H
#define PXGEMM_H

#ifndef PXGEMM_INT
#define PXGEMM_INT int
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* A matrix, the row and the column at which its submatrix starts, and its descriptor. */
#define PXGEMM_MATRIX(T) T*, const PXGEMM_INT*, const PXGEMM_INT*, const PXGEMM_INT*

/* C = alpha op(A) op(B) + beta C. With beta = 0, C is not read. */
#define PXGEMM_GEMM(name, T)                                                                          \
    void name(const char* transa, const char* transb, const PXGEMM_INT* m, const PXGEMM_INT* n,       \
              const PXGEMM_INT* k, const T* alpha, PXGEMM_MATRIX(const T), PXGEMM_MATRIX(const T),    \
              const T* beta, PXGEMM_MATRIX(T));

/* C = alpha op(A) + beta C, where C is m x n. */
#define PXGEMM_TRAN(name, T)                                                                          \
    void name(const PXGEMM_INT* m, const PXGEMM_INT* n, const T* alpha, PXGEMM_MATRIX(const T),       \
              const T* beta, PXGEMM_MATRIX(T));

/* B = A. Every process of the grid of `context` calls it; one outside a matrix's grid gives -1 as that
 * descriptor's context. */
#define PXGEMM_GEMR2D(name, T)                                                                        \
    void name(const PXGEMM_INT* m, const PXGEMM_INT* n, PXGEMM_MATRIX(const T), PXGEMM_MATRIX(T),     \
              const PXGEMM_INT* context);

#define PXGEMM_NAMES(KIND, T, prefix, PREFIX, name, NAME)                                             \
    KIND(name, T) KIND(name##_, T) KIND(NAME, T) KIND(NAME##_, T)                                     \
    KIND(prefix##name, T) KIND(prefix##name##_, T) KIND(PREFIX##NAME, T) KIND(PREFIX##NAME##_, T)

PXGEMM_NAMES(PXGEMM_GEMM, float, cosma_, COSMA_, psgemm, PSGEMM)
PXGEMM_NAMES(PXGEMM_GEMM, double, cosma_, COSMA_, pdgemm, PDGEMM)
PXGEMM_NAMES(PXGEMM_GEMM, float, cosma_, COSMA_, pcgemm, PCGEMM)
PXGEMM_NAMES(PXGEMM_GEMM, double, cosma_, COSMA_, pzgemm, PZGEMM)
PXGEMM_NAMES(PXGEMM_TRAN, float, costa_, COSTA_, pstran, PSTRAN)
PXGEMM_NAMES(PXGEMM_TRAN, double, costa_, COSTA_, pdtran, PDTRAN)
PXGEMM_NAMES(PXGEMM_TRAN, float, costa_, COSTA_, pctranu, PCTRANU)
PXGEMM_NAMES(PXGEMM_TRAN, double, costa_, COSTA_, pztranu, PZTRANU)
PXGEMM_NAMES(PXGEMM_TRAN, float, costa_, COSTA_, pctranc, PCTRANC)
PXGEMM_NAMES(PXGEMM_TRAN, double, costa_, COSTA_, pztranc, PZTRANC)
PXGEMM_NAMES(PXGEMM_GEMR2D, PXGEMM_INT, costa_, COSTA_, pigemr2d, PIGEMR2D)
PXGEMM_NAMES(PXGEMM_GEMR2D, float, costa_, COSTA_, psgemr2d, PSGEMR2D)
PXGEMM_NAMES(PXGEMM_GEMR2D, double, costa_, COSTA_, pdgemr2d, PDGEMR2D)
PXGEMM_NAMES(PXGEMM_GEMR2D, float, costa_, COSTA_, pcgemr2d, PCGEMR2D)
PXGEMM_NAMES(PXGEMM_GEMR2D, double, costa_, COSTA_, pzgemr2d, PZGEMR2D)

/* The other routines are declared only if PXGEMM_ALL_ROUTINES is defined, since programs have their own
 * declarations of them. The scalars of p?herk, the beta of p?her2k and `scale` are real. */
#ifdef PXGEMM_ALL_ROUTINES

#define PXGEMM_ROUTINE(name, NAME, ...)                                                               \
    void name(__VA_ARGS__); void name##_(__VA_ARGS__); void NAME(__VA_ARGS__); void NAME##_(__VA_ARGS__);
#define PXGEMM_SIZE const PXGEMM_INT*

#define PXGEMM_SYMMETRIC(p, P, T)                                                                     \
    PXGEMM_ROUTINE(p##mm, P##MM, const char* side, const char* uplo, PXGEMM_SIZE m, PXGEMM_SIZE n,    \
                   const T* alpha, PXGEMM_MATRIX(const T), PXGEMM_MATRIX(const T), const T* beta, PXGEMM_MATRIX(T)) \
    PXGEMM_ROUTINE(p##rk, P##RK, const char* uplo, const char* trans, PXGEMM_SIZE n, PXGEMM_SIZE k,   \
                   const T* alpha, PXGEMM_MATRIX(const T), const T* beta, PXGEMM_MATRIX(T))           \
    PXGEMM_ROUTINE(p##r2k, P##R2K, const char* uplo, const char* trans, PXGEMM_SIZE n, PXGEMM_SIZE k, \
                   const T* alpha, PXGEMM_MATRIX(const T), PXGEMM_MATRIX(const T), const T* beta, PXGEMM_MATRIX(T))

#define PXGEMM_TRIANGULAR(name, NAME, T)                                                              \
    PXGEMM_ROUTINE(name, NAME, const char* side, const char* uplo, const char* trans, const char* diag, \
                   PXGEMM_SIZE m, PXGEMM_SIZE n, const T* alpha, PXGEMM_MATRIX(const T), PXGEMM_MATRIX(T))

#define PXGEMM_OF_TYPE(p, P, gst, GST, T)                                                             \
    PXGEMM_SYMMETRIC(p##sy, P##SY, T)                                                                 \
    PXGEMM_TRIANGULAR(p##trmm, P##TRMM, T)                                                            \
    PXGEMM_TRIANGULAR(p##trsm, P##TRSM, T)                                                            \
    PXGEMM_ROUTINE(p##potrf, P##POTRF, const char* uplo, PXGEMM_SIZE n, PXGEMM_MATRIX(T), PXGEMM_INT* info) \
    PXGEMM_ROUTINE(p##potri, P##POTRI, const char* uplo, PXGEMM_SIZE n, PXGEMM_MATRIX(T), PXGEMM_INT* info) \
    PXGEMM_ROUTINE(p##potrs, P##POTRS, const char* uplo, PXGEMM_SIZE n, PXGEMM_SIZE nrhs,             \
                   PXGEMM_MATRIX(const T), PXGEMM_MATRIX(T), PXGEMM_INT* info)                        \
    PXGEMM_ROUTINE(p##trtri, P##TRTRI, const char* uplo, const char* diag, PXGEMM_SIZE n,             \
                   PXGEMM_MATRIX(T), PXGEMM_INT* info)                                                \
    PXGEMM_ROUTINE(p##gst, P##GST, PXGEMM_SIZE ibtype, const char* uplo, PXGEMM_SIZE n,               \
                   PXGEMM_MATRIX(T), PXGEMM_MATRIX(const T), T* scale, PXGEMM_INT* info)              \
    PXGEMM_ROUTINE(p##getrf, P##GETRF, PXGEMM_SIZE m, PXGEMM_SIZE n, PXGEMM_MATRIX(T),                \
                   PXGEMM_INT* ipiv, PXGEMM_INT* info)                                                \
    PXGEMM_ROUTINE(p##getrs, P##GETRS, const char* trans, PXGEMM_SIZE n, PXGEMM_SIZE nrhs,            \
                   PXGEMM_MATRIX(const T), const PXGEMM_INT* ipiv, PXGEMM_MATRIX(T), PXGEMM_INT* info)

PXGEMM_OF_TYPE(ps, PS, sygst, SYGST, float)
PXGEMM_OF_TYPE(pd, PD, sygst, SYGST, double)
PXGEMM_OF_TYPE(pc, PC, hegst, HEGST, float)
PXGEMM_OF_TYPE(pz, PZ, hegst, HEGST, double)
PXGEMM_SYMMETRIC(pche, PCHE, float)
PXGEMM_SYMMETRIC(pzhe, PZHE, double)

/* Only the shared library has these. */
#define PXGEMM_EIGENSOLVER(p, P, T, ...)                                                              \
    PXGEMM_ROUTINE(p##evd, P##EVD, const char* jobz, const char* uplo, PXGEMM_SIZE n, PXGEMM_MATRIX(T), T* w, \
                   PXGEMM_MATRIX(T), __VA_ARGS__, PXGEMM_INT* iwork, PXGEMM_SIZE liwork, PXGEMM_INT* info) \
    PXGEMM_ROUTINE(p##trd, P##TRD, const char* uplo, PXGEMM_SIZE n, PXGEMM_MATRIX(T), T* d, T* e, T* tau, \
                   T* work, PXGEMM_SIZE lwork, PXGEMM_INT* info)

PXGEMM_EIGENSOLVER(pssy, PSSY, float, float* work, PXGEMM_SIZE lwork)
PXGEMM_EIGENSOLVER(pdsy, PDSY, double, double* work, PXGEMM_SIZE lwork)
PXGEMM_EIGENSOLVER(pche, PCHE, float, float* work, PXGEMM_SIZE lwork, float* rwork, PXGEMM_SIZE lrwork)
PXGEMM_EIGENSOLVER(pzhe, PZHE, double, double* work, PXGEMM_SIZE lwork, double* rwork, PXGEMM_SIZE lrwork)

#endif

#ifdef MPI_VERSION

/* A block that this rank owns: column-major, and at this place in the grid of blocks. */
struct block {
    void* data;
    int ld, row, col;
};

/* Block (i, j) has the rows from rowsplit[i] up to rowsplit[i + 1], likewise its columns, and belongs to
 * the rank owners[i * colblocks + j]. */
struct layout {
    int rowblocks, colblocks;
    const int *rowsplit, *colsplit, *owners;
    int nlocalblocks;
    struct block* localblocks;
};

/* C = alpha op(A) op(B) + beta C. Every rank of `comm` calls it. */
#define PXGEMM_MULTIPLY(name, T)                                                                      \
    void name(MPI_Comm comm, const char* transa, const char* transb, const T* alpha,                  \
              const struct layout* a, const struct layout* b, const T* beta, const struct layout* c);

PXGEMM_MULTIPLY(smultiply_using_layout, float)
PXGEMM_MULTIPLY(dmultiply_using_layout, double)
PXGEMM_MULTIPLY(cmultiply_using_layout, float)
PXGEMM_MULTIPLY(zmultiply_using_layout, double)

#endif

#ifdef __cplusplus
}
#endif

#endif
