/* A work-stealing thread pool.
 *
 * A stage's items are dealt out in equal ranges, one lane per thread, so that a thread meets the
 * same part of each layer. A thread that runs out takes from the end of another's range. Nobody
 * waits for a thread to arrive, only for items in progress: a thread that the system has paused
 * just loses its share. The calling thread works as lane 0.
 *
 * It relies only on the C11 memory model, so it is correct on Arm too. Writes from before a stage
 * become visible to a thread through the release store of a `range` and the thread's own
 * compare-exchange on it. The thread's writes become visible to the caller through `unfinished`.
 */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { SPINS_PER_YIELD = 256, LINGER_NANOSECONDS = 200000 };
enum { RESTING, BETWEEN_RUNS, RUNNING, STOPPING };

typedef struct {
    _Alignas(128) _Atomic uint64_t range; /* begin << 32 | end */
    const tw_stage *stage;                /* valid for whoever holds one of its items */
    tw_pool *pool;
    pthread_t thread;
} lane;

struct tw_pool {
    _Alignas(128) _Atomic int32_t unfinished; /* items of the current stage */
    _Alignas(128) _Atomic int state;
    _Atomic int sleepers;
    int wanted, threads;
    pid_t process; /* threads do not survive fork, so a child starts its own */
    void *const *arguments;
    void *shared;
    char *local;
    size_t local_stride;
    uint64_t float_mode;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    lane lanes[];
};

/* The calling thread's floating-point mode: its rounding, and whether it flushes denormals to zero.
 * The other threads take that over, so that a result does not depend on who computed it. */
#if defined(__aarch64__)
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
enum { EXCEPTION_FLAGS = 0x3f }; /* these record what has happened, and are no part of the mode */

static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr() & ~EXCEPTION_FLAGS; }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#endif

/* One turn of a waiting loop. Now and then it offers the core to whoever else needs it. */
static int relax(unsigned *spins) {
#if defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` takes no time on a core that has one thread */
#else
    __builtin_ia32_pause();
#endif
    if (++*spins % SPINS_PER_YIELD) return 0;
    sched_yield();
    return 1;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int lanes_of(const tw_pool *pool, const tw_stage *stage) {
    int lanes = stage->threads && stage->threads < pool->threads ? stage->threads : pool->threads;
    return lanes < stage->items ? lanes : stage->items;
}

static void call(tw_pool *pool, const tw_stage *stage, int64_t begin, int64_t end, int thread) {
    if (thread && float_mode() != pool->float_mode) set_float_mode(pool->float_mode);
    stage->function(pool->arguments + stage->first_argument, begin, end, pool->shared,
                    pool->local + thread * pool->local_stride);
}

/* Does the items of one lane, a quarter of what is left at a time. Returns how many it did. */
static int drain(tw_pool *pool, int owner, int thread) {
    lane *source = &pool->lanes[owner];
    int done = 0;
    uint64_t range = atomic_load_explicit(&source->range, memory_order_relaxed);
    for (;;) {
        uint64_t begin = range >> 32, end = range & UINT32_MAX;
        if (begin == end) return done;
        uint64_t count = (end - begin + 3) / 4;
        uint64_t rest = owner == thread ? range + (count << 32) : range - count;
        if (!atomic_compare_exchange_weak(&source->range, &range, rest)) continue;
        if (owner != thread) begin = end - count;
        call(pool, source->stage, begin, begin + count, thread);
        done += count;
        range = rest;
    }
}

/* Steals items from the other lanes, then reports how many are done. The stage cannot end before
 * `done` is reported, so all that is stolen here belongs to it. */
static void help_and_report(tw_pool *pool, int thread, int done) {
    int lanes = lanes_of(pool, pool->lanes[thread].stage);
    for (int other = 1; other < lanes; other++) done += drain(pool, (thread + other) % lanes, thread);
    if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static void sleep_until_needed(tw_pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->sleepers, 1);
    if (atomic_load(&pool->state) < RUNNING) pthread_cond_wait(&pool->wake, &pool->mutex);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->mutex);
}

static void *work(void *argument) {
    lane *own = argument;
    tw_pool *pool = own->pool;
    int thread = own - pool->lanes;
    int64_t idle_since = 0;
    for (unsigned spins = 0;;) {
        int done = drain(pool, thread, thread);
        if (done) {
            help_and_report(pool, thread, done);
            idle_since = spins = 0;
        } else if (relax(&spins)) {
            int state = atomic_load(&pool->state);
            if (state == STOPPING) return NULL;
            if (state == RUNNING || !idle_since) idle_since = nanoseconds();
            if (state == RESTING || nanoseconds() - idle_since > LINGER_NANOSECONDS) {
                sleep_until_needed(pool);
                idle_since = 0;
            }
        }
    }
}

static void announce(tw_pool *pool, int state) {
    atomic_store(&pool->state, state);
    if (atomic_load(&pool->sleepers)) {
        pthread_mutex_lock(&pool->mutex);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->mutex);
    }
}

/* Starts the threads. If the system refuses one, the pool runs with those that it has. */
static void start(tw_pool *pool, int wanted) {
    memset(pool, 0, sizeof *pool + wanted * sizeof(lane));
    pool->wanted = wanted;
    pool->process = getpid();
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    sigset_t all, before; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->threads = 1; pool->threads < wanted; pool->threads++) {
        lane *own = &pool->lanes[pool->threads];
        own->pool = pool;
        if (pthread_create(&own->thread, NULL, work, own)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

tw_pool *tw_pool_create(int threads) {
    tw_pool *pool = aligned_alloc(_Alignof(tw_pool), sizeof *pool + threads * sizeof(lane));
    if (pool) start(pool, threads);
    return pool;
}

static void run_in_parallel(tw_pool *pool, const tw_stage *stage, int lanes) {
    atomic_store_explicit(&pool->unfinished, stage->items, memory_order_relaxed);
    for (uint64_t i = lanes; i--;) {
        uint64_t begin = stage->items * i / lanes, end = stage->items * (i + 1) / lanes;
        pool->lanes[i].stage = stage;
        atomic_store_explicit(&pool->lanes[i].range, begin << 32 | end, memory_order_release);
    }
    help_and_report(pool, 0, drain(pool, 0, 0));
    for (unsigned spins = 0; atomic_load(&pool->unfinished);) relax(&spins);
}

static void add_time(double *seconds, int64_t started) {
    *seconds = (*seconds > 0 ? *seconds : 0) + (nanoseconds() - started) * 1e-9;
}

static int takes_jump(const tw_stage *stage, void *const *arguments) {
    const int64_t *index = arguments[stage->first_argument + TW_INDEX_ARGUMENT];
    return (*index < 0) == (stage->jump > 0);
}

void tw_pool_run(tw_pool *pool, const tw_stage *stages, int count, void *const *arguments,
                 void *shared, char *local, size_t local_stride, double *seconds) {
    if (pool->wanted > 1 && pool->process != getpid()) start(pool, pool->wanted);
    pool->arguments = arguments;
    pool->shared = shared;
    pool->local = local;
    pool->local_stride = local_stride;
    pool->float_mode = float_mode();
    int parallel = 0;
    for (int i = 0; i < count && !parallel; i++) parallel = lanes_of(pool, &stages[i]) > 1;
    if (parallel) announce(pool, RUNNING);
    for (const tw_stage *stage = stages; stage < stages + count; stage++) {
        int64_t started = seconds ? nanoseconds() : 0;
        int lanes = lanes_of(pool, stage);
        if (lanes > 1) run_in_parallel(pool, stage, lanes);
        else call(pool, stage, 0, stage->items, 0);
        if (seconds) add_time(&seconds[stage - stages], started);
        if (stage->jump && takes_jump(stage, arguments)) stage += stage->jump;
    }
    if (parallel) atomic_store(&pool->state, BETWEEN_RUNS);
}

void tw_pool_rest(tw_pool *pool) { atomic_store(&pool->state, RESTING); }

void tw_pool_destroy(tw_pool *pool) {
    if (pool && pool->process == getpid()) {
        announce(pool, STOPPING);
        for (int i = 1; i < pool->threads; i++) pthread_join(pool->lanes[i].thread, NULL);
        pthread_cond_destroy(&pool->wake);
        pthread_mutex_destroy(&pool->mutex);
    }
    free(pool);
}
