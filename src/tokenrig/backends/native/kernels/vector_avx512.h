// AVX-512 with VNNI. See vector.h.
#include <immintrin.h>

#define TILE_VECTORS 2
#define TILE_TOKENS 6
#define ATTENTION_VECTORS 4

INLINE vfloat fmadd(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vfloat larger(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
INLINE vfloat smaller(vfloat a, vfloat b) { return _mm512_min_ps(a, b); }
INLINE vint larger_int(vint a, vint b) { return (vint)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE float largest(vfloat x) { return _mm512_reduce_max_ps(x); }
INLINE int32_t largest_int(vint x) { return _mm512_reduce_max_epi32((__m512i)x); }

INLINE int32_t sum_int(vint x) {
    __m256i low = _mm512_castsi512_si256((__m512i)x);
    __m256i eight = _mm256_add_epi32(low, _mm512_extracti64x4_epi64((__m512i)x, 1));
    __m128i four = _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
    four = _mm_add_epi32(four, _mm_shuffle_epi32(four, 0x4E));
    return _mm_cvtsi128_si32(_mm_add_epi32(four, _mm_shuffle_epi32(four, 0xB1)));
}

INLINE vfloat load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vint load_i8(const void *p) { return (vint)_mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }

INLINE vfloat load_bf16(const void *p) {
    return (vfloat)((vuint)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)) << 16);
}

INLINE void store_f16(void *p, vfloat x) { _mm256_storeu_si256(p, _mm512_cvtps_ph(x, 0)); }

INLINE void store_low_bytes(void *p, vint x) {
    _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)x));
}

INLINE vint dot_begin(vint correction, int bits) { return correction; }
INLINE vint dot_end(vint sum, vint correction, int bits) { return sum; }

INLINE vint dot(vint sum, vint weights, vint inputs, int bits) {
#ifdef __AVX512VNNI__
    // Given the intrinsic, GCC 12 copies every sum to another register and back.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
#else
    return (vint)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
#endif
}
