/* Implements device.h without a GPU: memory is the host's, and kernels run in the emulator. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "device.h"
#include "emulator.h"

enum { ALIGNMENT = 256, POISON = 0xFF };

struct tw_device {
    const tw_program *program;
    tw_emulator *emulator;
    void *memory;
    double *seconds;
    int status;
};

static _Thread_local char failure[512];

const char *tw_device_failure(void) { return *failure ? failure : "An emulated kernel failed."; }

int tw_device_open(const tw_program *program, tw_device **result, uint64_t *weights,
                   uint64_t *memory) {
    tw_device *device = *result = calloc(1, sizeof *device);
    if (!device) return TW_NO_MEMORY;
    device->program = program;
    device->emulator = tw_emulator_create();
    if (!device->emulator || posix_memalign(&device->memory, ALIGNMENT, program->memory_bytes))
        return TW_NO_MEMORY;
    memset(device->memory, POISON, program->memory_bytes);
    *weights = (uintptr_t)program->weights;
    *memory = (uintptr_t)device->memory;
    return TW_OK;
}

void tw_device_close(tw_device *device) {
    if (!device) return;
    tw_emulator_destroy(device->emulator);
    free(device->memory);
    free(device);
}

void tw_device_begin(tw_device *device, double *seconds) {
    device->status = TW_OK;
    device->seconds = seconds;
}

void tw_device_upload(tw_device *device, uint64_t to, const void *from, size_t bytes) {
    if (!device->status) memcpy((void *)(uintptr_t)to, from, bytes);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void tw_device_launch(tw_device *device, const tw_launch *launch, uint64_t *parameters) {
    if (device->status) return;
    const tw_kernel *kernel = &device->program->kernels[launch->kernel];
    double start = now();
    const char *fault = tw_emulate(device->emulator, (tw_thread *)kernel->code, parameters,
                                   launch->blocks, launch->threads);
    if (device->seconds) *device->seconds++ = now() - start;
    if (!fault) return;
    device->status = TW_DEVICE_ERROR;
    snprintf(failure, sizeof failure,
             "In the emulated kernel %s, %s. It would be wrong on a GPU too: please report this.",
             kernel->name, fault);
}

void tw_device_download(tw_device *device, void *to, uint64_t from, size_t bytes) {
    if (!device->status) memcpy(to, (const void *)(uintptr_t)from, bytes);
}

int tw_device_finish(tw_device *device) { return device->status; }
