// The only file that is compiled once, with no instruction-set flags: it must run on any CPU.

// Returns how many of the instruction sets portable, avx2 and avx512, in that order, this CPU can run.
__attribute__((visibility("default"))) int count_instruction_sets(void) {
#ifdef __x86_64__
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                     __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
        return avx512 ? 3 : 2;
    }
#endif
    return 1;
}
