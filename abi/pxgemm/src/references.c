// The application's functions that the linker must know we call, in the order of `LINKED` in
// application.rs.
//
// The archive has ordinary references, which draw them out of a static BLACS and BLAS. The shared library
// has weak ones, so that it can be preloaded into any process, and yet a program that has its BLACS built
// in exports them. Its link sees both forms of this file, and `--wrap` leaves the first unused.

#ifdef SHARED
#define NEEDED __attribute__((weak))
#define NAME(name) __real_##name
#define allfold_references __wrap_allfold_references
#else
#define NEEDED
#define NAME(name) name
#endif

#define ALL(X) X(Cblacs_gridinfo), X(Cdgsum2d), X(Cblacs_abort), X(sgemm_), X(dgemm_), X(cgemm_), X(zgemm_)

typedef void Function(void);

NEEDED Function ALL(NAME);
__attribute__((weak)) Function PB_Cwarn, PB_Cabort;

__attribute__((visibility("hidden"))) Function* const allfold_references[] = {ALL(NAME), PB_Cwarn, PB_Cabort};
