// COSMA's C interface on an uneven grid of blocks, for all ranks and then for each half of them.

#include <cosma/cinterface.hpp>

#include <cmath>
#include <complex>
#include <cstdio>
#include <list>
#include <vector>

template <class T> struct Matrix {
    std::vector<int> rows, cols, owners;
    std::list<std::vector<T>> storage;
    std::vector<block> blocks;

    Matrix(MPI_Comm comm, std::vector<int> row_cuts, std::vector<int> col_cuts) : rows(row_cuts), cols(col_cuts) {
        int rank, size;
        MPI_Comm_rank(comm, &rank), MPI_Comm_size(comm, &size);
        for (int i = 0; i + 1 < int(rows.size()); i++)
            for (int j = 0; j + 1 < int(cols.size()); j++) {
                owners.push_back((i * i + 3 * j + i * j) % size);
                if (owners.back() != rank) continue;
                const int ld = rows[i + 1] - rows[i] + 2;
                storage.emplace_back(ld * (cols[j + 1] - cols[j]), T(NAN));
                blocks.push_back({storage.back().data(), ld, i, j});
            }
    }

    template <class Visit> void each(Visit visit) {
        for (const block& b : blocks)
            for (int j = cols[b.col]; j < cols[b.col + 1]; j++)
                for (int i = rows[b.row]; i < rows[b.row + 1]; i++)
                    visit(i, j, static_cast<T*>(b.data)[i - rows[b.row] + (j - cols[b.col]) * b.ld]);
    }

    layout described() {
        return {int(rows.size()) - 1, int(cols.size()) - 1, rows.data(), cols.data(), owners.data(), int(blocks.size()), blocks.data()};
    }
};

// C = 2 Aᵀ B, of 30 x 41 x 25.
template <class T, class Real> int mistakes(MPI_Comm comm, T unit, decltype(dmultiply_using_layout)* routine) {
    Matrix<T> a(comm, {0, 7, 25}, {0, 1, 12, 30}), b(comm, {0, 10, 11, 20, 25}, {0, 20, 41}), c(comm, {0, 9, 30}, {0, 5, 5, 16, 41});
    const auto of_a = [&](int i, int j) { return T(Real((i + 2 * j) % 5)) + unit; };
    const auto of_b = [&](int i, int j) { return unit * Real((3 * i + j) % 7); };
    a.each([&](int i, int j, T& value) { value = of_a(i, j); });
    b.each([&](int i, int j, T& value) { value = of_b(i, j); });
    const T alpha = 2, beta = 0;
    const layout layouts[] = {a.described(), b.described(), c.described()};
    routine(comm, "T", "n", (const double*)&alpha, &layouts[0], &layouts[1], (const double*)&beta, &layouts[2]);
    int count = 0;
    c.each([&](int i, int j, T& value) {
        T sum = 0;
        for (int l = 0; l < 25; l++) sum += of_a(l, i) * of_b(l, j);
        count += !(value == alpha * sum);
    });
    return count;
}

int main() {
    using Routine = decltype(dmultiply_using_layout)*;
    int rank, wrong = 0;
    MPI_Comm half;
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
    for (MPI_Comm comm : {MPI_Comm(MPI_COMM_WORLD), half}) {
        wrong += mistakes<float, float>(comm, 1, Routine(smultiply_using_layout));
        wrong += mistakes<double, double>(comm, 1, dmultiply_using_layout);
        wrong += mistakes<std::complex<float>, float>(comm, {0, 1}, Routine(cmultiply_using_layout));
        wrong += mistakes<std::complex<double>, double>(comm, {0, 1}, zmultiply_using_layout);
    }
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) wrong ? std::printf("%d elements are wrong\n", wrong) : std::puts("all right");
    MPI_Finalize();
    return wrong != 0;
}
