// Stands in for the compiler's header, so that the AVX-512 kernels run on any CPU, through SIMDe.
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

// What Debian 12's SIMDe lacks.

typedef int8_t sixteen_bytes __attribute__((vector_size(16)));
typedef uint16_t sixteen_halves __attribute__((vector_size(32)));
typedef union {
    __m512 whole;
    __m256 parts[2];
} float_parts;
typedef union {
    __m256i whole;
    __m128i parts[2];
} half_parts;

#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_fmadd_ps
#undef _mm512_reduce_max_ps
#undef _mm512_reduce_max_epi32

#define _mm512_cvtepi8_epi32(x) __builtin_convertvector((sixteen_bytes)(x), vint)
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector((sixteen_halves)(x), vint)
#define _mm512_cvtepi32_epi8(x) (__m128i) __builtin_convertvector((vint)(x), sixteen_bytes)

static __m512 _mm512_cvtph_ps(__m256i x) {
    half_parts in = {x};
    return (float_parts){.parts = {_mm256_cvtph_ps(in.parts[0]), _mm256_cvtph_ps(in.parts[1])}}
        .whole;
}

static __m256i _mm512_cvtps_ph(__m512 x, int rounding) {
    float_parts in = {x};
    return (half_parts){.parts = {_mm256_cvtps_ph(in.parts[0], 0), _mm256_cvtps_ph(in.parts[1], 0)}}
        .whole;
}

// SIMDe's rounds twice.
static __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    for (int i = 0; i < 16; i++)
        c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
}

static float _mm512_reduce_max_ps(__m512 x) {
    for (int i = 1; i < 16; i++)
        x[0] = x[i] > x[0] ? x[i] : x[0];
    return x[0];
}

static int _mm512_reduce_max_epi32(__m512i x) {
    vint lanes = (vint)x;
    for (int i = 1; i < 16; i++)
        lanes[0] = max_int(lanes[0], lanes[i]);
    return lanes[0];
}
