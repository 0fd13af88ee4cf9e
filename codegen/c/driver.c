/* A real device, through libcuda.so.1. The library works in the primary context of the first
 * visible GPU, as the CUDA runtime does, and leaves the caller's current context as it was. Its
 * users share the kernels and the weights; each has a stream and working memory of its own.
 */
#define _GNU_SOURCE
#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "device.h"

static struct {
#define DECLARE(name, ...) unsigned (*name)(__VA_ARGS__);
    TW_DRIVER_FUNCTIONS(DECLARE)
} driver;

typedef struct {
    tw_module module;
    tw_entry entry;
} loaded;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t process; /* that started the driver, which a child of fork cannot use */
static struct {
    int users, gpu;
    tw_context context;
    loaded *kernels;
    tw_address weights;
} common;

struct tw_device {
    const tw_program *program;
    int status, is_user, is_current;
    tw_stream stream;
    tw_address memory;
    tw_event *events; /* one before each launch and one after the last, once there is a profile */
    double *seconds;
    int32_t launched;
};

static _Thread_local char failure[512];

const char *tw_device_failure(void) { return *failure ? failure : "The NVIDIA driver failed."; }

static const char NO_FORK[] = "CUDA does not work in a child of fork once the parent has used it. "
                              "Load models only in the children, or start them as new programs.";

static void note(tw_device *device, const char *name, unsigned result) {
    if (!result || device->status) return;
    const char *text = NULL;
    driver.cuGetErrorString(result, &text);
    const char *remedy = "See what `nvidia-smi` says, update the driver if it is older than the "
                         "GPU needs, and start the program again.";
    snprintf(failure, sizeof failure, "The NVIDIA driver failed in %s: %s (error %u). %s", name,
             text ? text : "unknown error", result,
             result == TW_CU_NOT_INITIALIZED ? NO_FORK : remedy);
    device->status = result == TW_CU_OUT_OF_MEMORY  ? TW_NO_MEMORY
                     : result == TW_CU_STUB_LIBRARY ? TW_NO_DRIVER
                     : result == TW_CU_NO_DEVICE    ? TW_NO_DEVICE
                                                    : TW_DEVICE_ERROR;
}

#define CALL(name, ...) (device->status ? (void)0 : note(device, #name, driver.name(__VA_ARGS__)))

static int forked(tw_device *device) {
    if (!process || process == getpid()) return 0;
    snprintf(failure, sizeof failure, "%s", NO_FORK);
    return device->status = TW_DEVICE_ERROR;
}

static void enter(tw_device *device) {
    CALL(cuCtxPushCurrent_v2, common.context);
    device->is_current = !device->status;
}

static void leave(tw_device *device) {
    tw_context context;
    if (device->is_current) note(device, "cuCtxPopCurrent", driver.cuCtxPopCurrent_v2(&context));
    device->is_current = 0;
}

/* Loads the driver and opens the first GPU. The driver has threads, so it is never unloaded. */
static void find_gpu(tw_device *device) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define LOOK_UP(name, ...) \
    if (!library || !(driver.name = dlsym(library, #name))) device->status = TW_NO_DRIVER;
    TW_DRIVER_FUNCTIONS(LOOK_UP)
    int major = 0, minor = 0;
    CALL(cuInit, 0);
    if (!device->status) process = getpid();
    CALL(cuDeviceGet, &common.gpu, 0);
    CALL(cuDeviceGetAttribute, &major, TW_CU_CAPABILITY_MAJOR, common.gpu);
    CALL(cuDeviceGetAttribute, &minor, TW_CU_CAPABILITY_MINOR, common.gpu);
    if (!device->status && 10 * major + minor < device->program->capability)
        device->status = TW_OLD_DEVICE;
    CALL(cuDevicePrimaryCtxRetain, &common.context, common.gpu);
}

static void load(tw_device *device) {
    const tw_program *program = device->program;
    common.kernels = calloc(program->kernel_count, sizeof *common.kernels);
    if (!common.kernels) device->status = TW_NO_MEMORY;
    for (int i = 0; i < program->kernel_count && !device->status; i++) {
        loaded *own = &common.kernels[i];
        CALL(cuModuleLoadData, &own->module, program->kernels[i].code);
        CALL(cuModuleGetFunction, &own->entry, own->module, program->kernels[i].name);
    }
    CALL(cuMemAlloc_v2, &common.weights, program->weight_bytes);
    CALL(cuMemcpyHtoDAsync_v2, common.weights, program->weights, program->weight_bytes,
         device->stream);
    CALL(cuStreamSynchronize, device->stream); /* other streams will read them */
}

static void unload(const tw_program *program) {
    for (int i = 0; common.kernels && i < program->kernel_count; i++)
        if (common.kernels[i].module) driver.cuModuleUnload(common.kernels[i].module);
    if (common.weights) driver.cuMemFree_v2(common.weights);
}

/* Frees all that can be freed, whatever errors the driver reports. The mutex must be held. */
static void release(tw_device *device) {
    if (!device->is_user) return;
    int last = !--common.users;
    device->status = device->is_user = 0;
    enter(device);
    if (device->is_current) {
        for (int i = 0; device->events && i <= device->program->launch_count; i++)
            if (device->events[i]) driver.cuEventDestroy_v2(device->events[i]);
        if (device->memory) driver.cuMemFree_v2(device->memory);
        if (device->stream) driver.cuStreamDestroy_v2(device->stream);
        if (last) unload(device->program);
    }
    leave(device);
    if (!last) return;
    driver.cuDevicePrimaryCtxRelease_v2(common.gpu);
    free(common.kernels);
    common.kernels = NULL;
    common.weights = 0;
}

int tw_device_open(const tw_program *program, tw_device **result, uint64_t *weights,
                   uint64_t *memory) {
    tw_device *device = *result = calloc(1, sizeof *device);
    if (!device) return TW_NO_MEMORY;
    device->program = program;
    if (forked(device)) return device->status;

    pthread_mutex_lock(&mutex);
    if (!common.users) find_gpu(device);
    device->is_user = !device->status;
    common.users += device->is_user;
    enter(device);
    CALL(cuStreamCreate, &device->stream, TW_CU_STREAM_NON_BLOCKING);
    if (!device->status && common.users == 1) load(device);
    CALL(cuMemAlloc_v2, &device->memory, program->memory_bytes);
    leave(device);
    *weights = common.weights;
    *memory = device->memory;
    int status = device->status;
    if (status) release(device); /* before another thread can find things half loaded */
    pthread_mutex_unlock(&mutex);
    return status;
}

void tw_device_close(tw_device *device) {
    if (!device) return;
    if (device->is_user && !forked(device)) {
        pthread_mutex_lock(&mutex);
        release(device);
        pthread_mutex_unlock(&mutex);
    }
    free(device->events);
    free(device);
}

void tw_device_begin(tw_device *device, double *seconds) {
    int32_t count = device->program->launch_count + 1;
    device->status = device->launched = 0;
    device->seconds = seconds;
    if (forked(device)) return;
    enter(device);
    if (!seconds || device->status) return;
    if (!device->events && !(device->events = calloc(count, sizeof *device->events)))
        device->status = TW_NO_MEMORY;
    for (int i = 0; i < count && !device->status; i++)
        if (!device->events[i]) CALL(cuEventCreate, &device->events[i], 0);
}

void tw_device_upload(tw_device *device, uint64_t to, const void *from, size_t bytes) {
    CALL(cuMemcpyHtoDAsync_v2, to, from, bytes, device->stream);
}

void tw_device_launch(tw_device *device, const tw_launch *launch, uint64_t *parameters) {
    size_t bytes = launch->parameters * sizeof *parameters;
    void *extra[] = {(void *)TW_CU_PARAMETER_BUFFER, parameters, (void *)TW_CU_PARAMETER_BYTES,
                     &bytes, NULL};
    if (device->seconds && !device->launched) CALL(cuEventRecord, device->events[0], device->stream);
    CALL(cuLaunchKernel, common.kernels[launch->kernel].entry, launch->blocks, 1, 1,
         launch->threads, 1, 1, 0, device->stream, NULL, extra);
    device->launched++;
    if (device->seconds) CALL(cuEventRecord, device->events[device->launched], device->stream);
}

void tw_device_download(tw_device *device, void *to, uint64_t from, size_t bytes) {
    CALL(cuMemcpyDtoHAsync_v2, to, from, bytes, device->stream);
}

int tw_device_finish(tw_device *device) {
    /* Also after a failure, since earlier copies may still be using the caller's buffers. */
    if (device->is_current)
        note(device, "cuStreamSynchronize", driver.cuStreamSynchronize(device->stream));
    for (int i = 0; device->seconds && i < device->launched; i++) {
        float milliseconds = 0;
        CALL(cuEventElapsedTime, &milliseconds, device->events[i], device->events[i + 1]);
        device->seconds[i] = milliseconds * 1e-3;
    }
    leave(device);
    return device->status;
}
