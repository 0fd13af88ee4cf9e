/* Chooses the variant for a call, or says why none takes it. */
#include "sizes.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

typedef long long number; /* for printf */

static int first_axis(const tw_dispatch *d, int tensor) { return d->tensors[tensor].first_axis; }
static int first_state_axis(const tw_dispatch *d) { return first_axis(d, tw_first_state(d)); }
static int first_output_axis(const tw_dispatch *d) { return first_axis(d, tw_first_output(d)); }
static int first_next_axis(const tw_dispatch *d) { return first_axis(d, tw_first_next_state(d)); }

/* The axis of the next state that corresponds to one of the state. */
static int next_axis(const tw_dispatch *d, int at) {
    return at - first_state_axis(d) + first_next_axis(d);
}

static const tw_tensor *tensor_of(const tw_dispatch *d, int axis) {
    const tw_tensor *tensor = d->tensors;
    while (axis >= tensor[1].first_axis) tensor++;
    return tensor;
}

/* Shapes a state that was just reset: an axis is as long as the input's that it equals, or else as
 * short as it can be. */
static void start_state(tw_sizes *sizes, const tw_variant *variant) {
    const tw_dispatch *d = sizes->dispatch;
    for (int at = first_state_axis(d); sizes->is_reset && at < first_output_axis(d); at++) {
        tw_axis axis = variant->axes[at];
        sizes->values[at] = axis.same_as == at ? axis.low : sizes->values[axis.same_as];
    }
}

static int is_in_range(const tw_variant *variant, const int64_t *values, int at) {
    return variant->axes[at].low <= values[at] && values[at] <= variant->axes[at].high;
}

static int axis_fits(const tw_variant *variant, const int64_t *values, int at) {
    return is_in_range(variant, values, at) && values[at] == values[variant->axes[at].same_as];
}

/* Each of these returns the position of the first thing that is wrong, or else -1. */

static int wrong_axis(const tw_sizes *sizes, const tw_variant *variant) {
    for (int at = 0; at < first_output_axis(sizes->dispatch); at++)
        if (!axis_fits(variant, sizes->values, at)) return at;
    return -1;
}

static int broken_condition(const tw_sizes *sizes, const tw_variant *variant) {
    const int64_t *sides = sizes->values + tw_axis_count(sizes->dispatch);
    for (int at = 0; at < variant->condition_count; at++, sides += 2)
        if (variant->conditions[at].is_equality ? sides[0] != sides[1] : sides[0] > sides[1])
            return at;
    return -1;
}

static int overflowing_axis(const tw_sizes *sizes, const tw_variant *variant) {
    for (int at = first_output_axis(sizes->dispatch); at < tw_axis_count(sizes->dispatch); at++)
        if (sizes->values[at] < 0 || sizes->values[at] > variant->padded[at]) return at;
    return -1;
}

static int exhausted_axis(const tw_sizes *sizes, const tw_variant *variant) {
    const tw_dispatch *d = sizes->dispatch;
    for (int at = first_state_axis(d); !sizes->is_reset && at < first_output_axis(d); at++)
        if (!is_in_range(variant, sizes->values, at)) return at;
    return -1;
}

static int takes_call(tw_sizes *sizes, const tw_variant *variant) {
    start_state(sizes, variant);
    if (wrong_axis(sizes, variant) >= 0) return 0;
    variant->compute(sizes->values);
    return broken_condition(sizes, variant) < 0 && overflowing_axis(sizes, variant) < 0;
}

/* Explaining a refusal. */

__attribute__((format(printf, 2, 3))) static void add_text(tw_sizes *sizes, const char *format, ...) {
    size_t used = strlen(sizes->problem);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sizes->problem + used, sizeof sizes->problem - used, format, arguments);
    va_end(arguments);
}

/* Adds "axis 1 of the input 'x'", after other words. */
static void add_axis(tw_sizes *sizes, const char *words, int at) {
    const tw_dispatch *d = sizes->dispatch;
    const tw_tensor *tensor = tensor_of(d, at);
    const char *role = at < first_state_axis(d)    ? "input"
                       : at < first_output_axis(d) ? "state"
                                                   : "output";
    add_text(sizes, "%s %d of the %s '%.200s'", words, at - tensor->first_axis, role, tensor->name);
}

static void add_range(tw_sizes *sizes, const char *words, tw_axis axis) {
    add_text(sizes, "%s %lld", words, (number)axis.low);
    if (axis.low < axis.high) add_text(sizes, " to %lld", (number)axis.high);
    add_text(sizes, ".");
}

/* The variant that can hold the state and has the fewest wrong axes: of equals, the widest. */
static const tw_variant *nearest_variant(tw_sizes *sizes) {
    const tw_dispatch *d = sizes->dispatch;
    const tw_variant *nearest = NULL;
    int fewest = first_output_axis(d);
    for (const tw_variant *own = d->variants; own < d->variants + d->variant_count; own++) {
        if (exhausted_axis(sizes, own) >= 0) continue;
        start_state(sizes, own);
        int wrong = 0;
        for (int at = 0; at < first_output_axis(d); at++) wrong += !axis_fits(own, sizes->values, at);
        if (wrong <= fewest) nearest = own, fewest = wrong;
    }
    if (nearest) start_state(sizes, nearest);
    return nearest;
}

/* An axis of the state that this call would grow too far, and would not after a reset. Or else -1.
 *
 * The inputs may be out of range, since a mask over a cache outgrows its range along with the cache.
 */
static int outgrown_axis(tw_sizes *sizes, const tw_variant *variant) {
    const tw_dispatch *d = sizes->dispatch;
    int64_t *values = sizes->values;
    for (int at = 0; at < first_state_axis(d); at++) /* wild lengths could overflow in `compute` */
        if (values[at] < 0 || values[at] > 2 * variant->axes[at].high) return -1;
    variant->compute(values);
    for (int at = first_state_axis(d); !sizes->is_reset && at < first_output_axis(d); at++) {
        tw_axis axis = variant->axes[at];
        if (axis.same_as != at || axis.low == axis.high) continue;
        /* The last call that a state serves takes it one past its range, if there is room. */
        int64_t limit = tw_min(variant->padded[at], axis.high + 1);
        int64_t next = values[next_axis(d, at)], growth = next - values[at];
        if (next > limit && axis.low + growth <= limit) return at;
    }
    return -1;
}

static int explain_full_state(tw_sizes *sizes, const tw_variant *variant, int at, int is_by_this_call) {
    const tw_dispatch *d = sizes->dispatch;
    add_axis(sizes, "The state is full: axis", at);
    add_text(sizes, " has the length %lld", (number)sizes->values[at]);
    if (is_by_this_call)
        add_text(sizes, ", this call would make it %lld", (number)sizes->values[next_axis(d, at)]);
    add_range(sizes, ", and the library takes", variant->axes[at]);
    int input = 0; /* such as a mask over the cache, whose range must be widened too */
    while (input < first_state_axis(d) && is_in_range(variant, sizes->values, input)) input++;
    if (input < first_state_axis(d)) {
        add_axis(sizes, " Also, axis", input);
        add_text(sizes, " has the length %lld", (number)sizes->values[input]);
        add_range(sizes, ", and must have", variant->axes[input]);
    }
    add_text(sizes, " Reset the model, or compile it with wider ranges.");
    return TW_STATE_FULL;
}

static void explain_axis(tw_sizes *sizes, const tw_variant *variant, int at) {
    tw_axis axis = variant->axes[at];
    add_axis(sizes, "Axis", at);
    add_text(sizes, " has the length %lld", (number)sizes->values[at]);
    if (!is_in_range(variant, sizes->values, at)) {
        add_range(sizes, ", and must have", axis);
        add_text(sizes, " The library takes %.500s.", sizes->dispatch->summary);
        add_text(sizes, " Give such shapes, or compile with other --input-shapes.");
        return;
    }
    add_axis(sizes, ", and axis", axis.same_as);
    add_text(sizes, " has %lld. They must be equal.", (number)sizes->values[axis.same_as]);
    if (at >= first_state_axis(sizes->dispatch))
        add_text(sizes, " Keep the length of the earlier calls, or reset the model.");
}

static int explain(tw_sizes *sizes) {
    const tw_dispatch *d = sizes->dispatch;
    const tw_variant *variant = nearest_variant(sizes), *widest = &d->variants[d->variant_count - 1];
    int at;
    if (!variant) {
        at = exhausted_axis(sizes, widest);
        return explain_full_state(sizes, widest, at, 0);
    }
    if ((at = outgrown_axis(sizes, variant)) >= 0)
        return explain_full_state(sizes, variant, at, 1);
    if ((at = wrong_axis(sizes, variant)) >= 0) {
        explain_axis(sizes, variant, at);
        return TW_BAD_SIZE;
    }
    if ((at = broken_condition(sizes, variant)) >= 0) {
        const int64_t *sides = sizes->values + tw_axis_count(d) + 2 * at;
        add_text(sizes, "The sizes do not agree: %.600s, and they are %lld and %lld.",
                 variant->conditions[at].text, (number)sides[0], (number)sides[1]);
    } else {
        at = overflowing_axis(sizes, variant);
        add_axis(sizes, "Axis", at);
        add_text(sizes, " would have the length %lld, and there is room for 0 to %lld.",
                 (number)sizes->values[at], (number)variant->padded[at]);
    }
    add_text(sizes, " Check the shapes of the inputs.");
    return TW_BAD_SIZE;
}

/* Reading a call. */

/* Takes the one shape that an input can have. Returns 0 if it can have several. */
static int assume_shape(tw_sizes *sizes, const tw_tensor *input) {
    const tw_dispatch *d = sizes->dispatch;
    for (int at = input->first_axis; at < input[1].first_axis; at++) {
        int64_t length = sizes->values[at] = d->variants->axes[at].low;
        for (const tw_variant *own = d->variants; own < d->variants + d->variant_count; own++)
            if (own->axes[at].low != length || own->axes[at].high != length) return 0;
    }
    return 1;
}

int tw_choose_variant(tw_sizes *sizes, const int64_t *const *shapes) {
    const tw_dispatch *d = sizes->dispatch;
    sizes->problem[0] = 0;
    for (int i = 0; i < d->inputs; i++) {
        const tw_tensor *input = &d->tensors[i];
        if (shapes && shapes[i]) {
            memcpy(sizes->values + input->first_axis, shapes[i], input->rank * sizeof(int64_t));
        } else if (!assume_shape(sizes, input)) {
            add_text(sizes, "The input '%.200s' can have several shapes, and none was given. "
                            "Pass the shapes to run_shaped.", input->name);
            return TW_BAD_SIZE;
        }
    }
    for (sizes->variant = 0; sizes->variant < d->variant_count; sizes->variant++)
        if (takes_call(sizes, &d->variants[sizes->variant])) return TW_FITS;
    return explain(sizes);
}

int tw_check_shapes_wanted(tw_sizes *sizes, int64_t *const *shapes) {
    const tw_tensor *output = &sizes->dispatch->tensors[tw_first_output(sizes->dispatch)];
    for (int i = 0; i < sizes->dispatch->outputs; i++, output++) {
        if (!output->has_data_shape || (shapes && shapes[i])) continue;
        add_text(sizes, "The shape of the output '%.200s' depends on the data. Call run_shaped, "
                        "with an array for that shape.", output->name);
        return TW_BAD_SIZE;
    }
    return TW_FITS;
}

void tw_report_shapes(const tw_sizes *sizes, int64_t *const *shapes) {
    const tw_tensor *output = &sizes->dispatch->tensors[tw_first_output(sizes->dispatch)];
    for (int i = 0; shapes && i < sizes->dispatch->outputs; i++, output++)
        for (int axis = 0; shapes[i] && axis < output->rank; axis++)
            shapes[i][axis] = sizes->values[output->first_axis + axis];
}

void tw_advance_state(tw_sizes *sizes) {
    const tw_dispatch *d = sizes->dispatch;
    for (int at = first_state_axis(d); at < first_output_axis(d); at++)
        sizes->values[at] = sizes->values[next_axis(d, at)];
    sizes->is_reset = 0;
}
