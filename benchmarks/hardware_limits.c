// What one thread of this machine can do at best. native_steps.py runs it on several at once.

#include <stdint.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

typedef int64_t line __attribute__((vector_size(64)));

// Reads `streams` parts side by side, since some CPUs read several faster than one.
int64_t read_memory(const line *data, int64_t lines, int streams) {
    line sum = {0};
    int64_t each = lines / streams;
    for (int64_t i = 0; i < each; i++) {
        for (int s = 0; s < streams; s++) {
            __builtin_prefetch(data + s * each + i + 64, 0, 2);
            sum ^= data[s * each + i];
        }
    }
    return sum[0] ^ sum[1] ^ sum[2] ^ sum[3] ^ sum[4] ^ sum[5] ^ sum[6] ^ sum[7];
}

// Does nothing but products of bytes, and returns how many. 0 on a CPU without AVX-512 VNNI.
int64_t multiply_bytes(int64_t rounds) {
#ifdef __AVX512VNNI__
    __m512i sums[12] = {0}, x = _mm512_set1_epi8(3);
    for (int64_t i = 0; i < rounds; i++) {
#pragma GCC unroll 12
        for (int s = 0; s < 12; s++)
            __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sums[s]) : "v"(x));
    }
    return rounds * 12 * 64;
#else
    return 0 * rounds;
#endif
}
