/* The thread pool that both compiled libraries and the measuring workers run kernels on. */
#ifndef TW_POOL_H
#define TW_POOL_H

#include <stddef.h>
#include <stdint.h>

/* Does the items from begin to end of one stage of a kernel. */
typedef void tw_function(void *const *arguments, int64_t begin, int64_t end, void *shared,
                         void *local);

enum { TW_INDEX_ARGUMENT = 2 };

typedef struct {
    tw_function *function;
    int32_t items;
    int32_t threads;        /* the most that may work on it; 0 for all */
    int32_t first_argument; /* where its arguments start in the run's list */
    /* How many stages to skip if its block is over, or if negative, to repeat if it is not. A block
     * is over if its index, the int64_t that is the argument TW_INDEX_ARGUMENT, is negative. */
    int32_t jump;
} tw_stage;

typedef struct tw_pool tw_pool;

/* Creates a pool. The count includes the calling thread. Returns NULL if out of memory. */
tw_pool *tw_pool_create(int threads);
/* Runs the stages in order, and follows their jumps. Thread t gets the scratch at
 * local + t * local_stride. `seconds`, unless it is NULL, has an entry for each stage that starts as
 * zero or NaN. That of a stage which runs receives its total time. */
void tw_pool_run(tw_pool *pool, const tw_stage *stages, int count, void *const *arguments,
                 void *shared, char *local, size_t local_stride, double *seconds);
/* Sends the threads to sleep now, rather than after their short wait for another run. */
void tw_pool_rest(tw_pool *pool);
void tw_pool_destroy(tw_pool *pool);

#endif
