/* The sizes of a call: which variant of a model takes them, and what sizes its outputs then have.
 *
 * A library's tensors are in this order: the caller's inputs, the state, the caller's outputs, and
 * the next state. Their axes are numbered in the same order, all in one sequence. A model of one
 * size is a library with one variant, whose ranges each hold one number.
 */
#ifndef TW_SIZES_H
#define TW_SIZES_H

#include <stddef.h>
#include <stdint.h>

/* These equal the statuses of the interface. */
enum { TW_FITS = 0, TW_NULL_POINTER = 1, TW_BAD_SIZE = 10, TW_STATE_FULL = 11 };

typedef struct {
    const char *name;
    int32_t rank, first_axis, item_bytes;
    int32_t has_data_shape; /* whether it is an output whose shape depends on the data */
} tw_tensor;

/* The lengths that one variant takes for an axis of an input or of the state. */
typedef struct {
    int64_t low, high;
    int32_t same_as; /* the first axis that must have the same length, which may be itself */
} tw_axis;

/* A relation between two computed sizes. */
typedef struct {
    const char *text;
    int32_t is_equality; /* if not, the first must be at most the second */
} tw_condition;

typedef struct {
    const tw_axis *axes;
    const int64_t *padded; /* the length of every axis, as the kernels have it */
    /* From the axes of the inputs and the state, computes what follows them in the same list: the
     * other axes, both sides of each condition, the sizes that the kernels take as inputs, and those
     * that they compute. Whatever depends on the data gets its largest value. */
    void (*compute)(int64_t *sizes);
    /* After a run, which has written its counts of the data at the end of that list, gives those
     * sizes their true values. */
    void (*finish)(int64_t *sizes);
    const tw_condition *conditions;
    int32_t condition_count, size_input_count, computed_size_count;
    const char *in_place; /* for each state, whether the kernels update it where it lies */
} tw_variant;

typedef struct {
    const tw_tensor *tensors; /* with one more at the end, whose first axis is the count of all */
    int32_t inputs, states, outputs;
    const tw_variant *variants; /* a call runs the first that fits */
    int32_t variant_count;
    int32_t most_sizes;   /* in the list of any variant's `compute` */
    size_t staging_bytes; /* for the padded copies of any one variant's inputs and outputs */
    const char *summary;  /* of the shapes that it takes, for messages */
} tw_dispatch;

/* What one context knows of sizes. */
typedef struct {
    const tw_dispatch *dispatch;
    int32_t variant;  /* of the present call */
    int64_t *values;  /* of the present call, as `compute` lists them */
    int32_t is_reset; /* if not, the state's axes in `values` are those that the last run gave */
    char problem[1024];
} tw_sizes;

/* Chooses the variant for inputs of these shapes, and computes its sizes. If there is none, it
 * describes the problem. The shape of an input that can have only one may be NULL. */
int tw_choose_variant(tw_sizes *sizes, const int64_t *const *shapes);
/* Refuses a call that would not learn the shape of an output that depends on the data. */
int tw_check_shapes_wanted(tw_sizes *sizes, int64_t *const *shapes);
/* Writes the true shape of each output, or before a run the largest that it can have. */
void tw_report_shapes(const tw_sizes *sizes, int64_t *const *shapes);
/* Gives the state the shape that the present call has produced. */
void tw_advance_state(tw_sizes *sizes);

/* The position of the first tensor of each group but the inputs. */
static inline int tw_first_state(const tw_dispatch *d) { return d->inputs; }
static inline int tw_first_output(const tw_dispatch *d) { return d->inputs + d->states; }
static inline int tw_first_next_state(const tw_dispatch *d) {
    return tw_first_output(d) + d->outputs;
}

static inline int tw_axis_count(const tw_dispatch *d) {
    return d->tensors[tw_first_next_state(d) + d->states].first_axis;
}

/* The sizes of the present call that its kernels take as inputs, and then those that they compute. */
static inline int64_t *tw_kernel_sizes(const tw_sizes *sizes) {
    const tw_dispatch *d = sizes->dispatch;
    return sizes->values + tw_axis_count(d) + 2 * d->variants[sizes->variant].condition_count;
}

/* For the generated functions. */
static inline int64_t tw_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tw_clamp(int64_t a, int64_t most) { return a < 0 ? 0 : tw_min(a, most); }
static inline int64_t tw_floor_div(int64_t a, int64_t positive) {
    return a / positive - (a % positive < 0);
}

#endif
