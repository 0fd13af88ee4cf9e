/* Calls any library at any sizes, with each buffer of its true size and next to a guard page.
 *
 *     guarded_calls start|end [by-data] < requests > answers
 *
 * A request is a word, RESET, RUN or PLAIN_RUN. The last two go on with each input's shape and then
 * with each one's bytes. An answer is the status, and then each output's shape and bytes, or else the
 * length and the text of the problem. All words are int64_t.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

enum { RESET, RUN, PLAIN_RUN };
enum { MOST = 8 }; /* inputs, outputs and axes */

static int at_start, by_data, allocations;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t);
void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) { return allocations++, __libc_calloc(count, bytes); }

static size_t bytes_of(const model_tensor *tensor, const int64_t *shape) {
    size_t bytes = strcmp(tensor->dtype, "bool") ? atoi(strpbrk(tensor->dtype, "1368")) / 8 : 1;
    for (int axis = 0; axis < tensor->rank; axis++) bytes *= shape[axis];
    return bytes;
}

static void *guarded(size_t bytes) {
    if (!bytes) return NULL;
    size_t page = sysconf(_SC_PAGESIZE), inside = (bytes + page - 1) / page * page;
    char *all = mmap(NULL, inside + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert(all != MAP_FAILED && !mprotect(all + page, inside, PROT_READ | PROT_WRITE));
    return at_start ? all + page : all + page + inside - bytes;
}

static void receive(void *data, size_t bytes) { assert(!bytes || fread(data, bytes, 1, stdin)); }
static void answer(int64_t word) { fwrite(&word, sizeof word, 1, stdout); }

static void run(model_context *context, int is_plain) {
    int64_t shapes[3][MOST][MOST], *given[MOST], *foreseen[MOST], *reported[MOST];
    void *inputs[MOST], *outputs[MOST];
    for (int i = 0; i < MOST; i++)
        given[i] = shapes[0][i], foreseen[i] = shapes[1][i], reported[i] = shapes[2][i];
    for (int i = 0; i < model_input_count(); i++) receive(given[i], model_input(i)->rank * 8);
    for (int i = 0; i < model_input_count(); i++) {
        size_t bytes = bytes_of(model_input(i), given[i]);
        receive(inputs[i] = guarded(bytes), bytes);
    }

    int before = allocations;
    const int64_t *const *input_shapes = (const int64_t *const *)given;
    model_status early = model_output_shapes(context, input_shapes, foreseen);
    for (int i = 0; i < model_output_count(); i++) {
        size_t bytes = early ? 0 : bytes_of(model_output(i), foreseen[i]);
        assert(bytes <= model_output(i)->bytes);
        outputs[i] = guarded(bytes);
    }
    const void *const *sources = (const void *const *)inputs;
    model_status status =
        is_plain ? model_run(context, sources, outputs)
                 : model_run_shaped(context, sources, input_shapes, outputs, reported);
    assert(allocations == before && (!early || status == early));

    answer(status);
    if (status) {
        answer(strlen(model_size_problem(context)));
        fputs(model_size_problem(context), stdout);
        return;
    }
    for (int i = 0; i < model_output_count(); i++) {
        size_t shape_bytes = model_output(i)->rank * 8;
        const int64_t *shape = is_plain ? foreseen[i] : reported[i];
        size_t bytes = bytes_of(model_output(i), shape);
        for (int axis = 0; axis < model_output(i)->rank; axis++) /* only the data shortens one */
            assert(shape[axis] == foreseen[i][axis] || (by_data && shape[axis] < foreseen[i][axis]));
        fwrite(shape, 1, shape_bytes, stdout);
        if (bytes) fwrite(outputs[i], 1, bytes, stdout);
    }
}

static void print_ranges(void) {
    for (int set = 0; set < model_input_set_count(); set++) {
        for (int i = 0; i < model_input_count(); i++)
            for (int axis = 0; axis < model_input(i)->rank; axis++) {
                model_range range = model_input_ranges(set, i)[axis];
                fprintf(stderr, "%d..%d ", (int)range.low, (int)range.high);
            }
        fprintf(stderr, "\n");
    }
    assert(!model_input_ranges(model_input_set_count(), 0) && !model_input_ranges(0, -1));
}

int main(int argc, char **argv) {
    at_start = argc > 1 && !strcmp(argv[1], "start");
    by_data = argc > 2;
    print_ranges();
    model_context *context;
    assert(model_create(NULL, &context) == MODEL_OK && allocations);
    assert(model_reset(NULL) == MODEL_BAD_ARGUMENT);
    for (int64_t request; fread(&request, sizeof request, 1, stdin);) {
        if (request == RESET) assert(model_reset(context) == MODEL_OK);
        else run(context, request == PLAIN_RUN);
    }
    model_destroy(context);
    return 0;
}
