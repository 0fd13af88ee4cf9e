/* Stages the caller's tensors in padded buffers, and keeps the state. */
#define _GNU_SOURCE
#include "buffers.h"

#include <stdlib.h>
#include <string.h>

#include "pages.h"

enum { ALIGNMENT = 64 };

typedef struct {
    char *present;
    char *spare; /* takes the next state, unless all variants update it in place */
} state_buffers;

struct tw_storage {
    tw_memory staging, state;
    state_buffers states[];
};

static size_t aligned(size_t bytes) { return (bytes + ALIGNMENT - 1) & -(size_t)ALIGNMENT; }

/* The size of a tensor, given the lengths of all axes. */
static size_t bytes_of(const tw_tensor *tensor, const int64_t *lengths) {
    size_t bytes = tensor->item_bytes;
    for (int axis = 0; axis < tensor->rank; axis++) bytes *= lengths[tensor->first_axis + axis];
    return bytes;
}

/* The state has the same padded shape in all variants. */
static size_t state_bytes(const tw_dispatch *d, int state) {
    return aligned(bytes_of(&d->tensors[tw_first_state(d) + state], d->variants->padded));
}

static int needs_spare(const tw_dispatch *d, int state) {
    for (int at = 0; at < d->variant_count; at++)
        if (!d->variants[at].in_place[state]) return 1;
    return 0;
}

static int allocate_state(tw_storage *storage, const tw_dispatch *d) {
    size_t total = 0;
    for (int i = 0; i < d->states; i++) total += state_bytes(d, i) * (1 + needs_spare(d, i));
    storage->state = tw_allocate_sparse(total);
    char *next = storage->state.start;
    for (int i = 0; next && i < d->states; i++) {
        storage->states[i] = (state_buffers){next, next + state_bytes(d, i) * needs_spare(d, i)};
        next = storage->states[i].spare + state_bytes(d, i);
    }
    return next != NULL;
}

int tw_buffers_create(tw_buffers *buffers, const tw_dispatch *d) {
    buffers->sizes.dispatch = d;
    buffers->sizes.is_reset = 1;
    buffers->sizes.values = calloc(d->most_sizes + 1, sizeof(int64_t));
    buffers->inputs = calloc(d->inputs + d->states + d->most_sizes + 1, sizeof(void *));
    buffers->outputs = calloc(d->outputs + d->states + 1, sizeof(void *));
    tw_storage *storage = calloc(1, sizeof *storage + d->states * sizeof *storage->states);
    buffers->storage = storage;
    if (!buffers->sizes.values || !buffers->inputs || !buffers->outputs || !storage) return 0;
    if (d->staging_bytes && !(storage->staging = tw_allocate(d->staging_bytes)).start) return 0;
    return !d->states || allocate_state(storage, d);
}

void tw_buffers_destroy(tw_buffers *buffers) {
    if (buffers->storage) {
        tw_free(buffers->storage->staging);
        tw_free(buffers->storage->state);
    }
    free(buffers->storage);
    free(buffers->outputs);
    free(buffers->inputs);
    free(buffers->sizes.values);
}

typedef enum { INTO_PADDED, OUT_OF_PADDED } direction;

/* Copies between a dense block and the corner of a padded one. Returns the dense block's end.
 * Out of a padded block, both may start at the same address. */
static char *copy_block(direction way, char *dense, char *padded, size_t padded_bytes,
                        const int64_t *shape, const int64_t *padded_shape, int rank) {
    size_t step = padded_bytes / padded_shape[0];
    if (!memcmp(shape + 1, padded_shape + 1, (rank - 1) * sizeof *shape)) {
        if (way == INTO_PADDED) memcpy(padded, dense, shape[0] * step);
        else if (dense != padded) memmove(dense, padded, shape[0] * step);
        return dense + shape[0] * step;
    }
    for (int64_t i = 0; i < shape[0]; i++)
        dense = copy_block(way, dense, padded + i * step, step, shape + 1, padded_shape + 1,
                           rank - 1);
    return dense;
}

/* Copies one of the caller's tensors, if the kernels have another buffer or shape for it. */
static void copy_tensor(const tw_sizes *sizes, const tw_tensor *tensor, direction way,
                        const void *dense, const void *padded) {
    const int64_t *lengths = sizes->dispatch->variants[sizes->variant].padded;
    size_t bytes = bytes_of(tensor, sizes->values);
    if (bytes && (dense != padded || bytes != bytes_of(tensor, lengths)))
        copy_block(way, (char *)dense, (char *)padded, bytes_of(tensor, lengths),
                   sizes->values + tensor->first_axis, lengths + tensor->first_axis, tensor->rank);
}

/* The buffer that the kernels get for one of the caller's: the same, or the next of the staging. */
static void *padded_buffer(const tw_sizes *sizes, const tw_tensor *tensor, const void *dense,
                           char **staging) {
    size_t bytes = bytes_of(tensor, sizes->dispatch->variants[sizes->variant].padded);
    if (bytes == bytes_of(tensor, sizes->values)) return (void *)dense;
    *staging += aligned(bytes);
    return *staging - aligned(bytes);
}

/* Whether every tensor has a buffer. An empty one needs none. */
static int all_given(const tw_sizes *sizes, const tw_tensor *tensors, const void *const *given,
                     int count) {
    for (int i = 0; i < count; i++)
        if (!given || (!given[i] && bytes_of(&tensors[i], sizes->values))) return 0;
    return 1;
}

int tw_buffers_prepare(tw_buffers *buffers, const void *const *inputs, void *const *outputs) {
    const tw_sizes *sizes = &buffers->sizes;
    const tw_dispatch *d = sizes->dispatch;
    const tw_variant *variant = &d->variants[sizes->variant];
    const tw_tensor *results = &d->tensors[tw_first_output(d)];
    if (!all_given(sizes, d->tensors, inputs, d->inputs) ||
        !all_given(sizes, results, (const void *const *)outputs, d->outputs))
        return TW_NULL_POINTER;

    char *staging = buffers->storage->staging.start;
    for (int i = 0; i < d->inputs; i++) {
        buffers->inputs[i] = padded_buffer(sizes, &d->tensors[i], inputs[i], &staging);
        copy_tensor(sizes, &d->tensors[i], INTO_PADDED, inputs[i], buffers->inputs[i]);
    }
    for (int i = 0; i < d->outputs; i++)
        buffers->outputs[i] = padded_buffer(sizes, &results[i], outputs[i], &staging);
    for (int i = 0; i < d->states; i++) {
        state_buffers own = buffers->storage->states[i];
        buffers->inputs[d->inputs + i] = own.present;
        buffers->outputs[d->outputs + i] = variant->in_place[i] ? own.present : own.spare;
    }
    int64_t *kernel_sizes = tw_kernel_sizes(sizes);
    for (int i = 0; i < variant->size_input_count; i++)
        buffers->inputs[d->inputs + d->states + i] = kernel_sizes + i;
    buffers->inputs[d->inputs + d->states + variant->size_input_count] = &buffers->random;
    buffers->outputs[d->outputs + d->states] =
        kernel_sizes + variant->size_input_count + variant->computed_size_count;
    return TW_FITS;
}

void tw_buffers_commit(tw_buffers *buffers, void *const *outputs) {
    tw_sizes *sizes = &buffers->sizes;
    const tw_dispatch *d = sizes->dispatch;
    const tw_tensor *results = &d->tensors[tw_first_output(d)];
    d->variants[sizes->variant].finish(sizes->values);
    for (int i = 0; i < d->outputs; i++)
        copy_tensor(sizes, &results[i], OUT_OF_PADDED, outputs[i], buffers->outputs[i]);
    for (int i = 0; i < d->states; i++) {
        state_buffers *own = &buffers->storage->states[i];
        if (!d->variants[sizes->variant].in_place[i])
            *own = (state_buffers){own->spare, own->present};
    }
    tw_advance_state(sizes);
    buffers->random.calls++;
}

/* Whether a state has no elements after a reset, in every variant, so that all of it is padding. */
static int starts_empty(const tw_dispatch *d, const tw_tensor *state) {
    for (int at = state->first_axis; at < state[1].first_axis; at++) {
        int is_empty = 1;
        for (const tw_variant *own = d->variants; own < d->variants + d->variant_count; own++) {
            int first = own->axes[at].same_as, is_given = first < d->tensors[d->inputs].first_axis;
            is_empty &= !is_given && own->axes[first].low == 0;
        }
        if (is_empty) return 1;
    }
    return 0;
}

void tw_buffers_reset(tw_buffers *buffers) {
    const tw_dispatch *d = buffers->sizes.dispatch;
    for (int i = 0; i < d->states; i++)
        if (!starts_empty(d, &d->tensors[tw_first_state(d) + i]))
            memset(buffers->storage->states[i].present, 0, state_bytes(d, i));
    buffers->sizes.is_reset = 1;
}
