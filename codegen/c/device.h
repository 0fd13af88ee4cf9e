/* A compiled model's interface to a GPU. driver.c and emulated.c each implement it. */
#ifndef TW_DEVICE_H
#define TW_DEVICE_H

#include <stddef.h>
#include <stdint.h>

/* Status codes, with the same values as those in the model's public header. */
enum { TW_OK, TW_NO_MEMORY = 3, TW_NO_DRIVER = 6, TW_NO_DEVICE, TW_OLD_DEVICE, TW_DEVICE_ERROR };

typedef struct {
    const char *name;
    const void *code; /* PTX, or the function of an emulated thread */
} tw_kernel;

typedef struct {
    int32_t kernel, blocks, threads, first_parameter, parameters;
} tw_launch;

/* A model's kernels, weights and memory needs. Each library has one. */
typedef struct {
    const tw_kernel *kernels;
    int32_t kernel_count, launch_count, capability;
    const char *weights;
    size_t weight_bytes, memory_bytes;
} tw_program;

typedef struct tw_device tw_device;

/* Gives the device addresses of the weights, and of working memory for this user alone. */
int tw_device_open(const tw_program *, tw_device **, uint64_t *weights, uint64_t *memory);
void tw_device_close(tw_device *);

/* The calls between begin and finish take effect in order, at the latest when that returns. After
 * one has failed, the rest do nothing, and finish gives the failure. `seconds`, unless it is NULL,
 * receives the time of each launch. */
void tw_device_begin(tw_device *, double *seconds);
void tw_device_upload(tw_device *, uint64_t to, const void *from, size_t bytes);
void tw_device_launch(tw_device *, const tw_launch *, uint64_t *parameters);
void tw_device_download(tw_device *, void *to, uint64_t from, size_t bytes);
int tw_device_finish(tw_device *);

/* Cause and remedy of this thread's last TW_DEVICE_ERROR. */
const char *tw_device_failure(void);

#endif
