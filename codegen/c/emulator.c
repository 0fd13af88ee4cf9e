/* The GPU emulator, which also detects data races.
 *
 * Each thread of a block has a stack of its own, and runs from one barrier to the next in turn.
 * That is only one of the orders that a GPU may choose. So each word of shared memory remembers who
 * touched it since the last barrier, and any access whose outcome depends on the order is a fault.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE /* its longjmp refuses to change stacks */
#include "emulator.h"

#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { STACK_BYTES = 256 << 10, WORD_BYTES = 4, FINISHED = -1, FAULTED = -2 };

/* A phase lasts from one barrier to the next. They are numbered across blocks and launches. */
typedef struct {
    uint64_t written_in, read_in;
    int32_t writer, first_reader;
} history;

struct tw_emulator {
    tw_hooks hooks;
    tw_thread *function;
    const uint64_t *parameters;
    int32_t block, thread, started, stopped_at;
    uint64_t phase, first_phase; /* the current one, and the first of this block */
    char fault[256];
    jmp_buf scheduler, threads[TW_BLOCK_THREADS];
    history words[TW_BLOCK_BYTES / WORD_BYTES];
    _Alignas(64) char memory[TW_BLOCK_BYTES];
    _Alignas(64) char stacks[TW_BLOCK_THREADS][STACK_BYTES];
};

static void stop_at(tw_hooks *hooks, int32_t where) {
    tw_emulator *e = (tw_emulator *)hooks;
    e->stopped_at = where;
    if (!_setjmp(e->threads[e->thread])) _longjmp(e->scheduler, 1);
}

static _Noreturn void fail(tw_emulator *e, const char *format, ...) {
    va_list values;
    va_start(values, format);
    int used = sprintf(e->fault, "thread %d of block %d ", e->thread, e->block);
    vsnprintf(e->fault + used, sizeof e->fault - used, format, values);
    va_end(values);
    e->stopped_at = FAULTED;
    _longjmp(e->scheduler, 1);
}

static inline void check(tw_emulator *e, int writing, const char *address, int32_t bytes,
                         const char *buffer, int64_t size, const char *name) {
    const char *verb = writing ? "writes" : "reads";
    int64_t offset = (int64_t)((uintptr_t)address - (uintptr_t)buffer);
    if (offset < 0 || offset + bytes > size)
        fail(e, "%s out of bounds: byte %" PRId64 " of %s, which has %" PRId64, verb, offset, name,
             size);
    if ((uintptr_t)address & (bytes - 1))
        fail(e, "%s %d misaligned bytes from byte %" PRId64 " of %s", verb, bytes, offset, name);
    uintptr_t first = (uintptr_t)address - (uintptr_t)e->memory;
    if (first >= TW_BLOCK_BYTES) return;

    for (uintptr_t at = first; at < first + bytes; at += WORD_BYTES) {
        history *word = &e->words[at / WORD_BYTES];
        if (word->written_in == e->phase && word->writer != e->thread)
            fail(e, "%s what thread %d wrote, with no barrier between", verb, word->writer);
        if (writing) {
            /* Later threads have yet to run, so if any other has read it, the first one has. */
            if (word->read_in == e->phase && word->first_reader != e->thread)
                fail(e, "writes what thread %d read, with no barrier between", word->first_reader);
            word->written_in = e->phase;
            word->writer = e->thread;
        } else if (word->written_in < e->first_phase) {
            fail(e, "reads shared memory that no thread has written before a barrier");
        } else if (word->read_in != e->phase) {
            word->read_in = e->phase;
            word->first_reader = e->thread;
        }
    }
}

static void on_read(tw_hooks *hooks, const char *address, int32_t bytes, const char *buffer,
                    int64_t size, const char *name) {
    check((tw_emulator *)hooks, 0, address, bytes, buffer, size, name);
}

static void on_write(tw_hooks *hooks, const char *address, int32_t bytes, const char *buffer,
                     int64_t size, const char *name) {
    check((tw_emulator *)hooks, 1, address, bytes, buffer, size, name);
}

/* The body of an emulated thread. Its pointer comes in halves, as makecontext passes only ints. */
static void live(unsigned high, unsigned low) {
    tw_emulator *e = (tw_emulator *)(uintptr_t)((uint64_t)high << 32 | low);
    for (;;) {
        e->function(&e->hooks, e->parameters, e->block, e->thread, e->memory);
        stop_at(&e->hooks, FINISHED);
    }
}

/* Runs the current thread until it stops. Only its start needs setcontext, a system call. */
static void resume(tw_emulator *e) {
    if (_setjmp(e->scheduler)) return;
    if (e->thread < e->started) _longjmp(e->threads[e->thread], 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = e->stacks[e->started++], .ss_size = STACK_BYTES};
    uint64_t self = (uintptr_t)e;
    makecontext(&context, (void (*)(void))live, 2, (unsigned)(self >> 32), (unsigned)self);
    setcontext(&context);
}

static int run_block(tw_emulator *e, int32_t threads) {
    e->first_phase = e->phase + 1;
    for (int32_t barrier = 0; barrier != FINISHED;) {
        e->phase++;
        for (e->thread = 0; e->thread < threads; e->thread++) {
            resume(e);
            if (e->stopped_at == FAULTED) return 0;
            if (e->thread && e->stopped_at != barrier) {
                sprintf(e->fault, "threads 0 and %d of block %d do not meet at the same barrier",
                        e->thread, e->block);
                return 0;
            }
            barrier = e->stopped_at;
        }
    }
    return 1;
}

const char *tw_emulate(tw_emulator *e, tw_thread *function, const uint64_t *parameters,
                       int32_t blocks, int32_t threads) {
    if (blocks < 1 || threads < 1 || threads > TW_BLOCK_THREADS)
        return "the launch has no block, no thread, or more threads than a block can have";
    e->function = function;
    e->parameters = parameters;
    for (e->block = 0; e->block < blocks; e->block++) {
        if (run_block(e, threads)) continue;
        e->started = 0; /* the threads are in the middle of the kernel */
        return e->fault;
    }
    return NULL;
}

tw_emulator *tw_emulator_create(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    tw_emulator *e = mmap(NULL, sizeof *e, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (e == MAP_FAILED) return NULL;
    madvise(e, sizeof *e, MADV_NOHUGEPAGE); /* most of each stack is never touched */
    e->hooks = (tw_hooks){on_read, on_write, stop_at};
    return e;
}

void tw_emulator_destroy(tw_emulator *e) {
    if (e) munmap(e, sizeof *e);
}
