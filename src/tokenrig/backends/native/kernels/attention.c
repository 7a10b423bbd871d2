// Causal attention over a paged cache of f16 keys and values.
//
// A query's softmax is computed for each span of positions on its own, and the spans are merged in
// order. So it makes no difference which queries are computed together, or whether one thread does
// all of a query's spans. Queries that read the same pages, because they belong to one sequence or
// to sequences with a common prefix, are computed together and read those pages once.

#include "vector.h"

enum {
    SPAN_PAGES = SPAN / PAGE,
    TILE_QUERIES = 6,
    TILE_WIDTH = ATTENTION_VECTORS * LANES,
    LINE_HALVES = CACHE_LINE / sizeof(half),
    // In a task that writes to the cache.
    STORED_TOKENS = 32,
};

static int group_size(const Attention *op) { return op->heads / op->kv_heads; }

static const int32_t *pages_of(const Step *step, int token) {
    return step->cache.page_table + (size_t)step->tokens[token].seq_id * step->cache.table_width;
}

// Its values follow.
static half *keys_of(const Attention *op, const Step *step, int page, int kv_head) {
    size_t head_start = (size_t)kv_head * 2 * PAGE * op->head_size;
    return step->cache.pages + page * step->cache.page_halves + op->cache_offset + head_start;
}

// ---- Copying shared pages that are about to be written to

enum { COPY_PIECES = 16 };

static int copy_count(const Work *work) { return work->step->copy_count * COPY_PIECES; }

static void copy_run(const Work *work, Task task) {
    const KvCache *cache = &work->step->cache;
    const int32_t *pair = work->step->copies + task.index / COPY_PIECES * 2;
    size_t size = cache->page_halves / COPY_PIECES;
    half *piece = cache->pages + task.index % COPY_PIECES * size;
    memcpy(piece + pair[1] * cache->page_halves, piece + pair[0] * cache->page_halves,
           size * sizeof(half));
}

EXPORT const Kernel copy_pages_kernel = {copy_count, copy_run};

// ---- Rotating queries and keys, and writing keys and values to the cache

static void rotate(const Attention *op, float *restrict x, const float *gains, int token,
                   float scale) {
    int size = op->head_size, pairs = size / 2;
    if (gains) {
        float inverse = inverse_rms(x, size, op->epsilon);
        for (int i = 0; i < size; i += LANES)
            store(x + i, load(x + i) * inverse * load(gains + i));
    }
    const float *restrict cosines = op->rope->table + (size_t)token * size;
    const float *restrict sines = cosines + pairs;
    if (op->interleaved) {
        for (int i = 0; i < pairs; i++) {
            float a = x[2 * i], b = x[2 * i + 1];
            x[2 * i] = (a * cosines[i] - b * sines[i]) * scale;
            x[2 * i + 1] = (b * cosines[i] + a * sines[i]) * scale;
        }
        return;
    }
    for (int i = 0; i < pairs; i++) {
        float a = x[i], b = x[pairs + i];
        x[i] = (a * cosines[i] - b * sines[i]) * scale;
        x[pairs + i] = (b * cosines[i] + a * sines[i]) * scale;
    }
}

static void narrow(half *out, const float *x, int count) {
    for (int i = 0; i < count; i += LANES) {
        store_f16(out + i, smaller(splat(65504), larger(splat(-65504), load(x + i))));
    }
}

static int store_count(const Work *work) {
    const Attention *op = work->arguments;
    return op->kv_heads * ceil_div(work->tokens, STORED_TOKENS);
}

static void store_run(const Work *work, Task task) {
    const Attention *op = work->arguments;
    const Step *step = work->step;
    int size = op->head_size, group = group_size(op);
    int blocks = ceil_div(work->tokens, STORED_TOKENS), kv_head = task.index / blocks;
    int first = task.index % blocks * STORED_TOKENS;
    int keys_start = op->heads * size, values_start = (keys_start + op->qkv.width) / 2;
    for (int token = first; token < min_int(first + STORED_TOKENS, work->tokens); token++) {
        float *row = row_values(&op->qkv, token), *key = row + keys_start + kv_head * size;
        for (int head = kv_head * group; head < (kv_head + 1) * group; head++) {
            rotate(op, row + head * size, op->query_gains, token, op->scale);
        }
        rotate(op, key, op->key_gains, token, 1);

        int position = step->tokens[token].position, slot = position % PAGE;
        half *keys = keys_of(op, step, pages_of(step, token)[position / PAGE], kv_head);
        half narrowed[MAX_HEAD_SIZE];
        narrow(narrowed, key, size);
        for (int i = 0; i < size; i++)
            keys[i * PAGE + slot] = narrowed[i];
        narrow(keys + (PAGE + slot) * size, row + values_start + kv_head * size, size);
    }
}

EXPORT const Kernel store_kv_kernel = {store_count, store_run};

// ---- One span, for a few queries

// Consecutive tokens that read the same pages in one span.
typedef struct {
    int span, first_token, tokens;
    // The part of the span that any of them sees. Pages outside it stand in for one inside.
    int start, end;
    const half *keys[SPAN_PAGES];
} Run;

#define EACH_QUERY UNROLL for (int q = 0; q < queries; q++)
#define EACH_VECTOR UNROLL for (int v = 0; v < vectors; v++)

// The scores of TILE_WIDTH positions from `at`. It fetches their values meanwhile.
INLINE void score_tile(const int queries, const float *const *query, const Run *run, int at,
                       int size, float (*scores)[SPAN]) {
    const int vectors = ATTENTION_VECTORS;
    vfloat sums[TILE_QUERIES][ATTENTION_VECTORS];
    const half *keys[ATTENTION_VECTORS];
    EACH_VECTOR {
        keys[v] = run->keys[at / PAGE + v * LANES / PAGE] + at % PAGE + v * LANES % PAGE;
        EACH_QUERY sums[q][v] = splat(0);
    }
    for (int i = 0; i < size; i++) {
        vfloat key[ATTENTION_VECTORS];
        EACH_VECTOR {
            key[v] = load_f16(keys[v] + i * PAGE);
            if (v * LANES % PAGE == 0) __builtin_prefetch(keys[v] + (size + i) * PAGE);
        }
        EACH_QUERY EACH_VECTOR sums[q][v] = fmadd(key[v], splat(query[q][i]), sums[q][v]);
    }
    EACH_QUERY EACH_VECTOR store(scores[q] + at + v * LANES, sums[q][v]);
}

// The weighted sums of some dimensions of the values. It fetches the next run's keys meanwhile.
INLINE void value_tile(const int queries, const int vectors, float (*weights)[SPAN], const Run *run,
                       const Run *next, int start, int end, int dimension, int size,
                       float (*out)[MAX_HEAD_SIZE]) {
    vfloat sums[TILE_QUERIES][ATTENTION_VECTORS];
    EACH_QUERY EACH_VECTOR sums[q][v] = splat(0);
    for (int at = start; at < end;) {
        int page = at / PAGE, stop = min_int(end, (page + 1) * PAGE);
        size_t offset = at % PAGE * size + dimension;
        const half *values = run->keys[page] + PAGE * size, *ahead = next->keys[page];
        for (; at < stop; at++, offset += size) {
            vfloat value[ATTENTION_VECTORS];
            EACH_VECTOR {
                value[v] = load_f16(values + offset + v * LANES);
                if (v * LANES % LINE_HALVES == 0) __builtin_prefetch(ahead + offset + v * LANES);
            }
            EACH_QUERY EACH_VECTOR sums[q][v] = fmadd(value[v], splat(weights[q][at]), sums[q][v]);
        }
    }
    EACH_QUERY EACH_VECTOR store(out[q] + dimension + v * LANES, sums[q][v]);
}

#define FOR_QUERIES(count, call)                                                                   \
    switch (count) {                                                                               \
    case 1: call(1); break;                                                                        \
    case 2: call(2); break;                                                                        \
    case 3: call(3); break;                                                                        \
    case 4: call(4); break;                                                                        \
    case 5: call(5); break;                                                                        \
    default: call(6);                                                                              \
    }

// A softmax that is not yet divided by its sum. The values that go with it are kept elsewhere.
typedef struct {
    float peak, sum;
} Softmax;

// Turns scores into weights. Those that the query doesn't see become 0, whatever they were.
INLINE Softmax weigh(float *scores, int seen_start, int seen_end, int start, int end,
                     const int masked) {
    vfloat peaks = splat(-3e38f), sums[SUM_VECTORS] = {0};
    for (int at = start; at < end; at += LANES) {
        vint place = lane_numbers() + at, seen = (place >= seen_start) & (place < seen_end);
        peaks = larger(peaks, masked ? choose(seen, load(scores + at), peaks) : load(scores + at));
    }
    float peak = largest(peaks);
    for (int first = start; first < end; first += SUM_LANES) {
        UNROLL for (int v = 0; v < SUM_VECTORS; v++) {
            int at = first + v * LANES;
            vint place = lane_numbers() + at, seen = (place >= seen_start) & (place < seen_end);
            vfloat weights = exponential(load(scores + at) - peak);
            if (masked) weights = choose(seen, weights, splat(0));
            store(scores + at, weights);
            sums[v] += weights;
        }
    }
    return (Softmax){peak, sum_lanes(sums)};
}

// Adds a span to a query's running result, whose sum is 0 before the first.
static void merge(Softmax *total, float *out, Softmax span, const float *values, int size) {
    if (total->sum == 0) {
        *total = span;
        memcpy(out, values, size * sizeof(float));
        return;
    }
    int rises = span.peak > total->peak;
    float lesser = exponential(splat(-__builtin_fabsf(span.peak - total->peak)))[0];
    float old = rises ? lesser : 1, new = rises ? 1 : lesser;
    *total = (Softmax){rises ? span.peak : total->peak, total->sum * old + span.sum * new};
    for (int i = 0; i < size; i += LANES) {
        store(out + i, fmadd(load(out + i), splat(old), load(values + i) * new));
    }
}

static void normalize(Softmax total, float *out, int size) {
    float inverse = 1 / total.sum;
    for (int i = 0; i < size; i += LANES)
        store(out + i, load(out + i) * inverse);
}

// ---- Tasks

// A task is one KV head for a block of tokens. With too few of those to occupy the threads, each
// is split into `parts` by spans, and another operation merges their partial results.
typedef struct {
    int block_tokens, blocks, parts, spans;
} Plan;

static Plan plan_of(const Work *work) {
    const Attention *op = work->arguments;
    int pairs = work->tokens * op->kv_heads, wanted = 4 * work->threads;
    int block_tokens = max_int(1, min_int(pairs / wanted, MAX_QUERIES / group_size(op)));
    // Whole tiles.
    if (block_tokens > TILE_QUERIES) block_tokens -= block_tokens % TILE_QUERIES;
    int spans = ceil_div(work->step->longest, SPAN);
    int splits = work->threads > 1 && pairs < 2 * work->threads && spans > 2;
    int parts = splits ? min_int(spans, ceil_div(wanted, pairs)) : 1;
    return (Plan){block_tokens, ceil_div(work->tokens, block_tokens), parts, spans};
}

static int first_seen(const Attention *op, int position) {
    return op->window ? max_int(0, position + 1 - op->window) : 0;
}

static float *partial_of(const Attention *op, const Plan *plan, int token, int head, int span) {
    size_t index = ((size_t)token * op->heads + head) * plan->spans + span;
    return op->partials + index * (op->head_size + PARTIAL_EXTRA);
}

typedef struct {
    const Attention *op;
    const Step *step;
    Plan plan;
    int kv_head, first_token, end_token, first_span, end_span;
} Block;

static Block block_of(const Work *work, int index) {
    Block b = {.op = work->arguments, .step = work->step, .plan = plan_of(work)};
    int parts = b.plan.parts, part = index % parts;
    b.kv_head = index / parts / b.plan.blocks;
    b.first_token = index / parts % b.plan.blocks * b.plan.block_tokens;
    b.end_token = min_int(work->tokens, b.first_token + b.plan.block_tokens);
    int start = INT32_MAX, end = 0;
    for (int token = b.first_token; token < b.end_token; token++) {
        int position = b.step->tokens[token].position;
        start = min_int(start, first_seen(b.op, position) / SPAN);
        end = max_int(end, position / SPAN + 1);
    }
    b.first_span = start + share_start(end - start, part, parts);
    b.end_span = start + share_start(end - start, part + 1, parts);
    return b;
}

// The part of a span that a token sees, which may be empty.
static void seen_part(const Block *b, int token, int span, int *start, int *end) {
    int position = b->step->tokens[token].position;
    *start = max_int(0, first_seen(b->op, position) - span * SPAN);
    *end = min_int(SPAN, position + 1 - span * SPAN);
}

// Whether two tokens read a span from the same pages.
static int share_span(const Block *b, int one, int other, int span) {
    const Step *step = b->step;
    if (step->tokens[one].seq_id == step->tokens[other].seq_id) return 1;
    if (min_int(step->tokens[one].position, step->tokens[other].position) < (span + 1) * SPAN)
        return 0;
    const int32_t *pages = pages_of(step, one), *others = pages_of(step, other);
    return !memcmp(pages + span * SPAN_PAGES, others + span * SPAN_PAGES, SPAN_PAGES * 4);
}

// The first run from this span and token on. It has no tokens if the block has no more.
static Run find_run(const Block *b, int span, int token) {
    for (; span < b->end_span; span++, token = b->first_token) {
        Run run = {.span = span, .start = SPAN};
        for (; token < b->end_token; token++) {
            int start, end;
            seen_part(b, token, span, &start, &end);
            if (run.tokens && (start >= end || !share_span(b, run.first_token, token, span))) break;
            if (start >= end) continue;
            if (!run.tokens++) run.first_token = token;
            run.start = min_int(run.start, start);
            run.end = max_int(run.end, end);
        }
        if (!run.tokens) continue;
        const int32_t *pages = pages_of(b->step, run.first_token) + span * SPAN_PAGES;
        for (int i = 0; i < SPAN_PAGES; i++) {
            int inside = max_int(run.start / PAGE, min_int(i, (run.end - 1) / PAGE));
            run.keys[i] = keys_of(b->op, b->step, pages[inside], b->kv_head);
        }
        return run;
    }
    return (Run){0};
}

// `first` numbers the block's queries by token, and then by head.
static void attend_tile(const Block *b, const Run *run, const Run *next, int first, int queries,
                        Softmax *totals) {
    const Attention *op = b->op;
    int size = op->head_size, group = group_size(op), start = SPAN, end = 0;
    int tokens[TILE_QUERIES], heads[TILE_QUERIES], starts[TILE_QUERIES], ends[TILE_QUERIES];
    const float *query[TILE_QUERIES];
    for (int q = 0; q < queries; q++) {
        tokens[q] = b->first_token + (first + q) / group;
        heads[q] = b->kv_head * group + (first + q) % group;
        query[q] = row_values(&op->qkv, tokens[q]) + heads[q] * size;
        seen_part(b, tokens[q], run->span, &starts[q], &ends[q]);
        start = min_int(start, starts[q]);
        end = max_int(end, ends[q]);
    }

    _Alignas(CACHE_LINE) float scores[TILE_QUERIES][SPAN], values[TILE_QUERIES][MAX_HEAD_SIZE];
    int low = start / SUM_LANES * SUM_LANES, high = ceil_div(end, SUM_LANES) * SUM_LANES;
    for (int at = low / TILE_WIDTH * TILE_WIDTH; at < high; at += TILE_WIDTH) {
#define SCORE(count) score_tile(count, query, run, at, size, scores)
        FOR_QUERIES(queries, SCORE)
    }
    Softmax spans[TILE_QUERIES];
    for (int q = 0; q < queries; q++) {
        if (starts[q] == 0 && ends[q] == SPAN)
            spans[q] = weigh(scores[q], 0, SPAN, 0, SPAN, 0);
        else
            spans[q] = weigh(scores[q], starts[q], ends[q], low, high, 1);
    }
#define VALUES(count, vectors)                                                                     \
    value_tile(count, vectors, scores, run, next, start, end, dimension, size, values)
#define WIDE(count) VALUES(count, ATTENTION_VECTORS)
#define NARROW(count) VALUES(count, 1)
    int dimension = 0;
    for (; dimension + TILE_WIDTH <= size; dimension += TILE_WIDTH)
        FOR_QUERIES(queries, WIDE);
    for (; dimension < size; dimension += LANES)
        FOR_QUERIES(queries, NARROW);

    for (int q = 0; q < queries; q++) {
        if (b->plan.parts > 1) {
            float *partial = partial_of(op, &b->plan, tokens[q], heads[q], run->span);
            memcpy(partial, values[q], size * sizeof(float));
            memcpy(partial + size, &spans[q], sizeof(Softmax));
        } else {
            float *out = row_values(&op->out, tokens[q]) + heads[q] * size;
            merge(&totals[first + q], out, spans[q], values[q], size);
        }
    }
}

static int attend_count(const Work *work) {
    const Attention *op = work->arguments;
    Plan plan = plan_of(work);
    return op->kv_heads * plan.blocks * plan.parts;
}

static void attend_run(const Work *work, Task task) {
    const Block b = block_of(work, task.index);
    int size = b.op->head_size, group = group_size(b.op);
    Softmax totals[MAX_QUERIES] = {0};
    for (Run run = find_run(&b, b.first_span, b.first_token), next; run.tokens; run = next) {
        next = find_run(&b, run.span, run.first_token + run.tokens);
        Run ahead = next;
        if (!ahead.tokens && task.next >= 0) {
            Block later = block_of(work, task.next);
            ahead = find_run(&later, later.first_span, later.first_token);
        }
        int first = (run.first_token - b.first_token) * group, left = run.tokens * group;
        for (int tiles = ceil_div(left, TILE_QUERIES); tiles; tiles--) {
            int queries = ceil_div(left, tiles);
            attend_tile(&b, &run, ahead.tokens ? &ahead : &run, first, queries, totals);
            first += queries;
            left -= queries;
        }
    }
    for (int q = 0; b.plan.parts == 1 && q < (b.end_token - b.first_token) * group; q++) {
        float *row = row_values(&b.op->out, b.first_token + q / group);
        normalize(totals[q], row + (b.kv_head * group + q % group) * size, size);
    }
}

EXPORT const Kernel attention_kernel = {attend_count, attend_run};

static int merge_count(const Work *work) {
    const Attention *op = work->arguments;
    return plan_of(work).parts > 1 ? work->tokens * op->heads : 0;
}

static void merge_run(const Work *work, Task task) {
    const Attention *op = work->arguments;
    Plan plan = plan_of(work);
    int token = task.index / op->heads, head = task.index % op->heads, size = op->head_size;
    int position = work->step->tokens[token].position;
    float *out = row_values(&op->out, token) + head * size;
    Softmax total = {0}, span;
    for (int index = first_seen(op, position) / SPAN; index <= position / SPAN; index++) {
        const float *partial = partial_of(op, &plan, token, head, index);
        memcpy(&span, partial + size, sizeof span);
        merge(&total, out, span, partial, size);
    }
    normalize(total, out, size);
}

EXPORT const Kernel merge_spans_kernel = {merge_count, merge_run};
