// The layers between the encoder's last feature map and its features: the pooling, and the dense layer with
// its ReLU. Nothing here allocates memory or checks its arguments.

#include "dense.h"
#include "vector_math.h"

// This layout must match encoder_calls.py. A map is [frame][channel][place], where a place is a pixel. An
// encoder that flattens its map treats every entry as a channel with one place.
typedef struct {
    int64_t channels, places, peaks, outputs;
} Pooling;

INLINE float relu(float x) { return x < 0 ? 0 : x; } // NaN stays NaN.

// Returns the mean of the numbers. With `peaks`, it first applies ReLU in place, and `*peak` is their
// maximum.
INLINE float mean_of(float *numbers, int64_t count, int peaks, float *peak) {
    vec sum = {0}, most = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        vec some = load_some(numbers + i, count - i);
        if (peaks) store_some(numbers + i, count - i, some = at_least(splat(0), some));
        sum += some;
        most = at_least(most, some);
    }
    *peak = reduce_lanes(most, MAX);
    return reduce_lanes(sum, SUM) / count;
}

// Writes the dense layer's input to x: each channel's mean and then, with `peaks`, each channel's maximum.
static void pool(const Pooling *shape, int64_t frames, float *map, float *x) {
    int64_t channels = shape->channels, places = shape->places;
    if (places == 1 && !shape->peaks) {
        for (int64_t i = 0; i < frames * channels; i++) x[i] = relu(map[i]);
        return;
    }
    for (int64_t frame = 0; frame < frames; frame++, x += channels * (1 + shape->peaks))
        for (int64_t channel = 0; channel < channels; channel++, map += places) {
            float peak;
            x[channel] = relu(mean_of(map, places, shape->peaks, &peak));
            if (shape->peaks) x[channels + channel] = peak;
        }
}

// Computes y = relu(x weight^T + bias + choices table). `choices` is the one-hot last action as
// [frame][option], and `table` is its embedding as [option][output]. `options` may be 0.
EXPORT void KERNEL(features_forward)(const Pooling *shape, int64_t frames, float *map, float *x, const float *weight,
                                     const float *bias, const float *choices, const float *table, float *y,
                                     int64_t options, int threads) {
    int64_t outputs = shape->outputs;
    pool(shape, frames, map, x);
    KERNEL(dense_forward)(frames, shape->channels * (1 + shape->peaks), outputs, x, weight, y, threads);
    for (int64_t frame = 0; frame < frames; frame++, y += outputs) {
        for (int64_t i = 0; i < outputs; i++) y[i] += bias[i];
        for (int64_t option = 0; option < options; option++) {
            float choice = choices[frame * options + option];
            if (choice != 0)
                for (int64_t i = 0; i < outputs; i++) y[i] += choice * table[option * outputs + i];
        }
        for (int64_t i = 0; i < outputs; i++) y[i] = relu(y[i]);
    }
}

// Computes d_map from the gradient of x. With `peaks`, `more` may hold an additional gradient of the map
// after its ReLU.
EXPORT void KERNEL(pool_gradient)(const Pooling *shape, int64_t frames, const float *map, const float *x,
                                  const float *d_x, const float *more, float *d_map) {
    int64_t channels = shape->channels, places = shape->places, width = channels * (1 + shape->peaks);
    if (width * places == channels) {
        for (int64_t i = 0; i < frames * channels; i++) {
            float slope = d_x[i];
            d_map[i] = x[i] <= 0 ? 0 : slope;
        }
        return;
    }
    for (int64_t frame = 0; frame < frames; frame++, x += width, d_x += width)
        for (int64_t channel = 0; channel < channels; channel++) {
            int64_t first = (frame * channels + channel) * places;
            vec of_mean = splat(x[channel] <= 0 ? 0 : d_x[channel] / places);
            for (int64_t i = 0; i < places; i += LANES) {
                vec slope = more ? of_mean + load_some(more + first + i, places - i) : of_mean;
                if (shape->peaks) slope = blend(load_some(map + first + i, places - i) <= 0, splat(0), slope);
                store_some(d_map + first + i, places - i, slope);
            }
            if (!shape->peaks || x[channels + channel] <= 0) continue;
            // Of equal maxima, the first gets the gradient, as in torch.
            int64_t winner = 0;
            while (winner < places - 1 && map[first + winner] != x[channels + channel]) winner++;
            d_map[first + winner] += d_x[channels + channel];
        }
}
