/* Global variables while they become symmetric, and in two builds of one program. The argument says which case. */
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <shmem.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef ENTRIES
#define ENTRIES (1 << 20)
#endif

/* Copying so many pages that are not zero takes long enough for a thread to write in between. */
long table[ENTRIES] = {1}, flag;
static volatile long counter, stop;
static sigjmp_buf after_fault;

static void *count(void *blocks_signals) {
    sigset_t all;
    long writes = 0;
    sigfillset(&all);
    if (blocks_signals) pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (; !stop; writes++) counter++, ((volatile long *)table)[writes % 2 * (ENTRIES - 1)]++;
    return (void *)writes;
}

static int keeps_writes(void (*initialise)(void), int blocks_signals) {
    pthread_t thread;
    void *writes;
    for (long entry = 0; entry < ENTRIES; entry++) table[entry] = 1;
    pthread_create(&thread, NULL, count, blocks_signals ? &thread : NULL);
    while (!counter) continue;
    initialise();
    stop = 1;
    pthread_join(thread, &writes);
    return counter == (long)writes && table[0] + table[ENTRIES - 1] == 2 + (long)writes;
}

#ifdef LIBRARY
static void load_and_initialise(void) { ((void (*)(void))dlsym(dlopen(LIBRARY, RTLD_NOW), "shmem_init"))(); }

static void on_fault(int signal) { siglongjmp(after_fault, signal); }

/* The library is loaded while a thread writes. The program's own handler still gets its faults. */
int main(void) {
    signal(SIGSEGV, on_fault);
    if (!keeps_writes(load_and_initialise, 0)) return 1;
    if (sigsetjmp(after_fault, 1)) return 0;
    return *(volatile int *)table[1];
}
#else
int main(int argc, char **argv) {
    const char *how = argv[argc - 1];
    int status;
    (void)after_fault;
    if (!strcmp(how, "thread") && !keeps_writes(shmem_init, 1)) return 1;
    if (!strcmp(how, "closed"))
        for (int descriptor = 3; descriptor < 100; descriptor++) close(descriptor);
    /* The child is the PE, and the parent must not see its variables. */
    if (!strcmp(how, "forked") && fork()) return wait(&status) < 0 || status || flag;
    shmem_init();
    const int other = 1 - shmem_my_pe();
    long *word = !strcmp(how, "heap") ? shmem_calloc(1, sizeof(long)) : &flag;
    if (!strcmp(how, "heap") && (shmem_pe_accessible(other) || shmem_addr_accessible(&flag, other))) return 1;
    shmem_long_p(word, 42, other);
    shmem_barrier_all();
    return *word != 42;
}
#endif
