// Calls the factorisations and their solvers with offsets and blocks that ScaLAPACK itself refuses, and checks INFO.

#define PXGEMM_ALL_ROUTINES
#include "matrices.h"

// Both are well conditioned. The first has its large elements off the diagonal, so that rows must be swapped.
static double general(Int n, Int row, Int col) { return creal(element(1, row, col)) + ((row + 3) % n == col ? 4 * n : 0); }
static double definite(Int n, Int row, Int col) { return creal(element(1, row, col) + element(1, col, row)) + (row == col ? 8 * n : 0); }

static Matrix square(Grid grid, Int n, double (*value)(Int, Int, Int)) {
    Matrix a = matrix(grid, n, n, 1, 0);
    EACH(a, row, col, at) if (is_inside(&a, row, col)) store(a.data, at, value(n, row, col));
    return a;
}

// op(A) X, for the X of seed 2.
static Matrix right_hand_sides(Grid grid, Int n, Int count, double (*value)(Int, Int, Int), int is_transposed) {
    Matrix b = matrix(grid, n, count, 2, 0);
    EACH(b, row, col, at) {
        Number sum = 0;
        for (Int l = 0; l < n; l++) sum += (is_transposed ? value(n, l, row) : value(n, row, l)) * element(2, l, col);
        if (is_inside(&b, row, col)) store(b.data, at, sum);
    }
    return b;
}

static void expect_solution(Matrix x) {
    EACH(x, row, col, at) REQUIRE(cabs(load(x.data, at) - element(2, row, col)) < 1e-10);
    release(x);
}

static void solve(Grid grid, Int n, Int count) {
    const int is_transposed = draw(2);
    const char* const uplo = draw(2) ? "U" : "l";
    Matrix a = square(grid, n, general), b = right_hand_sides(grid, n, count, general, is_transposed);
    Matrix c = square(grid, n, definite), d = right_hand_sides(grid, n, count, definite, 0);
    Int *const pivots = calloc(a.count[0] + 1, sizeof(Int)), info = 9;
    if (grid.context >= 0) {
        pdgetrf_(&n, &n, ARGUMENTS(a), pivots, &info), REQUIRE(info == 0);
        // The first pivot is in row n - 3 of the submatrix. IPIV has rows of the whole matrix.
        for (Int i = 0; i < a.count[0]; i++) {
            const Int row = a.global[0][i];
            REQUIRE(row == 0 ? pivots[i] == a.start[0] + n - 3 : (pivots[i] == 0) == (row < 0 || row >= n));
        }
        pdgetrs_(is_transposed ? "T" : "N", &n, &count, ARGUMENTS(a), pivots, ARGUMENTS(b), &info), REQUIRE(info == 0);
        pdpotrf_(uplo, &n, ARGUMENTS(c), &info), REQUIRE(info == 0);
        pdpotrs_(uplo, &n, &count, ARGUMENTS(c), ARGUMENTS(d), &info), REQUIRE(info == 0);
    }
    expect_solution(b), expect_solution(d), release(a), release(c), free(pivots);
}

static double third_column_zero(Int n, Int row, Int col) { return col == 2 || row == 2 ? 0 : definite(n, row, col); }

static void failures(Grid grid) {
    const Int n = 9, negative = -1;
    Int pivots[64], info;
    Matrix a = square(grid, n, third_column_zero), b = square(grid, n, third_column_zero);
    pdtrtri_("U", "N", &n, ARGUMENTS(a), &info), REQUIRE(info == 3);
    pdpotrf_("U", &n, ARGUMENTS(a), &info), REQUIRE(info == 3);
    pdgetrf_(&n, &n, ARGUMENTS(b), pivots, &info), REQUIRE(info == 3);

    // ScaLAPACK reports these if it is there, and would first object to other offsets or blocks.
    a.start[0] = a.start[1] = 1, a.descriptor[5] = a.descriptor[4], a.descriptor[2] = a.descriptor[3] = a.descriptor[8] = n;
    pdpotrf_("X", &n, ARGUMENTS(a), &info), REQUIRE(info == -1);
    pdtrtri_("U", "X", &n, ARGUMENTS(a), &info), REQUIRE(info == -2);
    pdgetrf_(&n, &negative, ARGUMENTS(a), pivots, &info), REQUIRE(info == -2);
    if (me == ranks - 1) a.descriptor[8] = 0;
    pdpotrf_("U", &n, ARGUMENTS(a), &info), REQUIRE(info == -609);
}

int main(void) {
    Cblacs_pinfo(&me, &ranks);
    type = D;
    for (int round = 0; round < 8; round++) {
        const Grid grid = any_grid(0, ranks);
        const Int n = 4 + draw(110);
        solve(grid, n, draw(20));
        leave(grid);
    }
    failures(grid_on(0, ranks, 1));
    Cblacs_exit(0);
    if (me == 0) puts("all right");
}
