/* Preloaded into ScaLAPACK's testers. In ScaLAPACK 2.2.1, pdlacon reads its output EST, which its callers leave
 * uninitialised. The ranks can then stop at different iterations and deadlock, with or without allfold. */
#define _GNU_SOURCE
#include <dlfcn.h>

typedef void Pdlacon(int *n, double *v, int *iv, int *jv, int *descv, double *x, int *ix, int *jx, int *descx,
                     int *isgn, double *est, int *kase);

void pdlacon_(int *n, double *v, int *iv, int *jv, int *descv, double *x, int *ix, int *jx, int *descx, int *isgn,
              double *est, int *kase) {
    Pdlacon *original = (Pdlacon *)dlsym(RTLD_NEXT, "pdlacon_");
    if (*kase == 0) *est = 0;
    original(n, v, iv, jv, descv, x, ix, jx, descx, isgn, est, kase);
}
