// Reads packed weights. packing.py describes the layout.
#pragma once

#include "vector.h"

// A step is four inputs for each output of a strip, a byte each.
enum { STEPS = GROUP / 4, STEP_BYTES = 4 * STRIP, SUPER_GROUPS = 8 };

typedef struct {
    int bits;
    // Whether a weight is scale * q + minimum. Otherwise it is scale * (q - 2^(bits - 1)).
    int has_minimum;
    // Whether scales are bytes, which a header multiplies for every 8 groups.
    int has_header;
    // How many scales a group has.
    int scales;
} Format;

INLINE Format format_of(WeightType type) {
    switch (type) {
    case Q4_0: return (Format){4, 0, 0, 1};
    case Q4_1: return (Format){4, 1, 0, 1};
    case Q5_0: return (Format){5, 0, 0, 1};
    case Q5_1: return (Format){5, 1, 0, 1};
    case Q4_K: return (Format){4, 1, 1, 1};
    case Q5_K: return (Format){5, 1, 1, 1};
    case Q6_K: return (Format){6, 0, 1, 2};
    default: return (Format){8, 0, 0, 1};
    }
}

INLINE int is_quantized(WeightType type) { return type >= Q8_0; }
INLINE int float_bytes(WeightType type) { return type == F32 ? 4 : 2; }
INLINE int header_bytes(Format f) { return f.has_header * (1 + f.has_minimum) * 2 * STRIP; }

INLINE int group_bytes(Format f) {
    return f.bits * STEP_BYTES + (f.scales + f.has_minimum) * (f.has_header ? 1 : 2) * STRIP;
}

// Each of these reads a vector of outputs, from `column` on.

INLINE vfloat float_weights(WeightType type, const uint8_t *strip, int input, int column) {
    const uint8_t *p = strip + (size_t)(input * STRIP + column) * float_bytes(type);
    return type == F32 ? load(p) : type == F16 ? load_f16(p) : load_bf16(p);
}

INLINE vint step_weights(Format f, const uint8_t *group, int step, int column) {
    group += 4 * column;
    if (f.bits == 8) return (vint)load(group + step * STEP_BYTES);
    vuint low = (vuint)load(group + step / 2 * STEP_BYTES) >> step % 2 * 4 & 0x0F0F0F0F;
    if (f.bits == 4) return (vint)low;
    int extra = f.bits - 4, place = step * extra, shift = 4 - place % 8;
    vuint high = (vuint)load(group + (4 + place / 8) * STEP_BYTES);
    high = shift < 0 ? high >> -shift : high << shift;
    return (vint)(low | (high & (extra == 1 ? 0x10101010u : 0x30303030u)));
}

// A group's scales are numbered from 0, and its minimum comes after them.
INLINE vfloat group_factor(Format f, const uint8_t *header, const uint8_t *group, int which,
                           int column) {
    const uint8_t *factors = group + f.bits * STEP_BYTES;
    if (!f.has_header) return load_f16(factors + 2 * (which * STRIP + column));
    vfloat outer = load_f16(header + 2 * ((which == f.scales) * STRIP + column));
    return outer * to_float(load_i8(factors + which * STRIP + column));
}
