/* What the benchmarks share. Each prints lines of "case bytes microseconds", or with two libraries
 * in one program "case bytes peer's allfold's", and exits with 1 on a wrong result. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { BATCHES = 7 };

static inline double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static inline int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static inline double median(double times[BATCHES]) {
    qsort(times, BATCHES, sizeof *times, by_value);
    return times[BATCHES / 2];
}

static inline void insist(int right, const char *name) {
    if (!right) fprintf(stderr, "%s gave a wrong result\n", name), exit(1);
}
