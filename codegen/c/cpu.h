/* Checks the CPU's features. __builtin_cpu_supports cannot be used: older compilers lack some of
 * the names, and zig's always says no.
 */
#include <stdint.h>

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

enum { TW_BASIC, TW_EXTENDED_B, TW_EXTENDED_C, TW_LATER, TW_SAVED_STATE, TW_HWCAP, TW_WORDS };

static int tw_cpu_has(const uint32_t needed[TW_WORDS]) {
    uint32_t has[TW_WORDS] = {0};
#if defined(__x86_64__)
    uint32_t a, b, c, d;
    __get_cpuid(1, &a, &b, &has[TW_BASIC], &d);
    __get_cpuid_count(7, 0, &a, &has[TW_EXTENDED_B], &has[TW_EXTENDED_C], &d);
    if (needed[TW_LATER]) __get_cpuid_count(7, 1, &has[TW_LATER], &b, &c, &d);
    if (has[TW_BASIC] & bit_OSXSAVE)
        __asm__ volatile("xgetbv" : "=a"(has[TW_SAVED_STATE]), "=d"(d) : "c"(0));
#else
    has[TW_HWCAP] = getauxval(AT_HWCAP);
#endif
    for (int word = 0; word < TW_WORDS; word++)
        if (needed[word] & ~has[word]) return 0;
    return 1;
}
