/* What the CPU evaluator calls: the same thread pool that libraries use, with each run timed. */
#define _GNU_SOURCE
#include <time.h>

#include "pool.h"

#pragma GCC visibility push(default)

tw_pool *tw_bench_create(int threads) { return tw_pool_create(threads); }
void tw_bench_destroy(tw_pool *pool) { tw_pool_destroy(pool); }
void tw_bench_rest(tw_pool *pool) { tw_pool_rest(pool); }

/* Runs the stages once and returns the seconds that took. */
double tw_bench_run(tw_pool *pool, const tw_stage *stages, int count, void *const *arguments,
                    void *shared, char *local, size_t local_stride, double *seconds) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    tw_pool_run(pool, stages, count, arguments, shared, local, local_stride, seconds);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) * 1e-9;
}
