// Computes U Uᵀ with pdlauum, on a row of ranks. Only ScaLAPACK's own routines call pdgemm here.

#include <stdio.h>

void Cblacs_pinfo(int*, int*), Cblacs_get(int, int, int*), Cblacs_gridinit(int*, const char*, int, int), Cblacs_exit(int);
int numroc_(int*, int*, int*, int*, int*);
void pdlauum_(const char*, int*, double*, int*, int*, int*, size_t);

int main(void) {
    enum { N = 100 };
    static double u[N][N];
    int me, ranks, grid, n = N, block = 8, zero = 0, one = 1;
    Cblacs_pinfo(&me, &ranks), Cblacs_get(-1, 0, &grid), Cblacs_gridinit(&grid, "R", 1, ranks);
    int descriptor[] = {1, grid, n, n, block, block, 0, 0, n};
    for (int at = 0; at < N * N; at++) u[at / N][at % N] = 1;
    pdlauum_("U", &n, u[0], &one, &one, descriptor, 1);
    for (int local = 0; local < numroc_(&n, &block, &me, &zero, &ranks); local++)
        for (int row = 0, col = (local / block * ranks + me) * block + local % block; row <= col; row++)
            if (u[local][row] != n - col) return 1;
    Cblacs_exit(0);
    if (me == 0) puts("all right");
}
