// The kernels of jacobi.rs. Each block has a band of the rank's rows.

#include <rocshmem/rocshmem.hpp>

using namespace rocshmem;

struct Plate {
    float* grids;        // Two, for even and odd steps. Each has a halo row above the rank's rows, and one below.
    uint64_t* finished;  // The last step of the band above, of each of the rank's, and of the band below.
    float *edges, *halos;  // For `one_step`: what goes to the ranks above and below, and what came from them.
    int rows, width, step;

    __device__ float* row(int step, int index) const { return grids + size_t(step % 2 * (rows + 2) + index) * width; }
    // Of this block's band.
    __device__ int first_row() const { return 1 + rows * blockIdx.x / gridDim.x; }
    __device__ int last_row() const { return rows * (blockIdx.x + 1) / gridDim.x; }
};

// Computes rows `first` to `last` of `step`, between the halos `top` and `bottom`. The side columns stay as they are.
__device__ void relax(const Plate& p, int step, int first, int last, const float* top, const float* bottom) {
    for (int y = first; y <= last; y++) {
        const float* const here = p.row(step - 1, y);
        const float *above = y == 1 ? top : here - p.width, *below = y == p.rows ? bottom : here + p.width;
        for (int x = 1 + threadIdx.x; x < p.width - 1; x += blockDim.x)
            p.row(step, y)[x] = 0.25f * (above[x] + below[x] + here[x - 1] + here[x + 1]);
    }
}

// Runs steps 1 to p.step. A band waits only for its two neighbours, whichever ranks have them. A row that another
// rank needs is computed first, and travels while the band computes its other rows.
extern "C" __global__ void __launch_bounds__(1024) all_steps(Plate p) {
    const int me = rocshmem_my_pe(), band = 1 + blockIdx.x, bands = gridDim.x;
    const bool is_top = band == 1 && me == 0, is_bottom = band == bands && me == rocshmem_n_pes() - 1;
    for (int step = 1; step <= p.step; step++) {
        const float *top = p.row(step - 1, 0), *bottom = p.row(step - 1, p.rows + 1);
        int first = p.first_row(), last = p.last_row();
        if (band == 1 && !is_top) {
            relax(p, step, first, first, top, bottom);
            first++;
            rocshmem_float_put_signal_wg(p.row(step, p.rows + 1), p.row(step, 1), p.width, p.finished + bands + 1, step, ROCSHMEM_SIGNAL_SET, me - 1);
        }
        if (band == bands && !is_bottom) {
            if (first <= last) relax(p, step, last, last, top, bottom);
            last--;
            rocshmem_float_put_signal_wg(p.row(step, 0), p.row(step, p.rows), p.width, p.finished, step, ROCSHMEM_SIGNAL_SET, me + 1);
        }
        relax(p, step, first, last, top, bottom);
        __syncthreads();
        if (threadIdx.x == 0) {
            rocshmem_fence();
            rocshmem_uint64_atomic_set(p.finished + band, step, me);
            if (!is_top) rocshmem_uint64_wait_until(p.finished + band - 1, ROCSHMEM_CMP_GE, step);
            if (!is_bottom) rocshmem_uint64_wait_until(p.finished + band + 1, ROCSHMEM_CMP_GE, step);
        }
        __syncthreads();
    }
}

// Runs step p.step, and leaves the exchange to the host. The plate's own edges are in the grids' halos.
extern "C" __global__ void __launch_bounds__(1024) one_step(Plate p) {
    const bool has_above = rocshmem_my_pe() > 0, has_below = rocshmem_my_pe() < rocshmem_n_pes() - 1;
    const int second = has_above ? p.width : 0;
    const float* const top = has_above && p.step > 1 ? p.halos : p.row(0, 0);
    const float* const bottom = has_below && p.step > 1 ? p.halos + second : p.row(0, p.rows + 1);
    relax(p, p.step, p.first_row(), p.last_row(), top, bottom);
    __syncthreads();
    for (int x = threadIdx.x; x < p.width; x += blockDim.x) {
        if (has_above && blockIdx.x == 0) p.edges[x] = p.row(p.step, 1)[x];
        if (has_below && blockIdx.x == gridDim.x - 1) p.edges[second + x] = p.row(p.step, p.rows)[x];
    }
}
