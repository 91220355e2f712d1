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
    double *elements;
} Matrix;

static Matrix of_ones(int grid, int rows, int columns, int block) {
    int p, q, row, column, first = 0;
    Cblacs_gridinfo(grid, &p, &q, &row, &column);
    int height = numroc_(&rows, &block, &row, &first, &p);
    size_t count = (size_t)height * numroc_(&columns, &block, &column, &first, &q);
    Matrix matrix = {{1, grid, rows, columns, block, block, 0, 0, height}, malloc(count * sizeof(double))};
    for (size_t at = 0; at < count; at++) matrix.elements[at] = 1;
    return matrix;
}

/* The grid has `p` rows, and `op` is that of A. */
static void measure(int m, int n, int k, int block, int p, const char *op) {
    int grid, q, row, column, one = 1;
    double times[BATCHES], alpha = 1, beta = 0;
    Cblacs_get(0, 0, &grid), Cblacs_gridinit(&grid, "R", p, 2 / p), Cblacs_gridinfo(grid, &p, &q, &row, &column);
    Matrix a = *op == 'N' ? of_ones(grid, m, k, block) : of_ones(grid, k, m, block);
    Matrix b = of_ones(grid, k, n, block), c = of_ones(grid, m, n, block);
    for (int batch = 0; batch < BATCHES; batch++) {
        Cblacs_barrier(grid, "A");
        double start = microseconds();
        pdgemm_(op, "N", &m, &n, &k, &alpha, a.elements, &one, &one, a.descriptor, b.elements, &one, &one, b.descriptor,
                &beta, c.elements, &one, &one, c.descriptor);
        Cblacs_barrier(grid, "A");
        times[batch] = microseconds() - start;
    }
    insist(c.elements[0] == k, "pdgemm");
    if (row + column == 0) printf("%dx%dx%d,%sN,nb=%d,%dx%d 0 %g\n", m, n, k, op, block, p, q, median(times));
    free(a.elements), free(b.elements), free(c.elements);
}

int main(void) {
    measure(4096, 4096, 4096, 128, 1, "N");
    measure(512, 512, 131072, 128, 2, "N");
    measure(512, 512, 131072, 128, 1, "T");
    measure(8192, 8192, 256, 128, 1, "N");
    measure(2048, 2048, 2048, 8, 2, "N");
    measure(200, 200, 200, 32, 1, "N");
    Cblacs_exit(0);
}
