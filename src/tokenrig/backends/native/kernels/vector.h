// The vector layer: what the kernels need of an instruction set, and what is built on that.
//
// Each instruction set's header gives:
//   LANES                          floats in a vector
//   TILE_VECTORS, TILE_TOKENS      the sums of a matrix product that fit the registers
//   ATTENTION_VECTORS              likewise for attention, with six queries
//   fmadd                          a * b + c, rounded once
//   larger, smaller                give NaN if their second argument is NaN
//   load_f16, load_bf16, load_i8, store_f16, store_low_bytes
//   dot_begin, dot, dot_end        each lane sums four unsigned weights of `bits` bits times four
//                                  signed inputs. Up to 8 calls of `dot` make one exact sum, to
//                                  which `correction` is added.
#pragma once

#include <string.h>

#include "ops.h"

#if defined(ISA_AVX512)
#define LANES 16
#elif defined(ISA_AVX2)
#define LANES 8
#else
#define LANES 4
#endif

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));
typedef uint32_t vuint __attribute__((vector_size(4 * LANES)));

INLINE vfloat splat(float x) { return x - (vfloat){0}; }
INLINE vint splat_int(int32_t x) { return x + (vint){0}; }
INLINE vfloat to_float(vint x) { return __builtin_convertvector(x, vfloat); }
INLINE void store(void *p, vfloat x) { memcpy(p, &x, sizeof x); }

INLINE vfloat load(const void *p) {
    vfloat x;
    memcpy(&x, p, sizeof x);
    return x;
}

INLINE vfloat choose(vint condition, vfloat yes, vfloat no) {
    return (vfloat)((condition & (vint)yes) | (~condition & (vint)no));
}

#if defined(ISA_AVX512)
#include "vector_avx512.h"
#elif defined(ISA_AVX2)
#include "vector_avx2.h"
#elif defined(ISA_NEON)
#include "vector_neon.h"
#else
#include "vector_plain.h"
#endif

// Sums across lanes are always taken over 16 of them, so that their order is the same everywhere.
enum { SUM_LANES = 16, SUM_VECTORS = SUM_LANES / LANES };

typedef float float4 __attribute__((vector_size(16)));
typedef int32_t int4 __attribute__((vector_size(16)));

INLINE float sum_lanes(const vfloat sums[SUM_VECTORS]) {
    float4 parts[4];
    memcpy(parts, sums, sizeof parts);
    float4 x = (parts[0] + parts[2]) + (parts[1] + parts[3]);
    return (x[0] + x[2]) + (x[1] + x[3]);
}

INLINE vint lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vint)load(numbers);
}

// Added to a small float, it leaves the nearest integer in the low bits.
#define ROUNDER 12582912.0f
#define ROUNDER_BITS 0x4B400000u
#define LOWEST_EXPONENT -60.0f

// Within about 2 ulp. The lower bound keeps products with the result from becoming subnormal.
INLINE vfloat exponential(vfloat x) {
    x = smaller(splat(80), larger(splat(LOWEST_EXPONENT), x));
    vfloat shifted = fmadd(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
    vfloat r = fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), x));
    vfloat p = fmadd(r, splat(1.0f / 720), splat(1.0f / 120));
    p = fmadd(fmadd(fmadd(p, r, splat(1.0f / 24)), r, splat(1.0f / 6)), r, splat(0.5f));
    p = fmadd(fmadd(p, r, splat(1)), r, splat(1));
    return p * (vfloat)(((vuint)shifted + 127) << 23);
}

// What an RMS norm multiplies by. `count` is a multiple of 16.
INLINE float inverse_rms(const float *x, int count, float epsilon) {
    vfloat sums[SUM_VECTORS] = {0};
    for (int i = 0; i < count; i += SUM_LANES) {
        UNROLL for (int v = 0; v < SUM_VECTORS; v++) {
            vfloat value = load(x + i + v * LANES);
            sums[v] = fmadd(value, value, sums[v]);
        }
    }
    return 1 / __builtin_sqrtf(sum_lanes(sums) / count + epsilon);
}

enum { GROUP_VECTORS = GROUP / LANES };

INLINE void quantize(const vfloat x[GROUP_VECTORS], QuantizedGroup *out) {
    // Compared as integers, NaN is the largest magnitude. So it reaches the scale, and the logits.
    vint most = (vint)splat(1e-30f);
    UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
        most = larger_int(most, (vint)x[v] & 0x7FFFFFFF);
    }
    float peak = ((vfloat)splat_int(largest_int(most)))[0], inverse = 127 / peak;
    // The two halves' sums share a lane, 16 bits each.
    vuint sums = {0};
    UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
        vuint rounded = (vuint)(x[v] * inverse + ROUNDER) - ROUNDER_BITS;
        store_low_bytes(out->values + v * LANES, (vint)rounded);
        sums += v < GROUP_VECTORS / 2 ? rounded : rounded << 16;
    }
    uint32_t both = sum_int((vint)sums);
    int first = (int16_t)both, all = first + (int16_t)((both - first) >> 16);
    out->scale = peak * (1.0f / 127);
    out->scaled_sum = out->scale * all;
    out->correction = -128 * all;
    out->first_half_correction = -128 * first;
}

// Writes the group of a row that starts at `column`, in each form that `out` has.
INLINE void write_group(const Activations *out, int row, int column, const vfloat *x) {
    if (out->groups) quantize(x, row_groups(out, row) + column / GROUP);
    if (!out->values) return;
    float *values = row_values(out, row) + column;
    UNROLL for (int v = 0; v < GROUP_VECTORS; v++) store(values + v * LANES, x[v]);
}
