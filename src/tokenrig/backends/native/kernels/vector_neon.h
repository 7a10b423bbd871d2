// 64-bit Arm with the dot product extension. See vector.h.
#include <arm_neon.h>

#define TILE_VECTORS 4
#define TILE_TOKENS 4
#define ATTENTION_VECTORS 4

INLINE vfloat fmadd(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
INLINE vfloat larger(vfloat a, vfloat b) { return vmaxq_f32(a, b); }
INLINE vfloat smaller(vfloat a, vfloat b) { return vminq_f32(a, b); }
INLINE vint larger_int(vint a, vint b) { return vmaxq_s32(a, b); }
INLINE float largest(vfloat x) { return vmaxvq_f32(x); }
INLINE int32_t largest_int(vint x) { return vmaxvq_s32(x); }
INLINE int32_t sum_int(vint x) { return vaddvq_u32((vuint)x); }

INLINE vfloat load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE vfloat load_bf16(const void *p) { return (vfloat)vshll_n_u16(vld1_u16(p), 16); }
INLINE void store_f16(void *p, vfloat x) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

INLINE vint load_i8(const void *p) {
    uint32_t four;
    memcpy(&four, p, 4);
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
}

INLINE void store_low_bytes(void *p, vint x) {
    int16x4_t narrow = vmovn_s32(x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(narrow, narrow));
    memcpy(p, &bytes, 4);
}

// sdot takes signed weights. Those of 8 bits are made so, which needs no correction.

INLINE vint dot_begin(vint correction, int bits) { return bits == 8 ? (vint){0} : correction; }
INLINE vint dot_end(vint sum, vint correction, int bits) { return sum; }

INLINE vint dot(vint sum, vint weights, vint inputs, int bits) {
    int8x16_t w = (int8x16_t)weights;
    return vdotq_s32(sum, bits == 8 ? veorq_s8(w, vdupq_n_s8(-128)) : w, (int8x16_t)inputs);
}
