// The operations of a forward pass, and their arguments. abi.py has the same structures.
//
// Nothing here checks its arguments: Python has checked every size and index beforehand.
//
// A token's arithmetic never depends on the rest of its batch, on the thread that runs it, or on
// the instruction set. So activations are scaled for each token alone, sums of floats have one
// fixed order, and no multiplication is fused with an addition unless the source says so.
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
// Sums stay in registers only if the loops over them are unrolled whole. A build that emulates
// its vectors would take minutes over that.
#if defined(NO_UNROLLING)
#define UNROLL
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

enum {
    // Inputs that share a scale.
    GROUP = 32,
    // Outputs whose weights are stored together.
    STRIP = 32,
    // Tokens in a page of the KV cache.
    PAGE = 32,
    // Positions whose softmax is computed at once. Spans start at multiples of this.
    SPAN = 128,
    MAX_HEAD_SIZE = 256,
    // The most query rows in a task of attention, and so the most query heads for one KV head.
    MAX_QUERIES = 64,
    MAX_EXPERTS = 1024,
    // The most tokens in a task of a matrix product.
    MAX_CHUNK = 192,
    // In a partial result of attention, the floats after a head's values: a peak and a sum.
    PARTIAL_EXTRA = 16,
    MASS_BLOCK = 256,
    MOST_RANKED = 128,
    CACHE_LINE = 64,
};

typedef uint16_t half;

// One group of one token's activations in 8 bits.
typedef struct {
    int8_t values[GROUP];
    float scale;
    // The scale times the sum of the values, for weights that have a minimum.
    float scaled_sum;
    // -128 times the sum of all values, and of the first 16. Weights are stored unsigned, and
    // these take their offset out of a product again.
    int32_t correction, first_half_correction;
} QuantizedGroup;

// A row for each token. Whoever writes it fills the forms that aren't null.
typedef struct {
    float *values;
    QuantizedGroup *groups;
    int32_t width;
} Activations;

typedef enum { F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K } WeightType;

// packing.py describes the layout. Experts follow one another.
typedef struct {
    const uint8_t *data;
    const float *bias;
    int32_t type, strips, inputs, strip_bytes;
} Matrix;

// A page holds, for each layer and KV head, keys as [dimension][token] and then values as
// [token][dimension].
typedef struct {
    half *pages;
    int64_t page_halves;
    // For each sequence, `table_width` page numbers.
    const int32_t *page_table;
    int32_t table_width;
} KvCache;

typedef struct {
    int32_t id, position, seq_id;
} Token;

// The batch. The tokens that want logits come first.
typedef struct {
    int32_t token_count, output_count, copy_count;
    // The highest position, plus one.
    int32_t longest;
    const Token *tokens;
    // Pairs of pages to copy, from and to, before anything is written.
    const int32_t *copies;
    KvCache cache;
} Step;

typedef struct {
    Matrix table;
    Activations out;
    float scale;
} Embed;

// Each token's row of `table` gets the cosines of its angles, and then the sines.
typedef struct {
    const float *frequencies;
    float *table;
    int32_t pairs;
    float gain;
} Rope;

// RMS norm. Without gains, the values are only quantized.
typedef struct {
    Activations input, out;
    const float *gains;
    float epsilon;
    int32_t adds;
} Norm;

// Some of the choices that fell on one expert.
typedef struct {
    const int32_t *choices;
    int32_t expert, count;
} ExpertBatch;

// A mixture of experts. The n-th choice of a token is numbered token * used + n.
typedef struct {
    Activations scores, results, out;
    int32_t experts, used, max_tokens, batch_count;
    // Of each choice.
    float *weights;
    // For each expert, its choices and how many they are.
    int32_t *choices;
    atomic_int *counts;
    ExpertBatch *batches;
} Routing;

typedef enum { STORE, ADD, SOFTCAP, SILU_GATED, GELU_GATED } Epilogue;

typedef struct Matmul {
    Activations input, out;
    // Their outputs lie side by side. If gated, they are the gate and the up projection.
    Matrix parts[3];
    int32_t epilogue;
    float softcap;
    // With routing, `out` has a row for each choice, and so has `input` unless gated.
    const Routing *routing;
    // The next product, whose first weights are fetched ahead.
    const struct Matmul *next;
} Matmul;

typedef struct {
    // Queries, keys and values. Each of the three is padded to whole strips.
    Activations qkv, out;
    const Rope *rope;
    // Of an RMS norm on each head, or null.
    const float *query_gains, *key_gains;
    // For spans that several threads share out.
    float *partials;
    int64_t cache_offset;
    int32_t heads, kv_heads, head_size;
    // How many positions a token sees, its own included. 0 is all.
    int32_t window;
    // Whether neighbouring dimensions rotate together, or a head's two halves.
    int32_t interleaved;
    float epsilon, scale;
} Attention;

// Of one row of logits. backend.py's `SummaryRequest` and `Summary` describe the fields.
typedef struct {
    int32_t ranked_count, wants_normalizer;
    float inverse_temperature, peak, normalizer;
    int32_t ranked[MOST_RANKED];
} RowSummary;

typedef struct {
    Activations logits;
    RowSummary *rows;
    float *masses;
    int32_t vocabulary_size;
} Summarize;

// What all tasks of an operation have in common.
typedef struct {
    const Step *step;
    const void *arguments;
    int tokens, threads;
} Work;

typedef struct {
    int index;
    // The task that this thread will probably run next, or -1.
    int next;
    int thread;
} Task;

// An operation is split into tasks, which may run in any order and on any thread.
typedef struct {
    int (*count)(const Work *);
    void (*run)(const Work *, Task);
} Kernel;

typedef struct {
    const Kernel *kernel;
    const void *arguments;
    // Past the last layer's keys and values, only tokens that want logits matter.
    int32_t outputs_only;
} Op;

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
// Where the `part`-th of `parts` equal shares of `total` starts.
INLINE int share_start(int total, int part, int parts) { return (int64_t)total * part / parts; }

INLINE float *row_values(const Activations *a, int row) {
    return a->values + (size_t)row * a->width;
}

INLINE QuantizedGroup *row_groups(const Activations *a, int row) {
    return a->groups + (size_t)row * (a->width / GROUP);
}
