// Computes a whole MLP model's outputs, or the gradient of its losses, in one call. With a depth of 0, it
// runs only the heads and the losses, on features from another encoder. A "tower" is one encoder's stack of
// layers. Nothing here allocates memory or checks shapes.

#include "mlp/losses.h"

#define MAX_DEPTH 8 // This constant and the next two structures must match mlp.py.

typedef struct {
    int64_t depth, activation, dual, detach;
    Layer towers[2][MAX_DEPTH], heads[3]; // The policy's, then the value's. Only a dual model has two towers.
    // At depth 0: a minibatch's features as [step][feature], which are overwritten by their gradient.
    float *features[2];
    const float *mean, *std, *log_std;    // Each may be NULL.
    // The observation's entries that the policy's tower reads, or NULL for all.
    const int64_t *policy_columns;
    float *d_log_std, *scratch;
    float limit; // Standardised observations are clipped to plus or minus this.
} Model;

// A rollout's tensors, a row for each step. `mask` and `old_policy` may be NULL.
typedef struct {
    const float *obs;
    const uint8_t *mask;
    const void *action;
    const float *old_policy, *log_prob, *proximal, *advantage, *value, *target;
} Rollout;

enum { POLICY, VALUE, AUX_VALUE };
// Flags for the losses that `mlp_gradient` differentiates. DISTILS selects the auxiliary phase's loss. It is
// for discrete actions, and needs both other flags.
enum { WITH_POLICY = 1, WITH_VALUE = 2, DISTILS = 4 };

// Pointers into the scratch buffer. The two towers use `maps` in turn, and maps[0] holds the observations.
typedef struct {
    float *maps[MAX_DEPTH + 1], *notes[MAX_DEPTH], *outputs[3], *gradients[2], *old_policy, *inverse_std;
    float *copies[2][MAX_DEPTH];
    Scalars by_input[2][MAX_DEPTH]; // Each tower's transposed weights, which mlp_gradient sets.
    int64_t rows;
} Places;

// The policy's output is the logits, or the means followed by the log standard deviations.
INLINE int64_t policy_width(const Model *model) { return model->heads[POLICY].outputs * (model->log_std ? 2 : 1); }

static Places find_places(const Model *model) {
    Places places = {0};
    int64_t widest = model->heads[POLICY].inputs;
#define TAKE(count) (places.rows += (count), model->scratch ? ROW(model->scratch, places.rows - (count)) : NULL)
    places.maps[0] = TAKE(model->depth ? model->towers[model->dual][0].inputs : widest);
    for (int i = 0; i < model->depth; i++) {
        places.maps[i + 1] = TAKE(model->towers[0][i].outputs);
        places.notes[i] = model->activation == SILU ? TAKE(model->towers[0][i].outputs) : places.maps[i + 1];
        widest = larger(widest, model->towers[0][i].outputs);
    }
    for (int side = 0; side < 2; side++) {
        places.outputs[side] = TAKE(model->heads[side].outputs);
        places.gradients[side] = TAKE(widest);
        for (int i = 1; i < model->depth; i++) places.copies[side][i] = TAKE(ceil_div(copy_size(&model->towers[side][i]), STRIDE));
    }
    places.outputs[AUX_VALUE] = TAKE(1);
    places.old_policy = TAKE(policy_width(model));
    // Reserve spare rows at the end, because add_weight_tile may read past its last input.
    places.inverse_std = TAKE(model->heads[POLICY].outputs / STRIDE + 4);
    return places;
}

// A block of `count` steps: rows[first], rows[first + 1], ..., or first, first + 1, ... if `rows` is NULL.
typedef struct {
    const int64_t *rows;
    int64_t first;
    int count;
} Block;

INLINE int64_t row_of(Block block, int step) { return block.rows ? block.rows[block.first + step] : block.first + step; }

// Copies one number for each step of a block. A minibatch's rows are scattered, and loading them together is
// many times faster than loading each when it is needed.
INLINE void gather(const float *numbers, Block block, float *to) {
    for (int step = 0; step < block.count; step++) to[step] = numbers[row_of(block, step)];
}

// Prefetches a block's rows, which are read in place later. `bytes`, a row's size, is a multiple of 4.
INLINE void prefetch_rows(const void *start, int64_t bytes, Block block) {
    for (int step = 0; step < block.count; step++) {
        const char *row = (const char *)start + row_of(block, step) * bytes;
        for (int64_t at = 0; at < bytes - 4; at += 64) __builtin_prefetch(row + at);
        __builtin_prefetch(row + bytes - 4);
    }
}

NOINLINE void load_observations(const Model *model, int side, const float *obs, Block block, float *x) {
    int64_t width = model->towers[model->dual][0].inputs, size = model->towers[side][0].inputs;
    const int64_t *columns = side == POLICY ? model->policy_columns : NULL;
    for (int step = 0; step < block.count; step++) {
        const float *from = obs + row_of(block, step) * width;
        for (int i = 0; i < size; i++) ROW(x, i)[step] = from[columns ? columns[i] : i];
    }
    vec limit = splat(model->limit);
    for (int i = 0; i < size; i++) {
        int64_t column = columns ? columns[i] : i;
        for (int step = block.count; step < padded(block.count); step++) ROW(x, i)[step] = model->mean ? model->mean[column] : 0;
        for (float *at = ROW(x, i); at < ROW(x, i) + block.count && model->mean; at += LANES) {
            vec scaled = (load(at) - model->mean[column]) / model->std[column];
            store(at, at_most(limit, blend(scaled < -limit, -limit, scaled)));
        }
    }
}

static void load_features(const float *features, int64_t size, Block block, float *x) {
    for (int step = 0; step < padded(block.count); step++)
        for (int i = 0; i < size; i++) ROW(x, i)[step] = step < block.count ? features[(block.first + step) * size + i] : 0;
}

// Overwrites the features with their gradient, taken back through the ReLU that produced them.
static void store_slopes(float *features, int64_t size, Block block, const float *d_x) {
    float *to = features + block.first * size;
    for (int step = 0; step < block.count; step++)
        for (int i = 0; i < size; i++, to++) *to = *to <= 0 ? 0 : ROW(d_x, i)[step];
}

// Runs one tower. `after_policy` says that the policy's tower has just run, so the observations may already
// be loaded.
static void tower_forward(const Model *model, int side, const float *obs, Block block, int after_policy,
                          const Places *places) {
    if (!model->depth) load_features(model->features[side], model->heads[side].inputs, block, places->maps[0]);
    else if (!after_policy || model->policy_columns) load_observations(model, side, obs, block, places->maps[0]);
    for (int i = 0, steps = padded(block.count); i < model->depth; i++) {
        const Layer *layer = &model->towers[side][i];
        layer_forward(layer, steps, places->maps[i], places->maps[i + 1]);
        activation_forward(model->activation, layer->outputs, steps, places->maps[i + 1], places->notes[i]);
    }
}

static float *head_forward(const Model *model, int side, const uint8_t *mask, Block block, const Places *places) {
    const Layer *head = &model->heads[side];
    float *out = places->outputs[side];
    layer_forward(head, padded(block.count), places->maps[model->depth], out);
    for (int step = 0; step < block.count && mask; step++)
        for (int i = 0; i < head->outputs; i++)
            if (!mask[row_of(block, step) * head->outputs + i]) ROW(out, i)[step] = IMPOSSIBLE;
    return out;
}

// Backpropagates through a head, whose outputs the loss has overwritten with their gradient.
static void head_backward(const Model *model, int side, int count, const Places *places, float *d_features, int adds) {
    const Layer *head = &model->heads[side];
    for (int i = 0; i < head->outputs; i++)
        for (int step = count; step < padded(count); step++) ROW(places->outputs[side], i)[step] = 0;
    Scalars weights = {head->weight, 1, head->inputs};
    layer_backward(head, weights, padded(count), places->maps[model->depth], places->outputs[side], d_features, adds);
}

// Backpropagates through a tower, starting from its features' gradient in gradients[0].
static void tower_backward(const Model *model, int side, Block block, const Places *places) {
    if (!model->depth) store_slopes(model->features[side], model->heads[side].inputs, block, places->gradients[0]);
    for (int i = model->depth - 1, turn = 0, steps = padded(block.count); i >= 0; i--, turn ^= 1) {
        const Layer *layer = &model->towers[side][i];
        float *d_y = places->gradients[turn], *d_x = i ? places->gradients[turn ^ 1] : NULL;
        activation_backward(model->activation, layer->outputs, steps, places->notes[i], d_y);
        layer_backward(layer, places->by_input[side][i], steps, places->maps[i], d_y, d_x, 0);
    }
}

// The sum over a block of KL(old policy || the policy head's outputs).
NOINLINE double exact_kl(const Model *model, const float *old_policy, Block block, const Places *places) {
    int64_t size = model->heads[POLICY].outputs, width = policy_width(model);
    float *old = places->old_policy, *out = places->outputs[POLICY];
    prefetch_rows(old_policy, 4 * width, block);
    for (int step = 0; step < block.count; step++)
        for (int i = 0; i < width; i++) ROW(old, i)[step] = old_policy[row_of(block, step) * width + i];
    double total = 0;
    for (int step = 0; step < block.count; step += LANES) {
        vec kl = model->log_std ? gaussian_kl(size, old + step, out + step, model->log_std, places->inverse_std)
                                : categorical_kl(size, old + step, out + step);
        for (int lane = 0; lane < smaller(LANES, block.count - step); lane++) total += kl[lane];
    }
    return total;
}

NOINLINE void policy_loss(const Model *model, const Settings *settings, const Rollout *rollout, Block block,
                          float share, const Places *places, Sums *sums) {
    int size = model->heads[POLICY].outputs;
    float *out = head_forward(model, POLICY, rollout->mask, block, places);
    Spread spread = {0.5 * size * log(2 * M_PI), places->inverse_std, model->d_log_std};
    for (int i = 0; i < size && model->log_std; i++) {
        spread.log_scale += model->log_std[i];
        places->inverse_std[i] = expf(-model->log_std[i]);
    }
    if (rollout->old_policy) sums->exact_kl += exact_kl(model, rollout->old_policy, block, places);
    float log_prob[BLOCK], proximal[BLOCK], advantage[BLOCK];
    gather(rollout->log_prob, block, log_prob);
    gather(rollout->proximal, block, proximal);
    gather(rollout->advantage, block, advantage);
    int64_t choices[BLOCK];
    for (int step = 0; step < block.count && !model->log_std; step++)
        choices[step] = ((const int64_t *)rollout->action)[row_of(block, step)];
    if (model->log_std) prefetch_rows(rollout->action, 4 * size, block);
    for (int step = 0; step < block.count; step++) {
        int64_t row = row_of(block, step);
        Experience seen = {log_prob[step], proximal[step], advantage[step]};
        if (model->log_std)
            gaussian_loss(settings, size, out + step, (const float *)rollout->action + row * size, spread, seen, share, sums);
        else categorical_loss(settings, size, out + step, choices[step], seen, share, sums);
    }
}

NOINLINE void value_loss(const Model *model, const Settings *settings, const Rollout *rollout, Block block,
                         float share, const Places *places, Sums *sums) {
    float *out = head_forward(model, VALUE, NULL, block, places);
    float value[BLOCK], target[BLOCK];
    gather(rollout->value, block, value);
    gather(rollout->target, block, target);
    for (int step = 0; step < block.count; step++)
        out[step] = share * value_slope(settings, out[step], value[step], target[step], sums);
}

NOINLINE void cloning_loss(const Model *model, const Rollout *rollout, Block block, float share, const Places *places,
                           Sums *sums) {
    float *out = head_forward(model, POLICY, rollout->mask, block, places);
    sums->exact_kl += exact_kl(model, rollout->old_policy, block, places);
    for (int step = 0; step < block.count; step += LANES)
        categorical_kl_slope(model->heads[POLICY].outputs, places->old_policy + step, out + step, share);
}

// Returns the sum of half the squared errors of a value head, and overwrites its outputs with their gradient.
NOINLINE double regression_loss(const Model *model, int head, const Rollout *rollout, Block block, float share,
                                const Places *places) {
    float *out = head_forward(model, head, NULL, block, places);
    double total = 0;
    for (int step = 0; step < block.count; step++) {
        float error = out[step] - rollout->target[row_of(block, step)];
        total += 0.5f * error * error;
        out[step] = share * error;
    }
    return total;
}

static void clear_gradient(const Layer *layer) {
    memset(layer->d_weight, 0, layer->inputs * layer->outputs * sizeof(float));
    memset(layer->d_bias, 0, layer->outputs * sizeof(float));
}

EXPORT int64_t KERNEL(mlp_scratch_length)(const Model *model) {
    return find_places(model).rows * STRIDE * sizeof(float);
}

// Computes the policy's outputs and the values. `policy` or `value` may be NULL to skip that head.
EXPORT void KERNEL(mlp_forward)(const Model *model, int64_t count, const float *obs, const uint8_t *mask,
                                float *policy, float *value) {
    Places places = find_places(model);
    int64_t size = model->heads[POLICY].outputs, width = policy_width(model);
    for (int64_t first = 0; first < count; first += BLOCK) {
        Block block = {NULL, first, smaller(BLOCK, count - first)};
        if (policy || !model->dual) tower_forward(model, POLICY, obs, block, 0, &places);
        if (policy) {
            const float *out = head_forward(model, POLICY, mask, block, &places);
            for (int step = 0; step < block.count; step++)
                for (int i = 0; i < width; i++)
                    policy[(first + step) * width + i] = i < size ? ROW(out, i)[step] : model->log_std[i - size];
        }
        if (value && model->dual) tower_forward(model, VALUE, obs, block, policy != NULL, &places);
        if (value) memcpy(value + first, head_forward(model, VALUE, NULL, block, &places), block.count * sizeof(float));
    }
}

// Computes the value of each observation that is `wanted`, and writes 0 for the others.
EXPORT void KERNEL(mlp_some_values)(const Model *model, int64_t count, const float *obs, const uint8_t *wanted,
                                    float *value) {
    Places places = find_places(model);
    memset(value, 0, count * sizeof(float));
    for (int64_t row = 0; row < count;) {
        int64_t rows[BLOCK];
        Block block = {rows, 0, 0};
        for (; row < count && block.count < BLOCK; row++)
            if (wanted[row]) rows[block.count++] = row;
        if (!block.count) return;
        tower_forward(model, model->dual, obs, block, 0, &places);
        const float *out = head_forward(model, VALUE, NULL, block, &places);
        for (int step = 0; step < block.count; step++) value[rows[step]] = out[step];
    }
}

// Computes the gradient of `share` times the sum of the selected `losses` over the given rows of the rollout.
// If a row is outside [0, length), it does nothing and returns 0.
EXPORT int KERNEL(mlp_gradient)(const Model *model, const Settings *settings, const Rollout *rollout, int64_t length,
                                int64_t count, const int64_t *rows, int losses, float share, Sums *sums) {
    for (int64_t i = 0; i < count; i++)
        if (rows[i] < 0 || rows[i] >= length) return 0;
    Places places = find_places(model);
    int policy = losses & WITH_POLICY, value = losses & WITH_VALUE, distils = losses & DISTILS;
    *sums = (Sums){0};
    if (distils) clear_gradient(&model->heads[AUX_VALUE]);
    for (int side = 0; side < 2; side++) {
        clear_gradient(&model->heads[side]);
        for (int i = 0; i < model->depth && side <= model->dual; i++) {
            clear_gradient(&model->towers[side][i]);
            if (i) places.by_input[side][i] = by_input(&model->towers[side][i], places.copies[side][i]);
        }
    }
    if (model->log_std) memset(model->d_log_std, 0, model->heads[POLICY].outputs * sizeof(float));

    for (int64_t first = 0; first < count; first += BLOCK) {
        Block block = {rows, first, smaller(BLOCK, count - first)};
        if (model->depth) prefetch_rows(rollout->obs, 4 * model->towers[model->dual][0].inputs, block);
        for (int side = 0; side <= model->dual; side++) {
            int with_policy = policy && side == POLICY, with_value = value && side == model->dual;
            if (!with_policy && !with_value) continue;
            tower_forward(model, side, rollout->obs, block, side == VALUE && policy, &places);
            float *d_features = places.gradients[0];
            if (with_policy) {
                if (distils) cloning_loss(model, rollout, block, settings->beta_clone * share, &places, sums);
                else policy_loss(model, settings, rollout, block, share, &places, sums);
                head_backward(model, POLICY, block.count, &places, d_features, 0);
            }
            if (with_policy && distils) {
                sums->aux_value += regression_loss(model, AUX_VALUE, rollout, block, share, &places);
                head_backward(model, AUX_VALUE, block.count, &places, d_features, 1);
            }
            if (with_value) {
                if (distils) sums->value += regression_loss(model, VALUE, rollout, block, settings->vf_true_weight * share, &places);
                else value_loss(model, settings, rollout, block, share, &places, sums);
                head_backward(model, VALUE, block.count, &places, model->detach ? NULL : d_features, with_policy);
            }
            if (with_policy || !model->detach) tower_backward(model, side, block, &places);
        }
    }
    return 1;
}
