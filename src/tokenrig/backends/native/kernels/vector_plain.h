// For any little-endian CPU, and the reference for the others. See vector.h.

#define TILE_VECTORS 4
#define TILE_TOKENS 2
#define ATTENTION_VECTORS 2

typedef int16_t vshort __attribute__((vector_size(16)));
typedef uint16_t vushort __attribute__((vector_size(16)));
typedef uint16_t four_halves __attribute__((vector_size(8)));
typedef int8_t four_bytes __attribute__((vector_size(4)));

INLINE vfloat fmadd(vfloat a, vfloat b, vfloat c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMAF)
    UNROLL for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    // Emulating one rounding would be many times slower. Such a CPU has results of its own.
    return a * b + c;
#endif
}

INLINE vfloat larger(vfloat a, vfloat b) { return choose(a > b, a, b); }
INLINE vfloat smaller(vfloat a, vfloat b) { return choose(a < b, a, b); }
INLINE vint larger_int(vint a, vint b) { return (vint)choose(a > b, (vfloat)a, (vfloat)b); }
INLINE int32_t largest_int(vint x) { return max_int(max_int(x[0], x[1]), max_int(x[2], x[3])); }
INLINE int32_t sum_int(vint x) { return (uint32_t)x[0] + x[1] + x[2] + x[3]; }

INLINE float largest(vfloat x) {
    x = larger(x, (vfloat){x[2], x[3], x[0], x[1]});
    return x[0] > x[1] ? x[0] : x[1];
}

INLINE vuint load_u16(const void *p) {
    four_halves x;
    memcpy(&x, p, sizeof x);
    return __builtin_convertvector(x, vuint);
}

INLINE vint load_i8(const void *p) {
    four_bytes x;
    memcpy(&x, p, sizeof x);
    return __builtin_convertvector(x, vint);
}

INLINE vfloat load_bf16(const void *p) { return (vfloat)(load_u16(p) << 16); }

INLINE vfloat load_f16(const void *p) {
    vuint x = load_u16(p);
    vint size = (vint)(x & 0x7FFF);
    vfloat normal = (vfloat)((size << 13) + (112 << 23));
    vfloat finite = choose(size < 0x400, to_float(size) * 0x1p-24f, normal);
    return (vfloat)((vuint)finite | ((vuint)(size >= 0x7C00) & 0x7F800000) | (x & 0x8000) << 16);
}

// Rounds to the nearest, ties to even. `x` is NaN or within the range of f16.
INLINE void store_f16(void *p, vfloat x) {
    vuint size = (vuint)x & 0x7FFFFFFF;
    // Floats between 0.5 and 1 are as far apart as subnormal halves.
    vuint subnormal = (vuint)((vfloat)size + 0.5f) - 0x3F000000;
    vuint normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    vfloat bits = choose((vfloat)size < 0x1p-14f, (vfloat)subnormal, (vfloat)normal);
    bits = choose((vint)size > 0x7F800000, (vfloat)splat_int(0x7E00), bits);
    vuint with_sign = (vuint)bits | ((vuint)x >> 16 & 0x8000);
    four_halves halves = __builtin_convertvector(with_sign, four_halves);
    memcpy(p, &halves, sizeof halves);
}

INLINE void store_low_bytes(void *p, vint x) {
    four_bytes bytes = __builtin_convertvector(x, four_bytes);
    memcpy(p, &bytes, sizeof bytes);
}

INLINE vint dot_begin(vint correction, int bits) { return correction; }
INLINE vint dot_end(vint sum, vint correction, int bits) { return sum; }
INLINE vint add_pairs(vshort x) { return ((vint)((vuint)x << 16) >> 16) + ((vint)x >> 16); }

// A weight times an input fits 16 bits.
INLINE vint dot(vint sum, vint weights, vint inputs, int bits) {
    vushort w = (vushort)weights;
    vshort even = (vshort)(w & 0xFF) * ((vshort)((vushort)inputs << 8) >> 8);
    vshort odd = (vshort)(w >> 8) * ((vshort)inputs >> 8);
    return sum + add_pairs(even) + add_pairs(odd);
}
