/* Puts a model's memory in huge pages, where the system has them.
 *
 * The second-level cache is indexed by physical address. Small pages are scattered at random, so
 * they crowd some of its sets, and differently in each process. They also miss the TLB every 4 KiB
 * of a stream of weights. All of this is advice: if the system declines it, the pages stay small.
 */
#ifndef TW_PAGES_H
#define TW_PAGES_H

#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* of Linux 6.1, which older headers lack */
#endif

/* The tuner's workers allocate by the same numbers, in measure/timing/pages.py. */
#define TW_HUGE_PAGE ((size_t)2 << 20)
#define TW_LEAST_FOR_HUGE_PAGES (TW_HUGE_PAGE / 4)

static size_t tw_whole_pages(size_t bytes) { return (bytes + TW_HUGE_PAGE - 1) & -TW_HUGE_PAGE; }

/* The size of the mapping that holds `bytes`. It has a page to spare for aligning its start. */
static size_t tw_mapped_bytes(size_t bytes) {
    return bytes < TW_LEAST_FOR_HUGE_PAGES ? bytes + 1 : tw_whole_pages(bytes) + TW_HUGE_PAGE;
}

typedef struct {
    char *start; /* NULL if there was not enough memory */
    void *mapping;
    size_t mapped_bytes;
} tw_memory;

/* Allocates fresh pages. Those of malloc may have been in use, and then stay small. */
static tw_memory tw_allocate(size_t bytes) {
    size_t mapped = tw_mapped_bytes(bytes);
    char *mapping = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return (tw_memory){0};
    if (bytes < TW_LEAST_FOR_HUGE_PAGES) return (tw_memory){mapping, mapping, mapped};
    char *start = (char *)tw_whole_pages((uintptr_t)mapping);
    madvise(start, tw_whole_pages(bytes), MADV_HUGEPAGE);
    return (tw_memory){start, mapping, mapped};
}

/* Allocates memory of which a context may use only a little, such as a cache of keys. Its pages stay
 * small, so that only what is touched costs anything. */
static tw_memory tw_allocate_sparse(size_t bytes) {
    char *mapping = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return (tw_memory){0};
    madvise(mapping, bytes, MADV_NOHUGEPAGE);
    return (tw_memory){mapping, mapping, bytes + 1};
}

static void tw_free(tw_memory memory) {
    if (memory.start) munmap(memory.mapping, memory.mapped_bytes);
}

/* Moves the whole huge pages within a part of the library's file into huge pages of the page cache.
 * They stay the file's pages, so processes that load one library still share them. */
static void tw_collapse(const char *start, size_t bytes) {
    uintptr_t first = tw_whole_pages((uintptr_t)start);
    uintptr_t end = ((uintptr_t)start + bytes) & -TW_HUGE_PAGE;
    if (first >= end) return;
    madvise((void *)first, end - first, MADV_HUGEPAGE); /* for what is not read yet */
    madvise((void *)first, end - first, MADV_COLLAPSE);
}

#endif
