// What each kernel of cases.hpp is given.

constexpr int MOST_PES = 16;
constexpr size_t ARENA_BYTES = 5 << 20;

struct Arena {
    char* memory;       // Zeros in the heap.
    unsigned* failure;  // Gets the line of a check that fails, and a detail.
    rocshmem::rocshmem_team_t team;
    void* device_ctx;
    unsigned rounds;
    bool is_remote;
};
