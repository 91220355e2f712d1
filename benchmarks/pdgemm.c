/* Times pdgemm on 2 ranks. It runs once as it is, and once with libpxgemm preloaded. */
#include "timing.h"

void Cblacs_get(int, int, int *), Cblacs_gridinit(int *, const char *, int, int), Cblacs_exit(int);
void Cblacs_gridinfo(int, int *, int *, int *, int *), Cblacs_barrier(int, const char *);
int numroc_(const int *, const int *, const int *, const int *, const int *);
void pdgemm_(const char *, const char *, const int *, const int *, const int *, const double *, const double *, const int *,
             const int *, const int *, const double *, const int *, const int *, const int *, const double *, double *,
             const int *, const int *, const int *);

typedef struct {
    int descriptor[9];
    size_t count;
    double *elements;
} Matrix;

/* Random numbers near 1: processors draw less power, and so run faster, on regular ones. */
static Matrix drawn(int grid, int rows, int columns, int block) {
    int p, q, row, column, first = 0;
    Cblacs_gridinfo(grid, &p, &q, &row, &column);
    int height = numroc_(&rows, &block, &row, &first, &p);
    size_t count = (size_t)height * numroc_(&columns, &block, &column, &first, &q);
    Matrix matrix = {{1, grid, rows, columns, block, block, 0, 0, height}, count, malloc(count * sizeof(double))};
    for (size_t at = 0; at < count; at++) matrix.elements[at] = 0.996 + 0.008 * drand48();
    return matrix;
}

/* The best of 3 calls, or of 200 small ones. The grid has `p` rows, and `ops` are those of A and B. */
static void measure(int m, int n, int k, int block, int p, const char *ops) {
    int grid, q, row, column, one = 1;
    double best = 1e30, alpha = 1, beta = 0;
    Cblacs_get(0, 0, &grid), Cblacs_gridinit(&grid, "R", p, 2 / p), Cblacs_gridinfo(grid, &p, &q, &row, &column);
    Matrix a = ops[0] == 'N' ? drawn(grid, m, k, block) : drawn(grid, k, m, block);
    Matrix b = ops[1] == 'N' ? drawn(grid, k, n, block) : drawn(grid, n, k, block), c = drawn(grid, m, n, block);
    for (int call = 0; call < (1.0 * m * n * k < 1e8 ? 200 : 3); call++) {
        Cblacs_barrier(grid, "A");
        double start = microseconds();
        pdgemm_(&ops[0], &ops[1], &m, &n, &k, &alpha, a.elements, &one, &one, a.descriptor, b.elements, &one, &one,
                b.descriptor, &beta, c.elements, &one, &one, c.descriptor);
        Cblacs_barrier(grid, "A");
        double time = microseconds() - start;
        best = time < best ? time : best;
    }
    for (size_t at = 0; at < c.count; at++) insist(c.elements[at] > 0.99 * k && c.elements[at] < 1.01 * k, "pdgemm");
    if (row + column == 0) printf("%dx%dx%d,%s,nb=%d,%dx%d 0 %g\n", m, n, k, ops, block, p, q, best);
    free(a.elements), free(b.elements), free(c.elements);
}

int main(void) {
    measure(4096, 4096, 4096, 128, 1, "NN");
    measure(512, 512, 131072, 128, 2, "NN");
    measure(512, 512, 131072, 128, 1, "TN");
    measure(8192, 8192, 256, 128, 1, "NN");
    measure(2048, 2048, 2048, 8, 2, "NN");
    measure(200, 200, 200, 32, 1, "NT");
    Cblacs_exit(0);
}
