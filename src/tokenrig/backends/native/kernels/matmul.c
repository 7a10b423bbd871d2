// Matrix products. A task is one strip of outputs for a chunk of tokens.
//
// Quantized weights meet 8-bit activations. Within a group the sum is an exact integer, and groups
// are added in order. Other weights meet floats, and inputs are added in order.

#include "weights.h"

#define TILE_COLUMNS (TILE_VECTORS * LANES)

enum {
    // A chunk's activations should stay in the L2 cache, but a chunk must also be worth reading the
    // weights for.
    CHUNK_BYTES = 384 * 1024,
    MIN_CHUNK = 96,
};

// A few tokens times a few vectors of a strip, with all the sums in registers.
typedef struct {
    const uint8_t *strip;
    int groups, column;
    const void *const *rows;
    float (*out)[STRIP];
    // Memory to fetch meanwhile, and how many bytes of it for each group.
    uintptr_t ahead;
    int ahead_bytes;
} Tile;

INLINE uintptr_t fetch_ahead(uintptr_t at, int bytes) {
    for (int i = 0; i < bytes; i += CACHE_LINE)
        __builtin_prefetch((const void *)(at + i));
    return at + bytes;
}

// The offset of a weight is 2^(bits - 1), and the activations' corrections are for 128.
INLINE vint correction_of(Format f, const QuantizedGroup *x, int part) {
    if (f.has_minimum) return (vint){0};
    vint all = splat_int(x->correction), first = splat_int(x->first_half_correction);
    return (f.scales == 1 ? all : part == 0 ? first : all - first) >> (8 - f.bits);
}

#define EACH_TOKEN UNROLL for (int t = 0; t < tokens; t++)
#define EACH_VECTOR UNROLL for (int v = 0; v < TILE_VECTORS; v++)

INLINE void quantized_tile(const Format f, const int tokens, const Tile *tile) {
    vfloat totals[TILE_TOKENS][TILE_VECTORS];
    const QuantizedGroup *rows[TILE_TOKENS];
    EACH_TOKEN {
        rows[t] = tile->rows[t];
        EACH_VECTOR totals[t][v] = splat(0);
    }
    const uint8_t *group = tile->strip, *header = group;
    const int column = TILE_COLUMNS == STRIP ? 0 : tile->column, steps = STEPS / f.scales;
    uintptr_t ahead = tile->ahead;
    for (int g = 0; g < tile->groups; g++, group += group_bytes(f)) {
        if (f.has_header && g % SUPER_GROUPS == 0) {
            header = group;
            group += header_bytes(f);
        }
        ahead = fetch_ahead(ahead, tile->ahead_bytes);
        UNROLL for (int part = 0; part < f.scales; part++) {
            vint sums[TILE_TOKENS][TILE_VECTORS];
            EACH_TOKEN EACH_VECTOR {
                sums[t][v] = dot_begin(correction_of(f, rows[t] + g, part), f.bits);
            }
            UNROLL for (int s = 0; s < steps; s++) {
                int step = part * steps + s;
                vint weights[TILE_VECTORS];
                EACH_VECTOR weights[v] = step_weights(f, group, step, column + v * LANES);
                EACH_TOKEN {
                    int32_t four;
                    memcpy(&four, rows[t][g].values + 4 * step, 4);
                    EACH_VECTOR sums[t][v] = dot(sums[t][v], weights[v], splat_int(four), f.bits);
                }
            }
            vfloat scales[TILE_VECTORS];
            EACH_VECTOR scales[v] = group_factor(f, header, group, part, column + v * LANES);
            EACH_TOKEN EACH_VECTOR {
                vint sum = dot_end(sums[t][v], correction_of(f, rows[t] + g, part), f.bits);
                totals[t][v] = fmadd(to_float(sum), scales[v] * rows[t][g].scale, totals[t][v]);
            }
        }
        if (f.has_minimum) {
            vfloat minimums[TILE_VECTORS];
            EACH_VECTOR minimums[v] = group_factor(f, header, group, f.scales, column + v * LANES);
            EACH_TOKEN EACH_VECTOR {
                totals[t][v] = fmadd(minimums[v], splat(rows[t][g].scaled_sum), totals[t][v]);
            }
        }
    }
    EACH_TOKEN EACH_VECTOR store(tile->out[t] + column + v * LANES, totals[t][v]);
}

INLINE void float_tile(const WeightType type, const int tokens, const Tile *tile) {
    vfloat totals[TILE_TOKENS][TILE_VECTORS];
    const float *rows[TILE_TOKENS];
    EACH_TOKEN {
        rows[t] = tile->rows[t];
        EACH_VECTOR totals[t][v] = splat(0);
    }
    const int column = tile->column;
    uintptr_t ahead = tile->ahead;
    for (int first = 0; first < tile->groups * GROUP; first += GROUP) {
        ahead = fetch_ahead(ahead, tile->ahead_bytes);
        _Pragma("GCC unroll 2") for (int i = first; i < first + GROUP; i++) {
            vfloat weights[TILE_VECTORS];
            EACH_VECTOR weights[v] = float_weights(type, tile->strip, i, column + v * LANES);
            EACH_TOKEN EACH_VECTOR {
                totals[t][v] = fmadd(weights[v], splat(rows[t][i]), totals[t][v]);
            }
        }
    }
    EACH_TOKEN EACH_VECTOR store(tile->out[t] + column + v * LANES, totals[t][v]);
}

// Makes a copy of the tile's code for each type and number of tokens.
#define TILE_CASE(type, count)                                                                     \
    if (count <= TILE_TOKENS && tokens == count) {                                                 \
        if (is_quantized(type)) quantized_tile(format_of(type), count, tile);                      \
        if (!is_quantized(type)) float_tile(type, count, tile);                                    \
        return;                                                                                    \
    }
#define TILE(type)                                                                                 \
    static void tile_##type(int tokens, const Tile *tile) {                                        \
        TILE_CASE(type, 1) TILE_CASE(type, 2) TILE_CASE(type, 3);                                  \
        TILE_CASE(type, 4) TILE_CASE(type, 5) TILE_CASE(type, 6);                                  \
    }
#define EACH_TYPE(X)                                                                               \
    X(F32) X(F16) X(BF16) X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q4_K) X(Q5_K) X(Q6_K)
#define TILE_ENTRY(type) [type] = tile_##type,

EACH_TYPE(TILE)
static void (*const TILES[])(int, const Tile *) = {EACH_TYPE(TILE_ENTRY)};

typedef struct {
    const Matrix *matrix;
    const uint8_t *data;
    const float *bias;
} Strip;

// The tokens of a task: consecutive ones, or the choices that fell on an expert.
typedef struct {
    int expert, first, count;
    const int32_t *choices;
} Chunk;

static int is_gated(const Matmul *op) { return op->epilogue >= SILU_GATED; }
static int strip_count(const Matmul *op) { return op->out.width / STRIP; }

static int chunk_count(const Matmul *op, int tokens) {
    if (op->routing) return op->routing->batch_count;
    if (tokens <= MIN_CHUNK) return 1;
    int group_size = op->input.groups ? sizeof(QuantizedGroup) : GROUP * sizeof(float);
    int fitting = CHUNK_BYTES / (op->input.width / GROUP * group_size);
    int most = min_int(MAX_CHUNK, max_int(MIN_CHUNK, fitting));
    return ceil_div(ceil_div(tokens, TILE_TOKENS), most / TILE_TOKENS);
}

static Chunk chunk_at(const Matmul *op, int tokens, int index) {
    if (op->routing) {
        const ExpertBatch *batch = &op->routing->batches[index];
        return (Chunk){batch->expert, 0, batch->count, batch->choices};
    }
    int tiles = ceil_div(tokens, TILE_TOKENS), chunks = chunk_count(op, tokens);
    int first = share_start(tiles, index, chunks) * TILE_TOKENS;
    int end = min_int(tokens, share_start(tiles, index + 1, chunks) * TILE_TOKENS);
    return (Chunk){0, first, end - first, NULL};
}

// `index` counts on through the parts from `matrix` on.
static Strip strip_at(const Matrix *matrix, int expert, int index) {
    while (index >= matrix->strips)
        index -= matrix++->strips;
    size_t offset = ((size_t)expert * matrix->strips + index) * matrix->strip_bytes;
    return (Strip){matrix, matrix->data + offset, matrix->bias ? matrix->bias + index * STRIP : 0};
}

static int matmul_count(const Work *work) {
    const Matmul *op = work->arguments;
    return chunk_count(op, work->tokens) * strip_count(op);
}

// The first strip of what this thread will probably run next.
static Strip next_strip(const Work *work, Task task) {
    const Matmul *op = work->arguments;
    int index = task.next;
    if (index < 0) {
        if (!(op = op->next)) return (Strip){0};
        int count = chunk_count(op, work->tokens) * strip_count(op);
        index = share_start(count, task.thread, work->threads);
    }
    int strips = strip_count(op);
    int expert = op->routing ? op->routing->batches[index / strips].expert : 0;
    return strip_at(op->parts, expert, index % strips);
}

// Each tile fetches an equal part of the next strip, so memory is read while the sums are made.
static void multiply(Strip strip, Strip next, const Activations *in, const int *rows, int count,
                     float (*out)[STRIP]) {
    const void *inputs[MAX_CHUNK];
    for (int t = 0; t < count; t++) {
        if (is_quantized(strip.matrix->type))
            inputs[t] = row_groups(in, rows[t]);
        else
            inputs[t] = row_values(in, rows[t]);
    }
    int tiles = ceil_div(count, TILE_TOKENS), groups = strip.matrix->inputs / GROUP;
    int unfetched = next.matrix ? next.matrix->strip_bytes : 0;
    int lines = ceil_div(unfetched, tiles * (STRIP / TILE_COLUMNS) * groups * CACHE_LINE);
    Tile tile = {.strip = strip.data, .groups = groups, .ahead = (uintptr_t)next.data};
    for (int first = 0, tokens; first < count; first += tokens, tiles--) {
        tokens = ceil_div(count - first, tiles);
        tile.rows = inputs + first;
        tile.out = out + first;
        for (tile.column = 0; tile.column < STRIP; tile.column += TILE_COLUMNS) {
            tile.ahead_bytes = unfetched > 0 ? lines * CACHE_LINE : 0;
            TILES[strip.matrix->type](tokens, &tile);
            tile.ahead += tile.ahead_bytes * groups;
            unfetched -= tile.ahead_bytes * groups;
        }
    }
    for (int t = 0; strip.bias && t < count; t++) {
        for (int i = 0; i < STRIP; i += LANES) {
            store(out[t] + i, load(out[t] + i) + load(strip.bias + i));
        }
    }
}

// x times the sigmoid of y.
INLINE vfloat gated(vfloat x, vfloat y) { return x / (1.0f + exponential(-y)); }

INLINE vfloat finished(const Matmul *op, vfloat x, const float *other) {
    switch (op->epilogue) {
    case ADD: return x + load(other);
    case SOFTCAP: return gated(splat(2 * op->softcap), x * (2 / op->softcap)) - op->softcap;
    case SILU_GATED: return gated(x, x) * load(other);
    // GELU's usual approximation by tanh, written with a sigmoid.
    case GELU_GATED: return gated(x, x * (x * x * 0.0713548163f + 1.59576912f)) * load(other);
    default: return x;
    }
}

static void matmul_run(const Work *work, Task task) {
    const Matmul *op = work->arguments;
    int strips = strip_count(op), index = task.index % strips, column = index * STRIP;
    Chunk chunk = chunk_at(op, work->tokens, task.index / strips);
    int in_rows[MAX_CHUNK], out_rows[MAX_CHUNK];
    for (int t = 0; t < chunk.count; t++) {
        in_rows[t] = out_rows[t] = chunk.choices ? chunk.choices[t] : chunk.first + t;
        if (chunk.choices && is_gated(op)) in_rows[t] /= op->routing->used;
    }

    _Alignas(CACHE_LINE) float products[MAX_CHUNK][STRIP], ups[MAX_CHUNK][STRIP];
    Strip strip = strip_at(op->parts, chunk.expert, index), next = next_strip(work, task);
    Strip up = is_gated(op) ? strip_at(op->parts + 1, chunk.expert, index) : next;
    multiply(strip, up, &op->input, in_rows, chunk.count, products);
    if (is_gated(op)) multiply(up, next, &op->input, in_rows, chunk.count, ups);

    for (int t = 0; t < chunk.count; t++) {
        const float *other = is_gated(op) ? ups[t] : row_values(&op->out, out_rows[t]) + column;
        vfloat x[GROUP_VECTORS];
        UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
            x[v] = finished(op, load(products[t] + v * LANES), other + v * LANES);
        }
        write_group(&op->out, out_rows[t], column, x);
    }
}

EXPORT const Kernel matmul_kernel = {matmul_count, matmul_run};
