// AVX2 with FMA and F16C, and AVX-VNNI if it is switched on. See vector.h.
#include <immintrin.h>

#define TILE_VECTORS 2
#define TILE_TOKENS 4
#define ATTENTION_VECTORS 2

INLINE vfloat fmadd(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vfloat larger(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
INLINE vfloat smaller(vfloat a, vfloat b) { return _mm256_min_ps(a, b); }
INLINE vint larger_int(vint a, vint b) { return (vint)_mm256_max_epi32((__m256i)a, (__m256i)b); }

// Each lane's partner at a distance of 4, 2 or 1.
INLINE vfloat partners(vfloat x, int distance) {
    if (distance == 4) return _mm256_permute2f128_ps(x, x, 1);
    return distance == 2 ? _mm256_permute_ps(x, 0x4E) : _mm256_permute_ps(x, 0xB1);
}

INLINE float largest(vfloat x) {
    UNROLL for (int distance = 4; distance; distance /= 2) x = larger(x, partners(x, distance));
    return x[0];
}

INLINE int32_t largest_int(vint x) {
    UNROLL for (int distance = 4; distance; distance /= 2) {
        x = larger_int(x, (vint)partners((vfloat)x, distance));
    }
    return x[0];
}

INLINE int32_t sum_int(vint x) {
    vuint sums = (vuint)x;
    UNROLL for (int distance = 4; distance; distance /= 2) {
        sums += (vuint)partners((vfloat)sums, distance);
    }
    return sums[0];
}

INLINE vfloat load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vint load_i8(const void *p) { return (vint)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)); }

INLINE vfloat load_bf16(const void *p) {
    return (vfloat)((vuint)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)) << 16);
}

INLINE void store_f16(void *p, vfloat x) { _mm_storeu_si128(p, _mm256_cvtps_ph(x, 0)); }

INLINE void store_low_bytes(void *p, vint x) {
    __m256i bytes = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
    __m128i high = _mm256_extracti128_si256(bytes, 1);
    _mm_storel_epi64(p, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), high));
}

#ifdef __AVXVNNI__

INLINE vint dot_begin(vint correction, int bits) { return correction; }
INLINE vint dot_end(vint sum, vint correction, int bits) { return sum; }

INLINE vint dot(vint sum, vint weights, vint inputs, int bits) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
    return sum;
}

#else

// vpmaddubsw adds two products in 16 bits, and saturates. With 4-bit weights, all 8 steps fit in
// those 16 bits. With 8-bit weights not even one does, so they are made signed, which needs no
// correction, and their signs are moved to the inputs.

INLINE vint add_pairs(__m256i x) { return (vint)_mm256_madd_epi16(x, _mm256_set1_epi16(1)); }
INLINE vint dot_begin(vint correction, int bits) { return (vint){0}; }

INLINE vint dot_end(vint sum, vint correction, int bits) {
    return bits == 8 ? sum : (bits == 4 ? add_pairs((__m256i)sum) : sum) + correction;
}

INLINE vint dot(vint sum, vint weights, vint inputs, int bits) {
    __m256i w = (__m256i)weights, x = (__m256i)inputs;
    if (bits == 8) {
        w = _mm256_xor_si256(w, _mm256_set1_epi8(-128));
        x = _mm256_sign_epi8(x, w);
        w = _mm256_abs_epi8(w);
    }
    __m256i pairs = _mm256_maddubs_epi16(w, x);
    sum = bits == 4 ? (vint)_mm256_add_epi16((__m256i)sum, pairs) : sum + add_pairs(pairs);
    // Keeps the compiler from regrouping the additions, which would spill their terms.
    __asm__("" : "+x"(sum));
    return sum;
}

#endif
