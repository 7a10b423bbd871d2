// The passes over a whole row of logits that sampling needs. A task is a row.

#include <math.h>

#include "vector.h"

// The row is padded to whole strips, and the padding is given no chance.
static void rank(float *logits, int size, int padded, RowSummary *row) {
    for (int id = size; id < padded; id++)
        logits[id] = -INFINITY;
    float values[MOST_RANKED], least = -INFINITY;
    int count = 0, wanted = row->ranked_count;
    vint magnitudes = {0};
    for (int first = 0; first < padded; first += STRIP) {
        vfloat peaks = splat(-INFINITY);
        UNROLL for (int i = 0; i < STRIP; i += LANES) {
            peaks = larger(peaks, load(logits + first + i));
            magnitudes = larger_int(magnitudes, (vint)load(logits + first + i) & 0x7FFFFFFF);
        }
        if (count == wanted && !(largest(peaks) > least)) continue;
        for (int id = first; id < min_int(first + STRIP, size); id++) {
            if (count == wanted && !(logits[id] > least)) continue;
            int place = count < wanted ? count++ : count - 1;
            for (; place && logits[id] > values[place - 1]; place--) {
                values[place] = values[place - 1];
                row->ranked[place] = row->ranked[place - 1];
            }
            values[place] = logits[id];
            row->ranked[place] = id;
            least = values[count - 1];
        }
    }
    row->peak = largest_int(magnitudes) > 0x7F800000 ? NAN : logits[row->ranked[0]];
}

static float block_mass(const float *logits, int count, float peak, float scale) {
    vfloat sums[SUM_VECTORS] = {0};
    for (int i = 0; i < count; i += SUM_LANES) {
        UNROLL for (int v = 0; v < SUM_VECTORS; v++) {
            vfloat x = (load(logits + i + v * LANES) - peak) * scale;
            // A block with no chance at all must weigh nothing, or it could be drawn.
            sums[v] += choose(x > LOWEST_EXPONENT, exponential(x), splat(0));
        }
    }
    return sum_lanes(sums);
}

static int summarize_count(const Work *work) { return work->tokens; }

static void summarize_run(const Work *work, Task task) {
    const Summarize *op = work->arguments;
    RowSummary *row = &op->rows[task.index];
    if (!row->ranked_count) return;
    float *logits = row_values(&op->logits, task.index);
    int padded = op->logits.width, blocks = ceil_div(padded, MASS_BLOCK);
    rank(logits, op->vocabulary_size, padded, row);
    double normalizer = 0;
    for (int block = 0; block < blocks; block++, logits += MASS_BLOCK) {
        int count = min_int(MASS_BLOCK, padded - block * MASS_BLOCK);
        if (row->wants_normalizer) normalizer += block_mass(logits, count, row->peak, 1);
        if (row->inverse_temperature == 0) continue;
        float mass = block_mass(logits, count, row->peak, row->inverse_temperature);
        op->masses[(size_t)task.index * blocks + block] = mass;
    }
    row->normalizer = normalizer;
}

EXPORT const Kernel summarize_kernel = {summarize_count, summarize_run};
