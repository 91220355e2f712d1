// Solves eigenproblems of the order given as the argument, in all four types. It needs a real ScaLAPACK.

#define PXGEMM_ALL_ROUTINES
#include "matrices.h"

void Czgsum2d(Int, const char*, const char*, Int, Int, Number*, Int, Int, Int);

static Number hermitian(Int row, Int col) { return element(1, row, col) + conj(element(1, col, row)); }

// In the square blocks that ScaLAPACK demands. The triangle that must not be read is NaN.
static Matrix square(Grid grid, Int n, char uplo) {
    Matrix x = {.start = {1, 1}, .size = {n, n}};
    for (int side = 0; side < 2; side++) {
        x.global[side] = malloc(n * sizeof(Int));
        for (Int at = 0; at < n; at++)
            if (at / 8 % grid.shape[side] == grid.here[side]) x.global[side][x.count[side]++] = at;
    }
    x.stride = x.count[0] + 1, x.data = malloc(x.stride * (x.count[1] + 1) * sizeof(Number));
    memcpy(x.descriptor, (Int[11]){1, grid.context, n, n, 8, 8, 0, 0, x.stride}, sizeof x.descriptor);
    EACH(x, row, col, at) store(x.data, at, (uplo == 'U' ? row <= col : row >= col) ? hermitian(row, col) : NAN);
    return x;
}

// `sizes` are LWORK, LRWORK and LIWORK.
static Int call(const char* uplo, Matrix a, void* w, Matrix z, void* work[3], Int sizes[3]) {
    Int info = 9;
#define FIRST "V", uplo, &a.size[0], ARGUMENTS(a), w, ARGUMENTS(z), work[0], &sizes[0]
    switch (type) {
    case S: pssyevd_(FIRST, work[2], &sizes[2], &info); break;
    case D: pdsyevd_(FIRST, work[2], &sizes[2], &info); break;
    case C: pcheevd_(FIRST, work[1], &sizes[1], work[2], &sizes[2], &info); break;
    default: pzheevd_(FIRST, work[1], &sizes[1], work[2], &sizes[2], &info);
    }
    return info;
}

static double real(const void* data, Int at) { return type == S || type == C ? ((const float*)data)[at] : ((const double*)data)[at]; }

// Z x, or Zᴴ x.
static Number* times(Grid grid, Matrix z, int is_adjoint, const Number* x) {
    Number* const y = calloc(z.size[0], sizeof *y);
    EACH(z, row, col, at) {
        if (is_adjoint) y[col] += conj(load(z.data, at)) * x[row];
        else y[row] += load(z.data, at) * x[col];
    }
    Czgsum2d(grid.context, "All", " ", z.size[0], 1, y, z.size[0], -1, -1);
    return y;
}

static void solve(Grid grid, Int n, const char* uplo) {
    Matrix a = square(grid, n, *uplo), z = square(grid, n, *uplo);
    Number asked[3] = {0}, *const x = calloc(n, sizeof *x);
    void *const w = calloc(n, sizeof(double)), *work[3] = {asked, asked + 1, asked + 2};
    Int sizes[3] = {-1, -1, -1};
    REQUIRE(call(uplo, a, w, z, work, sizes) == 0);
    // ScaLAPACK's own answer leaves out what its last stage needs.
    sizes[0] = real(asked, 0) + 32 * n, sizes[1] = real(asked + 1, 0) + 32 * n, sizes[2] = *(Int*)(asked + 2);
    for (int at = 0; at < 3; at++) work[at] = calloc(sizes[at], sizeof(Number));
    REQUIRE(call(uplo, a, w, z, work, (Int[]){1, sizes[1], sizes[2]}) == -14);
    REQUIRE(call("X", a, w, z, work, sizes) == -2);
    REQUIRE(call(uplo, a, w, z, work, sizes) == 0);

    // A x = Z W Zᴴ x
    for (Int at = 0; at < n; at++) x[at] = element(2, at, 0);
    Number* const scaled = times(grid, z, 1, x);
    for (Int at = 0; at < n; at++) scaled[at] *= real(w, at), REQUIRE(at == 0 || real(w, at - 1) <= real(w, at));
    Number* const product = times(grid, z, 0, scaled);
    for (Int row = 0; row < n; row++) {
        for (Int col = 0; col < n; col++) product[row] -= hermitian(row, col) * x[col];
        REQUIRE(cabs(product[row]) < n * (type == S || type == C ? 1e-4 : 1e-12));
    }
}

int main(int count, char** arguments) {
    Cblacs_pinfo(&me, &ranks);
    const Grid grid = grid_on(0, ranks, ranks % 2 ? 1 : 2);
    for (type = S; type <= Z; type++) solve(grid, atoi(arguments[1]), type == S || type == Z ? "U" : "L");
    Cblacs_exit(0);
    if (me == 0) puts("all right");
}
