// Calls p?gemm, p?tran and p?gemr2d as a ScaLAPACK program does. Elements are small whole numbers, so
// every result is exact, and a NaN equals nothing.

#include "matrices.h"

void Cpdgemr2d(Int, Int, const void*, Int, Int, const Int*, void*, Int, Int, const Int*, Int);

typedef PXGEMM_GEMM(Gemm, void)
typedef PXGEMM_TRAN(Tran, void)
typedef PXGEMM_GEMR2D(Gemr2d, void)

static Number taken(char op, int seed, Int row, Int col) {
    return op == 'N' ? element(seed, row, col) : op == 'C' ? conj(element(seed, col, row)) : element(seed, col, row);
}

// Checks that the submatrix is alpha op(A) op(B) + beta C, or with k < 0 alpha op(A) + beta C, and that
// what lies around it is as it was. Of a long sum's elements a sample is compared, and the rest are not NaN.
static void expect(Matrix c, const char* ops, Int k, Number alpha, Number beta) {
    EACH(c, row, col, at) {
        const Number got = load(c.data, at);
        Number expected = element(c.seed, row, col);
        if (is_inside(&c, row, col)) {
            if (k > 200 && mix(at) % 101 && got == got) continue;
            Number sum = k < 0 ? taken(ops[0], 1, row, col) : 0;
            for (Int l = 0; l < k; l++) sum += taken(ops[0], 1, row, l) * taken(ops[1], 2, l, col);
            expected = alpha * sum + beta * expected;
        }
        if (got == expected) continue;
        fprintf(stderr, "type %d, %s, k = %d: rank %d has %g%+gi at (%d, %d), not %g%+gi\n", type, ops, (int)k, (int)me,
                creal(got), cimag(got), (int)row, (int)col, creal(expected), cimag(expected));
        exit(1);
    }
    release(c);
}

// Draws alpha and beta, and stores them in the current type.
static void draw_scalars(Number scalars[2], Number stored[2]) {
    for (int at = 0; at < 2; at++) {
        scalars[at] = draw(2 + 6 * !at) ? element(9, at, draw(100)) : 0;
        store(&stored[at], 0, scalars[at]);
    }
}

static void product(Grid grid, Int m, Int n, Int k) {
    Gemm* const routines[] = {(Gemm*)psgemm_, (Gemm*)pdgemm_, (Gemm*)pcgemm_, (Gemm*)pzgemm_};
    const char ops[] = {"NTC"[draw(3)], "NTC"[draw(3)], 0}, lower = ops[1] | 32;
    Number scalars[2], stored[2];
    draw_scalars(scalars, stored);
    if (k > 40) store(&stored[0], 0, scalars[0] = 2);
    Matrix a = ops[0] == 'N' ? matrix(grid, m, k, 1, 1) : matrix(grid, k, m, 1, 1);
    Matrix b = ops[1] == 'N' ? matrix(grid, k, n, 2, 1) : matrix(grid, n, k, 2, 1);
    Matrix c = matrix(grid, m, n, scalars[1] == 0 ? UNSET : 3, 1);
    if (grid.context >= 0)
        routines[type](ops, &lower, &m, &n, &k, &stored[0], ARGUMENTS(a), ARGUMENTS(b), &stored[1], ARGUMENTS(c));
    expect(c, ops, k, scalars[0], scalars[1]);
    release(a), release(b);
}

static void transposition(Grid grid, Int m, Int n) {
    Tran* const routines[2][4] = {{(Tran*)pstran_, (Tran*)pdtran_, (Tran*)pctranu_, (Tran*)pztranu_},
                                  {(Tran*)pstran_, (Tran*)pdtran_, (Tran*)pctranc_, (Tran*)pztranc_}};
    const int conjugates = draw(2);
    Number scalars[2], stored[2];
    draw_scalars(scalars, stored);
    Matrix a = matrix(grid, n, m, 1, 1), c = matrix(grid, m, n, scalars[1] == 0 ? UNSET : 3, 1);
    if (grid.context >= 0) routines[conjugates][type](&m, &n, &stored[0], ARGUMENTS(a), &stored[1], ARGUMENTS(c));
    expect(c, conjugates ? "C" : "T", -1, scalars[0], scalars[1]);
    release(a);
}

static void work_on(Grid grid) {
    type = draw(4);
    const Int m = draw(40), n = draw(40), k = draw(40);
    product(grid, m, n, k);
    transposition(grid, k, m);
}

// Grids come and go, so that the same context returns with other members. Two disjoint ones work at once.
static void products(void) {
    for (int round = 0; round < 24; round++) {
        const int first = draw(ranks), count = draw(2) ? ranks : 1 + draw(ranks);
        const Grid some = any_grid(first, count);
        const Grid rest = count < ranks ? any_grid((first + count) % ranks, ranks - count) : some;
        for (int call = 0; call < 6; call++) work_on(some), work_on(rest);
        leave(some);
        if (count < ranks) leave(rest);
    }
}

static void redistributions(void) {
    Gemr2d* const routines[] = {(Gemr2d*)psgemr2d_, (Gemr2d*)pdgemr2d_, (Gemr2d*)pcgemr2d_, (Gemr2d*)pzgemr2d_, (Gemr2d*)pigemr2d_};
    for (int round = 0; round < 30; round++) {
        const Grid all = grid_on(0, ranks, 1);
        Grid ends[2];
        for (int end = 0, first; end < 2; end++) first = draw(ranks), ends[end] = any_grid(first, 1 + draw(ranks));
        const Int m = draw(60), n = draw(60);
        type = round % 5;
        Matrix a = matrix(ends[0], m, n, 1, 0), b = matrix(ends[1], m, n, UNSET, 0);
        // LLD = NUMROC(...), which p?gemr2d accepts even where it is 0.
        if (!a.count[0]) a.descriptor[8] = 0;
        if (!b.count[0]) b.descriptor[8] = 0;
        if (round % 10 == D)
            Cpdgemr2d(m, n, a.data, a.start[0], a.start[1], a.descriptor, b.data, b.start[0], b.start[1], b.descriptor, all.context);
        else routines[type](&m, &n, ARGUMENTS(a), ARGUMENTS(b), &all.context);
        expect(b, "N", -1, 1, 0);
        release(a), leave(all), leave(ends[0]), leave(ends[1]);
    }
}

// One real and one complex product of about this order, on the squarest grid.
static void large(Int order) {
    int rows = 1;
    for (int next = 2; next * next <= ranks; next++) rows = ranks % next ? rows : next;
    const Grid grid = grid_on(0, ranks, rows);
    for (type = D; type <= Z; type += 2) product(grid, order + 1, order - 2, order + 3);
}

static void bad_argument(void) {
    const Grid grid = grid_on(0, ranks, 1);
    const Int n = 8;
    const double one = 1;
    type = D;
    Matrix a = matrix(grid, n, n, 1, 0), c = matrix(grid, n, n, 3, 0);
    c.descriptor[4] = 0;
    pdgemm_("N", "N", &n, &n, &n, &one, ARGUMENTS(a), ARGUMENTS(a), &one, ARGUMENTS(c));
}

int main(int count, char** words) {
    Cblacs_pinfo(&me, &ranks);
    for (int at = 1; at < count; at++) {
        if (!strcmp(words[at], "products")) products();
        else if (!strcmp(words[at], "redistributions")) redistributions();
        else if (!strcmp(words[at], "bad-argument")) bad_argument();
        else large(atoi(words[at]));
    }
    Cblacs_exit(0);
    if (me == 0) puts("all right");
    return 0;
}
