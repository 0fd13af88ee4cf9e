/* How many threads this process can keep running. codegen/targets/cores.py follows the same rules. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TW_PATH = 4096 };

/* The number at a position in a file's first line. It is 0 for "max", or if there is no file. */
static double tw_number_in(const char *folder, const char *name, int position) {
    char text[2 * TW_PATH + 64];
    snprintf(text, sizeof text, "%s/%s", folder, name);
    FILE *file = fopen(text, "re");
    if (!file) return 0;
    const char *word = fgets(text, sizeof text, file);
    fclose(file);
    if (word && position) word = strchr(word, ' ');
    return word ? strtod(word, NULL) : 0; /* strtol and scanf can need glibc 2.38 */
}

/* Lowers `cores` to the quota of a control group, and to that of each group above it. A container
 * may see its own group at the mount point, under a path that does not exist there. */
static int tw_within_quotas(int cores, const char *root, char *group, int unified) {
    for (;;) {
        char folder[2 * TW_PATH];
        snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s%s", root, unified ? "" : "/cpu", group);
        double quota = tw_number_in(folder, unified ? "cpu.max" : "cpu.cfs_quota_us", 0);
        double period = unified ? tw_number_in(folder, "cpu.max", 1)
                                : tw_number_in(folder, "cpu.cfs_period_us", 0);
        if (quota > 0 && quota < cores * period) cores = quota > period ? quota / period : 1;
        char *last = strrchr(group, '/');
        if (!last) return cores;
        *last = 0;
    }
}

/* Lowers `cores` to the CPU quota, rounded down. `root` is "", or a folder that stands for "/". */
static int tw_within_cpu_quota(int cores, const char *root) {
    char line[TW_PATH];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *file = fopen(line, "re");
    if (!file) return cores;
    while (fgets(line, sizeof line, file)) { /* number:controller,controller:/group */
        line[strcspn(line, "\n")] = 0;
        char *controllers = strchr(line, ':');
        char *end = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!end) continue;
        *controllers = *end = ',';
        const char *cpu = strstr(controllers, ",cpu,");
        int unified = end == controllers + 1;
        if (unified || (cpu && cpu < end)) cores = tw_within_quotas(cores, root, end + 1, unified);
    }
    fclose(file);
    return cores;
}

static int tw_usable_cores(void) {
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                     : sysconf(_SC_NPROCESSORS_ONLN);
    return cores > 1 ? tw_within_cpu_quota(cores, "") : 1;
}
