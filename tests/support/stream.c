/* Firmware that runs a model with state on a stream of calls, through the emulator's files.
 * inputs.bin has a byte for each step: 0 for a reset, or 1 and then the inputs of a call.
 * outputs.bin gets each call's status in a byte, and then its outputs.
 */
#include <string.h>

#include "board.h"
#include "model.h"

enum { OPEN = 1, WRITE = 5, READ = 6, MOST = 8, GAP = 16, POISON = 0xFF };

static _Alignas(8) unsigned char memory[GAP + MODEL_ARENA_BYTES + GAP], buffers[ROOM + 16 * MOST];

static int opened(const char *name, int mode) {
    return semihost(OPEN, (const int[]){(int)name, mode, (int)strlen(name)});
}

/* Returns whether all the bytes were read or written. */
static int moved(int way, int file, void *bytes, size_t count) {
    return !semihost(way, (const int[]){file, (int)bytes, (int)count});
}

static void *place(unsigned char **end, const model_tensor *tensor) {
    unsigned char *start = *end;
    *end += (tensor->bytes + 7) & -8;
    return start;
}

int main(void) {
    memset(memory, POISON, sizeof memory);
    unsigned char *arena = memory + GAP, *end = buffers, step;
    model_context *context;
    if (model_create(&(model_options){sizeof(model_options), 0, arena, MODEL_ARENA_BYTES}, &context) ||
        model_reset(NULL) != MODEL_BAD_ARGUMENT)
        stop(1);
    void *in[MOST], *out[MOST];
    for (int i = 0; i < model_input_count(); i++) in[i] = place(&end, model_input(i));
    for (int i = 0; i < model_output_count(); i++) out[i] = place(&end, model_output(i));

    int source = opened("inputs.bin", 1), sink = opened("outputs.bin", 5);
    while (moved(READ, source, &step, 1)) {
        if (!step) {
            if (model_reset(context)) stop(1);
            continue;
        }
        for (int i = 0; i < model_input_count(); i++) moved(READ, source, in[i], model_input(i)->bytes);
        unsigned char status = model_run(context, (const void *const *)in, out);
        moved(WRITE, sink, &status, 1);
        for (int i = 0; i < model_output_count(); i++) moved(WRITE, sink, out[i], model_output(i)->bytes);
        /* As another model would, that takes its turn in the rest of the arena. */
        memset(arena + MODEL_STATE_BYTES, POISON, MODEL_ARENA_BYTES - MODEL_STATE_BYTES);
    }
    for (int at = 0; at < GAP; at++)
        if (memory[at] != POISON || arena[MODEL_ARENA_BYTES + at] != POISON) stop(1);
    return 0;
}
