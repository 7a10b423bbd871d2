// The operations that treat each token alone: embedding, rotary angles, norms, and the routing of
// tokens to experts.

#include <math.h>

#include "weights.h"

// Few tokens are not worth handing to another thread.
static int tokens_a_task(const Work *work) {
    return max_int(2, min_int(16, work->tokens / (4 * work->threads)));
}

static int token_tasks(const Work *work) { return ceil_div(work->tokens, tokens_a_task(work)); }

#define TOKENWISE(name, function)                                                                  \
    static void name##_run(const Work *work, Task task) {                                          \
        int each = tokens_a_task(work), end = min_int(work->tokens, (task.index + 1) * each);      \
        for (int token = task.index * each; token < end; token++) {                                \
            function(work->arguments, work->step, token);                                          \
        }                                                                                          \
    }                                                                                              \
    EXPORT const Kernel name = {token_tasks, name##_run}

// The table is packed like any matrix, since it is often the output layer as well.
static void embed(const Embed *op, const Step *step, int token) {
    const Matrix *table = &op->table;
    int id = step->tokens[token].id, lane = id % LANES, column = id % STRIP - lane;
    const uint8_t *group = table->data + (size_t)(id / STRIP) * table->strip_bytes, *header = group;
    float *out = row_values(&op->out, token);
    if (!is_quantized(table->type)) {
        for (int i = 0; i < table->inputs; i++) {
            out[i] = float_weights(table->type, group, i, column)[lane] * op->scale;
        }
        return;
    }
    Format f = format_of(table->type);
    int offset = f.has_minimum ? 0 : 1 << (f.bits - 1);
    for (int g = 0; g < table->inputs / GROUP; g++, group += group_bytes(f)) {
        if (f.has_header && g % SUPER_GROUPS == 0) {
            header = group;
            group += header_bytes(f);
        }
        float minimum = f.has_minimum ? group_factor(f, header, group, f.scales, column)[lane] : 0;
        for (int s = 0; s < STEPS; s++) {
            float scale = group_factor(f, header, group, s * f.scales / STEPS, column)[lane];
            uint32_t four = step_weights(f, group, s, column)[lane];
            for (int i = 0; i < 4; i++, four >>= 8) {
                *out++ = (scale * ((int)(four & 0xFF) - offset) + minimum) * op->scale;
            }
        }
    }
}

TOKENWISE(embed_kernel, embed);

static void rope_angles(const Rope *op, const Step *step, int token) {
    float *out = op->table + (size_t)token * 2 * op->pairs;
    for (int i = 0; i < op->pairs; i++) {
        double angle = (double)step->tokens[token].position * op->frequencies[i];
        out[i] = cos(angle) * op->gain;
        out[op->pairs + i] = sin(angle) * op->gain;
    }
}

TOKENWISE(rope_kernel, rope_angles);

static void norm(const Norm *op, const Step *step, int token) {
    const float *in = row_values(&op->input, token);
    float inverse = op->gains ? inverse_rms(in, op->input.width, op->epsilon) : 1;
    for (int column = 0; column < op->input.width; column += GROUP) {
        vfloat x[GROUP_VECTORS];
        UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
            int at = column + v * LANES;
            x[v] = load(in + at);
            if (op->gains) x[v] = x[v] * inverse * load(op->gains + at);
            if (op->adds) x[v] += load(row_values(&op->out, token) + at);
        }
        write_group(&op->out, token, column, x);
    }
}

TOKENWISE(norm_kernel, norm);

// Chooses the experts with the highest scores, and weighs them by a softmax over those alone.
static void route(const Routing *op, const Step *step, int token) {
    const float *scores = row_values(&op->scores, token);
    float *weights = op->weights + (size_t)token * op->used, peak = 0, sum = 0;
    uint8_t taken[MAX_EXPERTS] = {0};
    for (int n = 0; n < op->used; n++) {
        int best = -1;
        for (int expert = 0; expert < op->experts; expert++) {
            if (!taken[expert] && (best < 0 || scores[expert] > scores[best])) best = expert;
        }
        taken[best] = 1;
        if (n == 0) peak = scores[best];
        sum += weights[n] = exponential(splat(scores[best] - peak))[0];
        // The order of an expert's choices varies, and no result depends on it.
        int place = atomic_fetch_add_explicit(&op->counts[best], 1, memory_order_relaxed);
        op->choices[(size_t)best * op->max_tokens + place] = token * op->used + n;
    }
    for (int n = 0; n < op->used; n++)
        weights[n] /= sum;
}

TOKENWISE(route_kernel, route);

static int one_task(const Work *work) { return 1; }

static void list_batches(const Work *work, Task task) {
    Routing *op = (Routing *)work->arguments;
    op->batch_count = 0;
    for (int expert = 0; expert < op->experts; expert++) {
        const int32_t *choices = op->choices + (size_t)expert * op->max_tokens;
        int count = atomic_load_explicit(&op->counts[expert], memory_order_relaxed);
        atomic_store_explicit(&op->counts[expert], 0, memory_order_relaxed);
        for (int first = 0; first < count; first += MAX_CHUNK) {
            ExpertBatch batch = {choices + first, expert, min_int(MAX_CHUNK, count - first)};
            op->batches[op->batch_count++] = batch;
        }
    }
}

EXPORT const Kernel expert_batches_kernel = {one_task, list_batches};

static void combine(const Routing *op, const Step *step, int token) {
    float *out = row_values(&op->out, token);
    for (int choice = token * op->used; choice < (token + 1) * op->used; choice++) {
        const float *result = row_values(&op->results, choice);
        for (int i = 0; i < op->out.width; i += LANES) {
            store(out + i, fmadd(load(result + i), splat(op->weights[choice]), load(out + i)));
        }
    }
}

TOKENWISE(combine_experts_kernel, combine);
