/* Cases of semantics.c: what a communicator says about itself. */

static uint64_t statistic(ncclCommMemStat_t which) {
    uint64_t value;
    OK(ncclCommMemStats(comm, which, &value));
    return value;
}

static void suspend_and_resume(void) {
    const uint64_t total = statistic(ncclStatGpuMemTotal);
    uint64_t value;
    REQUIRE((total > 0) == (driver != NULL) && statistic(ncclStatGpuMemSuspended) == 0);
    FAILS(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    REQUIRE(statistic(ncclStatGpuMemSuspended) == 1);
    REQUIRE(statistic(ncclStatGpuMemSuspend) == 0 && statistic(ncclStatGpuMemPersist) == total);
    FAILS(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "suspended already");
    OK(ncclCommResume(comm));
    REQUIRE(statistic(ncclStatGpuMemSuspended) == 0);
    FAILS(ncclCommMemStats(comm, (ncclCommMemStat_t)4, &value), ncclInvalidArgument, "4 is not");
    sums_ranks(comm, 2, 1);
}

/* It belongs to NCCL's header for the device-side API, which allfold lacks. */
struct Properties {
    size_t size;
    unsigned magic, version;
    int rank, nRanks, cudaDev, nvmlDev;
    _Bool deviceApiSupport, multimemSupport;
    int ginType, nLsaTeams;
    _Bool hostRmaSupport;
    int railedGinType;
};
ncclResult_t ncclCommQueryProperties(ncclComm_t, struct Properties *);

static void properties(void) {
    const struct Properties unset = {sizeof unset, 0xcafebeef, 23007, -1, -1, -1, -1, 1, 1, -1, -1, 1, -1};
    struct Properties found = unset;
    int device;
    OK(ncclCommQueryProperties(comm, &found) | ncclCommCuDevice(comm, &device));
    REQUIRE(found.rank == rank && found.nRanks == size && found.cudaDev == device);
    /* The simulator's NVML numbers the GPUs from 4. */
    REQUIRE(getenv("SIMULATED_GPUS") ? found.nvmlDev == device + 4 : found.nvmlDev >= 0);
    REQUIRE(!found.deviceApiSupport && !found.multimemSupport);
    REQUIRE(found.hostRmaSupport == (driver && !strcmp(DRIVER_LIBRARY, "libcuda.so.1")));
    REQUIRE(!found.ginType && !found.railedGinType && found.nLsaTeams == (driver ? 1 : size));
    /* NCCL 2.29.2's struct was shorter. */
    found = unset, found.size = 40, found.version = 22902;
    OK(ncclCommQueryProperties(comm, &found));
    REQUIRE(found.rank == rank && !found.deviceApiSupport && found.nLsaTeams == -1 && found.railedGinType == -1);
    found.magic = 0;
    FAILS(ncclCommQueryProperties(comm, &found), ncclInvalidUsage, "NCCL_COMM_PROPERTIES_INITIALIZER");
}
