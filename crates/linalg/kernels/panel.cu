// LU factorisation with partial pivoting (getrf) of a few tall columns. Each struct mirrors one in
// src/gpu/kernels.rs.
//
// Every thread keeps its rows, and a pivot row stays where it is until `permute` moves it. So blocks share
// nothing but a table, in which each publishes its pivot candidate for a column with that row's elements. As
// in the LL protocol, a word of the table carries the column's tag beside 32 bits of data, so no fence is
// needed. Two tables alternate: no block can get more than one column ahead of another.
//
// If other ranks have rows too, the host compares this rank's candidate with theirs, and answers with the pivot
// row. See src/gpu/shared_leaf.rs.

constexpr u32 LEAF = 32, MOST_THREADS = 512, MOST_BLOCKS = 512, ROW_WORDS = LEAF * 4, ZERO_PIVOT = 1u << 31;

struct CandidateTable {
    u64 candidates[3][MOST_BLOCKS];
    u64 rows[MOST_BLOCKS][ROW_WORDS];
    u64 answer[1 + ROW_WORDS];  // Block 0's copy of the mailbox's.
};

// In host memory. Only block 0 uses it, since a GPU's reads of one line of host memory wait for each other.
struct Mailbox {
    u64 candidate[3], candidate_row[ROW_WORDS];
    alignas(128) u64 answer[1 + ROW_WORDS];  // Whether the pivot row is this rank's, and then that row.
};

struct Move {
    u32 from, to;
};

// All blocks must be resident together, and a thread has at most 64 rows.
struct Leaf {
    T* matrix;
    u64 stride;
    CandidateTable* tables;
    // Results: the row swapped with each of the first `width`, and the 2 `width` row moves that those swaps
    // amount to.
    u32* pivots;
    Move* moves;
    Mailbox* mailbox;  // Null unless other ranks have rows. The host then works out the results.
    u32 height, width, tag, threads;
    u32 first_candidate;  // The rows before this are copies of another rank's.
};

struct Candidate {
    // 0 for no candidate, 1 for NaN, and above that in the order of the magnitudes.
    u64 key;
    u32 row;
};

constexpr u64 KEY_OF_ZERO = 2;

INLINE Candidate candidate(T value, u32 row) {
    const double size = magnitude(value);
    return {size > 0 ? bit_cast<u64>(size) + KEY_OF_ZERO : size == 0 ? KEY_OF_ZERO : 1, row};
}

INLINE Candidate better(Candidate a, Candidate b) { return b.key > a.key || (b.key == a.key && b.row < a.row) ? b : a; }

// The best candidate of the first `count` threads, returned in all threads.
INLINE Candidate best_of_block(Candidate best, u32 count, Candidate* shared) {
    for (Candidate* level = shared;; level += count, count = (count + 7) / 8) {
        if (threadIdx.x < count) level[threadIdx.x] = best;
        __syncthreads();
        const u32 groups = (count + 7) / 8, first = groups == 1 ? 0 : threadIdx.x;
        if (first < groups) {
            best = level[first];
#pragma unroll
            for (u32 i = 1; i < 8; i++)
                if (first + i * groups < count) best = better(best, level[first + i * groups]);
        }
        if (groups == 1) return best;
    }
}

INLINE void publish(u64* word, u32 tag, u32 data) { store_relaxed(word, u64(tag) << 32 | data); }

INLINE u32 await(const u64* word, u32 tag, u64 seen) {
    for (; seen >> 32 != tag; seen = load_relaxed(word)) relax();
    return u32(seen);
}

// The part of column `col` + 1's update that needs no pivot for `col`. It runs while that pivot is awaited, once the
// block's candidate row has been published.
INLINE void update_ahead(const Leaf& p, u32 col, u64 pivoted, const T (*upper)[LEAF]) {
    if (col == 0 || col + 1 == p.width) return;
    for (u32 row = blockIdx.x * p.threads + threadIdx.x; row < p.height; row += gridDim.x * p.threads, pivoted >>= 1) {
        if (pivoted & 1) continue;
        T* at = p.matrix + row;
        T value = at[(col + 1) * p.stride];
#pragma unroll 8
        for (u32 i = 0; i < col; i++) value = value - at[i * p.stride] * upper[i][col + 1];
        at[(col + 1) * p.stride] = value;
    }
}

// Finishes column `col` - 1 of this thread's rows, and the update of column `col`. Returns its best candidate.
INLINE Candidate advance(const Leaf& p, u32 col, u64 pivoted, const T (*upper)[LEAF]) {
    Candidate best{0, 0};
    for (u32 row = blockIdx.x * p.threads + threadIdx.x; row < p.height; row += gridDim.x * p.threads, pivoted >>= 1) {
        if (pivoted & 1) continue;
        T* at = p.matrix + row;
        T value = col < p.width ? at[col * p.stride] : T{};
        if (col > 0) {
            T last = at[(col - 1) * p.stride];
            const T pivot = upper[col - 1][col - 1];
            if (magnitude(pivot) != 0) last = last / pivot;
            at[(col - 1) * p.stride] = last;
            if (col == p.width) continue;
            at[col * p.stride] = value = value - last * upper[col - 1][col];
        }
        if (row >= p.first_candidate) best = better(best, candidate(value, row));
    }
    return best;
}

INLINE u32 word_of(Candidate candidate, u32 index) { return index == 2 ? candidate.row : u32(candidate.key >> 32 * index); }

// Hands the host this rank's best candidate, and the `count` words of its row.
INLINE void ask_other_ranks(const Leaf& p, u32 tag, Candidate best, const u32* words, u32 count) {
    if (blockIdx.x != 0) return;
    const u32 me = threadIdx.x;
    if (me < 3) publish(&p.mailbox->candidate[me], tag, word_of(best, me));
    for (u32 word = me; word < count; word += p.threads) publish(&p.mailbox->candidate_row[word], tag, words[word]);
}

// Replaces those words by the pivot row's, and returns whether that is the same row.
INLINE bool await_answer(const Leaf& p, CandidateTable& table, u32 tag, u32* words, u32 count) {
    Mailbox& mailbox = *p.mailbox;
    const u32 me = threadIdx.x;
    bool is_ours = true;
    const u64* answer = blockIdx.x == 0 ? mailbox.answer : table.answer;
    // A thread replaces only the words that it has sent.
    for (u32 word = me; word <= count; word += p.threads) {
        const u32 at = word == count ? 0 : 1 + word, data = await(&answer[at], tag, load_relaxed(&answer[at]));
        if (blockIdx.x == 0) publish(&table.answer[at], tag, data);
        if (word == count) is_ours = data;
        else words[word] = data;
    }
    return __syncthreads_and(is_ours);
}

extern "C" __global__ void BOUNDS(MOST_THREADS, 1) factor_leaf(PARAMETER Leaf p) {
    constexpr u32 WORDS = sizeof(T) / 4;
    __shared__ T upper[LEAF][LEAF];
    __shared__ union {
        T elements[LEAF];
        u32 words[LEAF * WORDS];
    } pivot_row;
    __shared__ Candidate scratch[2][MOST_THREADS * 5 / 4];
    // What swaps would have done so far: the row at each of the first positions, and the position of each first row.
    __shared__ u32 row_at[LEAF], position_of[LEAF];
    const u32 me = threadIdx.x, step = gridDim.x * p.threads;
    if (me < LEAF) row_at[me] = position_of[me] = me;
    u64 pivoted = 0;
    for (u32 col = 0; col < p.width; col++) {
        const u32 tag = p.tag + col;
        CandidateTable& table = p.tables[tag % 2];
        const Candidate ours = best_of_block(advance(p, col, pivoted, upper), p.threads, scratch[0]);
        if (me < 3) publish(&table.candidates[me][blockIdx.x], tag, word_of(ours, me));
        for (u32 word = me; word < p.width * WORDS && ours.key; word += p.threads)
            publish(&table.rows[blockIdx.x][word], tag, ((const u32*)(p.matrix + ours.row + word / WORDS * p.stride))[word % WORDS]);
        if (!p.mailbox) {
            __syncthreads();
            update_ahead(p, col, pivoted, upper);
        }

        Candidate theirs{0, 0};
        if (me < gridDim.x) {
            u64 data[3];
            for (u32 i = 0; i < 3; i++) data[i] = load_relaxed(&table.candidates[i][me]);
            for (u32 i = 0; i < 3; i++) data[i] = await(&table.candidates[i][me], tag, data[i]);
            theirs = {data[0] | data[1] << 32, u32(data[2])};
        }
        const Candidate best_overall = best_of_block(theirs, gridDim.x, scratch[1]);
        const u32 owner = best_overall.row % step, block = owner / p.threads;
        for (u32 word = me; word < p.width * WORDS && best_overall.key; word += p.threads)
            pivot_row.words[word] = await(&table.rows[block][word], tag, load_relaxed(&table.rows[block][word]));
        bool is_ours = true;
        if (p.mailbox) {
            ask_other_ranks(p, tag, best_overall, pivot_row.words, p.width * WORDS);
            update_ahead(p, col, pivoted, upper);
            is_ours = await_answer(p, table, tag, pivot_row.words, p.width * WORDS);
        }
        if (is_ours && owner == blockIdx.x * p.threads + me) pivoted |= u64(1) << best_overall.row / step;
        __syncthreads();

        if (me >= col && me < p.width) {
            T value = pivot_row.elements[me];
            for (u32 i = 0; i < col && me > col; i++) value = value - pivot_row.elements[i] * upper[i][me];
            upper[col][me] = value;
            if (is_ours && block == blockIdx.x) p.matrix[best_overall.row + me * p.stride] = value;
        } else if (me == p.threads - 1 && blockIdx.x == 0 && !p.mailbox) {
            const u32 position = best_overall.row < p.width ? position_of[best_overall.row] : best_overall.row, displaced = row_at[col];
            position_of[displaced] = position;
            if (position < p.width) row_at[position] = displaced;
            if (best_overall.row < p.width) position_of[best_overall.row] = col;
            p.pivots[col] = position | (best_overall.key == KEY_OF_ZERO ? ZERO_PIVOT : 0);
            p.moves[col] = {best_overall.row, col};
        }
        __syncthreads();
    }
    advance(p, p.width, pivoted, upper);
    if (blockIdx.x == 0 && me < p.width && !p.mailbox) p.moves[p.width + me] = {me, position_of[me]};
}

// One block for each column, and one thread for each move.
struct Permute {
    T* matrix;
    u64 stride;
    const Move* moves;
};

extern "C" __global__ void permute(PARAMETER Permute p) {
    T* column = p.matrix + blockIdx.x * p.stride;
    const Move move = p.moves[threadIdx.x];
    const T value = column[move.from];
    __syncthreads();
    column[move.to] = value;
}
