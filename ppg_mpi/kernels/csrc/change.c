// The targets and the loss for predicting which pixels a step changes (`change_coef`).
// training/picture_change.py has the torch version of both. Nothing here allocates memory or checks its
// arguments.

#include "encoder/counts.h"
#include "vector_math.h"

#define LEAST_VARIANCE 1e-4 // This must match objectives.py.

// Adds 1 to the entry of `tally` at each pixel's first byte, if any of its channels differs.
INLINE void tally_row(int64_t bytes, int channels, const uint8_t *before, const uint8_t *after, uint16_t *restrict tally) {
    for (int64_t i = 0; i <= bytes - channels; i++) {
        uint8_t differs = 0;
        for (int channel = 0; channel < channels; channel++) differs |= before[i + channel] ^ after[i + channel];
        tally[i] += differs != 0;
    }
}

// Counts the pixels that each step changes in each cell of `cell` x `cell` pixels. `frames` is
// [sequence][time][row][column][channel], and `last` has the frame after each sequence. `tally` is scratch
// space with one entry per byte of a row.
EXPORT void KERNEL(changed_pixels)(int64_t sequences, int64_t length, int64_t height, int64_t width, int64_t channels,
                                   int64_t cell, const uint8_t *frames, const uint8_t *last, uint16_t *tally,
                                   float *counts) {
    int64_t bytes = width * channels, size = height * bytes;
    for (int64_t step = 0; step < sequences * length; step++) {
        const uint8_t *before = frames + step * size;
        const uint8_t *after = (step + 1) % length ? before + size : last + step / length * size;
        for (int64_t top = 0; top < height; top += cell) {
            memset(tally, 0, bytes * sizeof *tally);
            for (int64_t at = top * bytes; at < smaller(top + cell, height) * bytes; at += bytes)
                // A constant channel count lets the compiler vectorise the loop.
                if (channels == 3) tally_row(bytes, 3, before + at, after + at, tally);
                else tally_row(bytes, channels, before + at, after + at, tally);
            for (int64_t left = 0; left < width; left += cell) {
                int count = 0;
                for (int64_t column = left; column < smaller(left + cell, width); column++) count += tally[column * channels];
                *counts++ = count;
            }
        }
    }
}

// This layout must match impala.py. The head has one row per action, and a last row that is added to each.
typedef struct {
    int64_t actions, channels, places;
    const float *weight, *bias;
    float *d_weight, *d_bias;
} ChangeHead;

// Returns the fraction of the targets' variance that the head leaves unexplained, over the given rows of a
// rollout. Writes the gradients of `scale` times that loss: the head's, and in `d_map` that of
// map[step][channel][place]. A negative target marks a step without a target. `errors` is scratch space with
// one float per place (pixel) of a map.
EXPORT double KERNEL(change_loss)(const ChangeHead *head, int64_t count, const int64_t *rows, const int64_t *action,
                                  const float *targets, const float *map, float scale, float *errors, float *d_map) {
    int64_t channels = head->channels, places = head->places, known = 0;
    double total = 0, squares = 0, unexplained = 0;
    for (int64_t step = 0; step < count; step++) {
        const float *target = targets + rows[step] * places;
        if (target[0] < 0) continue;
        known += places;
        for (int64_t i = 0; i < places; i++) total += target[i], squares += (double)target[i] * target[i];
    }
    double divisor = known ? squares - total * total / known + known * LEAST_VARIANCE : 1;
    memset(head->d_weight, 0, (head->actions + 1) * channels * sizeof(float));
    memset(head->d_bias, 0, (head->actions + 1) * sizeof(float));

    for (int64_t step = 0; step < count; step++, map += channels * places, d_map += channels * places) {
        const float *target = targets + rows[step] * places;
        int64_t own = action[rows[step]], common = head->actions;
        // Skip an action that is out of range, since the policy loss already stops the run for it.
        if (target[0] < 0 || own < 0 || own >= common) {
            memset(d_map, 0, channels * places * sizeof(float));
            continue;
        }
        const float *own_weight = head->weight + own * channels, *common_weight = head->weight + common * channels;
        for (int64_t i = 0; i < places; i++) errors[i] = head->bias[own] + head->bias[common] - target[i];
        for (int64_t channel = 0; channel < channels; channel++) {
            float weight = own_weight[channel] + common_weight[channel];
            for (int64_t i = 0; i < places; i++) errors[i] += weight * map[channel * places + i];
        }
        float d_bias = 0, factor = 2 * scale / divisor;
        for (int64_t i = 0; i < places; i++) {
            unexplained += errors[i] * errors[i];
            d_bias += errors[i] *= factor;
        }
        head->d_bias[own] += d_bias;
        head->d_bias[common] += d_bias;
        for (int64_t channel = 0; channel < channels; channel++) {
            float weight = own_weight[channel] + common_weight[channel];
            vec products = {0};
            for (int64_t i = 0; i < places; i += LANES) {
                vec slope = load_some(errors + i, places - i);
                products += slope * load_some(map + channel * places + i, places - i);
                store_some(d_map + channel * places + i, places - i, weight * slope);
            }
            float d_weight = reduce_lanes(products, SUM);
            head->d_weight[own * channels + channel] += d_weight;
            head->d_weight[common * channels + channel] += d_weight;
        }
    }
    return unexplained / divisor;
}
