// The application's functions that the linker must know we call, in the order of `LINKED` in
// application.rs.
//
// The archive has ordinary references, which draw them out of a static BLACS and BLAS. The shared library
// has weak ones, so that it can be preloaded into any process, and yet a program that has its BLACS built
// in exports them.

#ifdef SHARED
#define NEEDED __attribute__((weak))
#define allfold_references __wrap_allfold_references
#else
#define NEEDED
#endif

typedef void Function(void);

NEEDED Function Cblacs_gridinfo, Cdgsum2d, Cblacs_abort, sgemm_, dgemm_, cgemm_, zgemm_;
__attribute__((weak)) Function PB_Cwarn, PB_Cabort;

__attribute__((visibility("hidden"))) Function* const allfold_references[] = {
    Cblacs_gridinfo, Cdgsum2d, Cblacs_abort, sgemm_, dgemm_, cgemm_, zgemm_, PB_Cwarn, PB_Cabort,
};
