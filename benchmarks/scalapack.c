/* Times ScaLAPACK's level-3 routines, factorisations and eigensolver. It runs once as it is, and once with
 * libpxgemm preloaded. Usage: a.out N NB P
 *
 * Each result is checked by products with one vector. Those are level-2 PBLAS, which libpxgemm leaves alone. */
#include <math.h>
#include <string.h>

#include "timing.h"

void Cblacs_pinfo(), Cblacs_get(), Cblacs_gridinit(), Cblacs_gridinfo(), Cblacs_barrier(), Cblacs_exit();
void pdgemv_(), pdsymv_(), pdtrmv_(), pdlapv2_(), Cdgsum2d();
void pdsymm_(), pdsyrk_(), pdsyr2k_(), pdtrsm_(), pdtrmm_();
void pdpotrf_(), pdtrtri_(), pdpotri_(), pdgetrf_(), pdsygst_(), pdsyevd_();
int numroc_();

enum Routine { SYMM, SYRK, SYR2K, TRSM, TRMM, POTRF, TRTRI, POTRI, GETRF, SYGST, SYEVD, ROUTINES };
static const char *const NAMES[] = {"pdsymm",  "pdsyrk",  "pdsyr2k", "pdtrsm",  "pdtrmm", "pdpotrf",
                                    "pdtrtri", "pdpotri", "pdgetrf", "pdsygst", "pdsyevd"};

static int n, nb, p, q, grid, row, column, height, width, of_matrix[9], of_vector[9], one = 1;
static double unit = 1, zero = 0;
/* The operands, copies of the first two as they were before the call, and the other outputs. */
static double *a, *b, *c, *old_a, *old_b, *eigenvalues, *work;
static int *integers, work_length, integers_length;

#define MATRIX(elements) elements, &one, &one, of_matrix
#define VECTOR(elements) elements, &one, &one, of_vector, &one

static int global(int local, int coordinate, int processes) {
    return (local / nb * processes + coordinate) * nb + local % nb;
}

static void fill(double *matrix, double diagonal) {
    for (int j = 0; j < width; j++)
        for (int i = 0; i < height; i++)
            matrix[(size_t)j * height + i] = drand48() - 0.5 + (global(i, row, p) == global(j, column, q) ? diagonal : 0);
}

/* The products below return new vectors, which are never freed. */
static double *copy(const double *x) { return memcpy(malloc(height * sizeof *x), x, height * sizeof *x); }

static double *general(const char *trans, double *matrix, double *x) {
    double *y = copy(x);
    pdgemv_(trans, &n, &n, &unit, MATRIX(matrix), VECTOR(x), &zero, VECTOR(y));
    return y;
}

static double *symmetric(double *matrix, double *x) {
    double *y = copy(x);
    pdsymv_("U", &n, &unit, MATRIX(matrix), VECTOR(x), &zero, VECTOR(y));
    return y;
}

/* `form` has the letters UPLO, TRANS and DIAG. */
static double *triangular(const char *form, double *matrix, double *x) {
    double *y = copy(x);
    pdtrmv_(&form[0], &form[1], &form[2], &n, MATRIX(matrix), VECTOR(y));
    return y;
}

static int agree(const double *got, const double *wanted) {
    double squares[2] = {0, 0};
    for (int i = 0; i < height && column == 0; i++) {
        squares[0] += (got[i] - wanted[i]) * (got[i] - wanted[i]);
        squares[1] += wanted[i] * wanted[i];
    }
    Cdgsum2d(grid, "A", " ", 2, 1, squares, 2, -1, -1);
    return squares[0] <= 1e-20 * squares[1];
}

static int is_right(enum Routine routine, double *x) {
    double *y, *z;
    switch (routine) {
    case SYMM: return agree(general("N", c, x), symmetric(a, general("N", b, x)));
    case SYRK: return agree(symmetric(c, x), general("N", a, general("T", a, x)));
    case SYR2K:
        y = general("N", a, general("T", b, x)), z = general("N", b, general("T", a, x));
        for (int i = 0; i < height; i++) y[i] += z[i];
        return agree(symmetric(c, x), y);
    case TRSM: return agree(triangular("UNN", a, general("N", b, x)), general("N", old_b, x));
    case TRMM: return agree(general("N", b, x), triangular("UNN", a, general("N", old_b, x)));
    case POTRF: return agree(triangular("UTN", a, triangular("UNN", a, x)), symmetric(old_a, x));
    case TRTRI: return agree(triangular("UNN", old_a, triangular("UNN", a, x)), x);
    case POTRI: return agree(triangular("UTN", old_a, triangular("UNN", old_a, symmetric(a, x))), x);
    case GETRF:
        y = general("N", old_a, x);
        int of_pivots[] = {1, grid, n + nb * p, 1, nb, 1, 0, column, height + nb};
        pdlapv2_("F", "R", &n, &one, y, &one, &one, of_vector, integers, &one, &one, of_pivots, 1L, 1L);
        return agree(triangular("LNU", a, triangular("UNN", a, x)), y);
    case SYGST: return agree(triangular("UTN", b, symmetric(a, triangular("UNN", b, x))), symmetric(old_a, x));
    default:
        y = general("T", c, x);
        for (int i = 0; i < height; i++) y[i] *= eigenvalues[global(i, row, p)];
        return agree(general("N", c, y), symmetric(old_a, x));
    }
}

/* Returns INFO. */
static int call(enum Routine routine) {
    int info = 0;
    double scale;
    switch (routine) {
    case SYMM: pdsymm_("L", "U", &n, &n, &unit, MATRIX(a), MATRIX(b), &zero, MATRIX(c)); break;
    case SYRK: pdsyrk_("U", "N", &n, &n, &unit, MATRIX(a), &zero, MATRIX(c)); break;
    case SYR2K: pdsyr2k_("U", "N", &n, &n, &unit, MATRIX(a), MATRIX(b), &zero, MATRIX(c)); break;
    case TRSM: pdtrsm_("L", "U", "N", "N", &n, &n, &unit, MATRIX(a), MATRIX(b)); break;
    case TRMM: pdtrmm_("L", "U", "N", "N", &n, &n, &unit, MATRIX(a), MATRIX(b)); break;
    case POTRF: pdpotrf_("U", &n, MATRIX(a), &info, 1L); break;
    case TRTRI: pdtrtri_("U", "N", &n, MATRIX(a), &info, 1L, 1L); break;
    case POTRI: pdpotri_("U", &n, MATRIX(a), &info, 1L); break;
    case GETRF: pdgetrf_(&n, &n, MATRIX(a), integers, &info); break;
    case SYGST: pdsygst_(&one, "U", &n, MATRIX(a), MATRIX(b), &scale, &info, 1L); break;
    default:
        pdsyevd_("V", "U", &n, MATRIX(a), eigenvalues, MATRIX(c), work, &work_length, integers, &integers_length, &info, 1L, 1L);
    }
    return info;
}

/* The best of 2 calls, or of 20 small ones. */
static void measure(enum Routine routine) {
    size_t bytes = (size_t)height * width * sizeof *a;
    /* A large diagonal makes the matrices positive definite and their triangles well conditioned. */
    double best = 1e30, diagonal = routine == GETRF || routine == SYEVD ? 0 : 2 * sqrt(n);
    fill(old_a, diagonal), fill(old_b, diagonal);
    for (int calls = 0; calls < (n < 600 ? 20 : 2); calls++) {
        memcpy(a, old_a, bytes), memcpy(b, old_b, bytes);
        Cblacs_barrier(grid, "A");
        double start = microseconds();
        insist(call(routine) == 0, NAMES[routine]);
        Cblacs_barrier(grid, "A");
        best = fmin(best, microseconds() - start);
    }
    insist(is_right(routine, copy(old_b)), NAMES[routine]);
    if (row + column == 0) printf("%s,n=%d,nb=%d,%dx%d 0 %g\n", NAMES[routine], n, nb, p, q, best);
}

int main(int count, char **arguments) {
    int rank, ranks, first = 0;
    if (count != 4) return fprintf(stderr, "usage: %s N NB P\n", arguments[0]), 2;
    n = atoi(arguments[1]), nb = atoi(arguments[2]), p = atoi(arguments[3]);
    Cblacs_pinfo(&rank, &ranks), Cblacs_get(0, 0, &grid), Cblacs_gridinit(&grid, "R", p, ranks / p);
    Cblacs_gridinfo(grid, &p, &q, &row, &column);
    srand48(rank);
    height = numroc_(&n, &nb, &row, &first, &p), width = numroc_(&n, &nb, &column, &first, &q);
    memcpy(of_matrix, (int[]){1, grid, n, n, nb, nb, 0, 0, height}, sizeof of_matrix);
    memcpy(of_vector, (int[]){1, grid, n, 1, nb, nb, 0, 0, height}, sizeof of_vector);

    double **matrices[] = {&a, &b, &c, &old_a, &old_b}, least_work;
    for (int at = 0; at < 5; at++) *matrices[at] = calloc((size_t)height * width, sizeof(double));
    eigenvalues = calloc(n, sizeof(double));
    integers_length = 7 * n + 8 * q + 2 + nb, integers = calloc(integers_length, sizeof(int));
    /* The answer to the query leaves out some of what pdormtr needs. */
    work = &least_work, work_length = -1, call(SYEVD);
    work_length = (int)least_work + 4 * nb * n, work = calloc(work_length, sizeof(double));

    for (enum Routine routine = 0; routine < ROUTINES; routine++) measure(routine);
    Cblacs_exit(0);
}
