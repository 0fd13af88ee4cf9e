/* Each stage reads what other threads wrote in the one before, with no ordering but the pool's. */
#include <time.h>

#include "pool.h"

enum { CELLS = 96, STAGES = 6, RUNS = 150 };

static void shift(void *const *arguments, int64_t begin, int64_t end, void *shared, void *local) {
    const int *from = arguments[0];
    int *to = arguments[1];
    for (int64_t at = begin; at < end; at++) to[at] = from[(at + CELLS / 2 + 1) % CELLS] + 1;
    nanosleep(&(struct timespec){0, 1000}, NULL); /* so that every thread gets a turn */
}

int main(void) {
    static int first[CELLS], second[CELLS];
    void *arguments[] = {first, second, first};
    tw_stage stages[STAGES];
    for (int i = 0; i < STAGES; i++) stages[i] = (tw_stage){shift, CELLS, i == 3 ? 2 : 0, i % 2, 0};
    tw_pool *pool = tw_pool_create(4);
    for (int run = 0; run < RUNS; run++) {
        tw_pool_run(pool, stages, STAGES, arguments, NULL, NULL, 0, NULL);
        if (run % 10 == 0) tw_pool_rest(pool);
        for (int at = 0; at < CELLS; at++)
            if (first[at] != (run + 1) * STAGES) return 1;
    }
    tw_pool_destroy(pool);
    return 0;
}
