/* The inputs and outputs of a variant's kernels, which are padded to its largest sizes.
 *
 * A caller's tensor is dense. Unless it has the padded shape, it is copied into or out of the corner
 * of a padded one. The state is always padded, and stays here from call to call.
 */
#ifndef TW_BUFFERS_H
#define TW_BUFFERS_H

#include "sizes.h"

typedef struct tw_storage tw_storage;

typedef struct {
    tw_sizes sizes;
    const void **inputs; /* of the kernels: the caller's, the state, the sizes, and `random` */
    void **outputs;      /* of the kernels: the caller's, the next state, and counts of the data */
    tw_storage *storage;
    struct {
        uint64_t seed, calls; /* the calls that have succeeded since seeding */
    } random;
} tw_buffers;

/* Fills a zeroed struct. Returns 0 if out of memory, after which it must still be destroyed. */
int tw_buffers_create(tw_buffers *buffers, const tw_dispatch *dispatch);
void tw_buffers_destroy(tw_buffers *buffers);

/* Sets `inputs` and `outputs` for the variant that was chosen. Returns TW_FITS or TW_NULL_POINTER. */
int tw_buffers_prepare(tw_buffers *buffers, const void *const *inputs, void *const *outputs);
/* After a run that succeeded: finds the true sizes, fills the outputs, and advances the state. */
void tw_buffers_commit(tw_buffers *buffers, void *const *outputs);
void tw_buffers_reset(tw_buffers *buffers);

#endif
