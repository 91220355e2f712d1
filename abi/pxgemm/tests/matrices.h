// Process grids, and submatrices with random descriptors. All ranks draw the same random numbers.

#include <complex.h>
#include <math.h>
#include <pxgemm.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef PXGEMM_INT Int;
typedef double complex Number;

void Cblacs_pinfo(Int*, Int*), Cblacs_get(Int, Int, Int*), Cblacs_gridmap(Int*, const Int*, Int, Int, Int);
void Cblacs_gridinfo(Int, Int*, Int*, Int*, Int*), Cblacs_gridexit(Int), Cblacs_exit(Int);

enum { S, D, C, Z, INTEGER };
enum { UNSET = -1 };

static Int me, ranks;
static int type;

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d fails on rank %d\n", __LINE__, (int)me), exit(1)))

static uint64_t mix(uint64_t key) {
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9u;
    key = (key ^ key >> 27) * 0x94d049bb133111ebu;
    return key ^ key >> 31;
}

static int draw(int below) {
    static uint64_t count;
    return mix(++count * 0x9e3779b97f4a7c15u) % below;
}

static Number element(int seed, Int row, Int col) {
    const uint64_t bits = mix(((uint64_t)(seed + 1) << 48) + ((uint64_t)row << 24) + col);
    return (int)(bits % 7) - 3 + (type == C || type == Z ? (int)(bits / 7 % 5) - 2 : 0) * I;
}

static void store(void* data, size_t at, Number value) {
    switch (type) {
    case S: ((float*)data)[at] = value; break;
    case D: ((double*)data)[at] = value; break;
    case C: ((float complex*)data)[at] = value; break;
    case Z: ((Number*)data)[at] = value; break;
    default: ((Int*)data)[at] = isnan(creal(value)) ? 99 : (Int)value;
    }
}

static Number load(const void* data, size_t at) {
    switch (type) {
    case S: return ((const float*)data)[at];
    case D: return ((const double*)data)[at];
    case C: return ((const float complex*)data)[at];
    case Z: return ((const Number*)data)[at];
    default: return ((const Int*)data)[at];
    }
}

typedef struct {
    Int context, shape[2], here[2];
} Grid;

// Some of `count` ranks, from `first` on in a ring. Every rank calls this.
static Grid grid_on(int first, int count, int rows) {
    Grid grid = {0, {rows, count / rows}, {-1, -1}};
    Int members[128], p, q;
    for (int at = 0; at < count; at++) members[at] = (first + at) % ranks;
    Cblacs_get(-1, 0, &grid.context);
    Cblacs_gridmap(&grid.context, members, rows, rows, count / rows);
    if ((me + ranks - first) % ranks >= rows * (count / rows)) grid.context = -1;
    else Cblacs_gridinfo(grid.context, &p, &q, &grid.here[0], &grid.here[1]);
    return grid;
}

static inline Grid any_grid(int first, int count) { return grid_on(first, count, 1 + draw(count)); }

static inline void leave(Grid grid) {
    if (grid.context >= 0) Cblacs_gridexit(grid.context);
}

// A submatrix within a larger matrix.
typedef struct {
    Int start[2], size[2], descriptor[11], stride, count[2], *global[2];
    int seed;
    void* data;
} Matrix;

static int is_inside(const Matrix* x, Int row, Int col) {
    return row >= 0 && col >= 0 && row < x->size[0] && col < x->size[1];
}

// Visits the local elements, with their places counted from the submatrix's corner.
#define EACH(x, row, col, at)                                                                      \
    for (Int j = 0, row, col, at; j < (x).count[1]; j++)                                           \
        for (Int i = 0; i < (x).count[0] && (row = (x).global[0][i], col = (x).global[1][j], at = i + j * (x).stride, 1); i++)

// With `general`, it may have a descriptor of type 2 and be replicated. A seed of UNSET leaves NaN inside.
static inline Matrix matrix(Grid grid, Int rows, Int cols, int seed, int general) {
    Matrix x = {.size = {rows, cols}, .seed = seed};
    const int long_form = general && draw(2);
    Int len[2], first[2], block[2], source[2];
    for (int side = 0; side < 2; side++) {
        x.start[side] = 1 + draw(3) * draw(9);
        len[side] = x.start[side] + x.size[side] + draw(3);
        block[side] = 1 + draw(3) * draw(2 + len[side] / 8);
        first[side] = long_form ? 1 + draw(12) : block[side];
        source[side] = general && draw(8) == 0 ? -1 : draw(grid.shape[side]);
        x.global[side] = malloc(len[side] * sizeof(Int));
        for (Int at = 0; at < len[side] && grid.context >= 0; at++) {
            const Int turn = at < first[side] ? 0 : 1 + (at - first[side]) / block[side];
            if (source[side] < 0 || (source[side] + turn) % grid.shape[side] == grid.here[side])
                x.global[side][x.count[side]++] = at + 1 - x.start[side];
        }
    }
    x.stride = x.count[0] + 1 + draw(3);
    const Int of_type_1[11] = {1, grid.context, len[0], len[1], block[0], block[1], source[0], source[1], x.stride};
    const Int of_type_2[11] = {2, grid.context, len[0], len[1], first[0], first[1], block[0], block[1], source[0], source[1], x.stride};
    memcpy(x.descriptor, long_form ? of_type_2 : of_type_1, sizeof x.descriptor);
    if (grid.context < 0) memset(x.descriptor + 2, 0x55, 9 * sizeof(Int));
    x.data = malloc((x.stride * x.count[1] + 1) * sizeof(Number));
    EACH(x, row, col, at) store(x.data, at, seed == UNSET && is_inside(&x, row, col) ? NAN : element(seed, row, col));
    return x;
}

#define ARGUMENTS(x) (x).data, &(x).start[0], &(x).start[1], (x).descriptor

static inline void release(Matrix x) { free(x.data), free(x.global[0]), free(x.global[1]); }
