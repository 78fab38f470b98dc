// The PPO loss and the value loss of one step, as in training/objectives.py, and their derivatives.
#pragma once

#include "layers.h"

#define IMPOSSIBLE -1e30f  // The logit of a masked action. This must match ops/distributions.py.

// The layouts of Settings and Sums must match mlp.py. A bound that does not apply is infinite.
typedef struct {
    float clip_low, clip_high, log_cap, entcoef, kl_penalty, vfcoef, clip_value;
    float beta_clone, vf_true_weight; // of the auxiliary phase
    float change_coef;                // for change.c
} Settings;

typedef struct {
    double entropy, pg, clipped, kl, capped, value, exact_kl, aux_value, change;
} Sums;

typedef struct {
    float log_prob, entropy;
} Choice;

typedef struct {
    float behaviour, proximal, advantage;
} Experience;

// Returns the derivative of one step's PPO loss by the action's log-probability, and updates the logged sums.
INLINE float ppo_slope(const Settings *settings, Choice choice, Experience seen, Sums *sums) {
    float least = choice.log_prob - settings->log_cap, behaviour = seen.behaviour > least ? seen.behaviour : least;
    float log_ratio = choice.log_prob - seen.proximal, gain = seen.advantage * expf(choice.log_prob - behaviour);
    float slope = -gain;
    if (log_ratio < settings->clip_low || log_ratio > settings->clip_high) {
        float bound = log_ratio < 0 ? settings->clip_low : settings->clip_high;
        float clipped = seen.advantage * expf(bound + (seen.proximal - behaviour));
        if (clipped < gain) gain = clipped, slope = 0;
        sums->clipped++;
    }
    sums->entropy += choice.entropy;
    sums->pg -= gain;
    sums->kl += 0.5f * log_ratio * log_ratio;
    sums->capped += behaviour != seen.behaviour;
    return slope + settings->kl_penalty * log_ratio;
}

// categorical_loss and gaussian_loss take one step's column of the policy's output, and overwrite it with its
// gradient times `share`.

INLINE void categorical_loss(const Settings *settings, int size, float *logits, int64_t action, Experience seen,
                             float share, Sums *sums) {
    float most = IMPOSSIBLE, total = 0;
    for (int i = 0; i < size; i++) most = *ROW(logits, i) > most ? *ROW(logits, i) : most;
    for (int i = 0; i < size; i++) total += expf(*ROW(logits, i) -= most);
    float log_total = logf(total);
    // An action out of range makes the loss NaN, which stops the run.
    Choice choice = {0 <= action && action < size ? *ROW(logits, action) - log_total : NAN, 0};
    for (int i = 0; i < size; i++) {
        float log_prob = *ROW(logits, i) -= log_total;
        choice.entropy -= expf(log_prob) * log_prob;
    }
    float slope = ppo_slope(settings, choice, seen, sums);
    for (int i = 0; i < size; i++) {
        float log_prob = *ROW(logits, i), prob = expf(log_prob);
        *ROW(logits, i) = share * (slope * ((i == action) - prob) + settings->entcoef * prob * (log_prob + choice.entropy));
    }
}

typedef struct {
    float log_scale; // The sum of log(sqrt(2 pi) std).
    const float *inverse_std;
    float *d_log_std;
} Spread;

INLINE void gaussian_loss(const Settings *settings, int size, float *means, const float *action, Spread spread,
                          Experience seen, float share, Sums *sums) {
    float distance = 0;
    for (int i = 0; i < size; i++) {
        float z = *ROW(means, i) = (action[i] - *ROW(means, i)) * spread.inverse_std[i];
        distance += z * z;
    }
    Choice choice = {-0.5f * distance - spread.log_scale, spread.log_scale + 0.5f * size};
    float slope = share * ppo_slope(settings, choice, seen, sums);
    for (int i = 0; i < size; i++) {
        float z = *ROW(means, i);
        spread.d_log_std[i] += slope * (z * z - 1) - share * settings->entcoef;
        *ROW(means, i) = slope * z * spread.inverse_std[i];
    }
}

// The next four functions work on the columns of LANES steps at once.

INLINE vec log_sum_exp(int size, const float *logits) {
    vec most = load(logits), total = {0};
    for (int i = 1; i < size; i++) most = at_least(most, load(ROW(logits, i)));
    for (int i = 0; i < size; i++) total += decay(load(ROW(logits, i)) - most);
    return most + log_from_one(total);
}

// KL(old || new).
INLINE vec categorical_kl(int size, const float *old, const float *logits) {
    vec old_total = log_sum_exp(size, old), total = log_sum_exp(size, logits), kl = {0};
    for (int i = 0; i < size; i++) {
        vec old_log_prob = load(ROW(old, i)) - old_total;
        kl += exp_any(old_log_prob) * (old_log_prob - (load(ROW(logits, i)) - total));
    }
    return kl;
}

// Overwrites the logits with `share` times the gradient of KL(old || new).
INLINE void categorical_kl_slope(int size, const float *old, float *logits, float share) {
    vec old_total = log_sum_exp(size, old), total = log_sum_exp(size, logits);
    for (int i = 0; i < size; i++)
        store(ROW(logits, i), share * (exp_any(load(ROW(logits, i)) - total) - exp_any(load(ROW(old, i)) - old_total)));
}

// Returns KL(old || new) for Gaussians. `old` has the means, and then the log standard deviations.
INLINE vec gaussian_kl(int size, const float *old, const float *means, const float *log_std, const float *inverse_std) {
    vec kl = {0};
    for (int i = 0; i < size; i++) {
        vec log_ratio = load(ROW(old, size + i)) - log_std[i], z = (load(ROW(old, i)) - load(ROW(means, i))) * inverse_std[i];
        kl += 0.5f * (exp_any(2 * log_ratio) - 1 + z * z) - log_ratio;
    }
    return kl;
}

// Returns the derivative of one step's value loss by the value, and updates the logged sum.
INLINE float value_slope(const Settings *settings, float value, float old_value, float target, Sums *sums) {
    float error = value - target, slope = 2 * settings->vfcoef * error;
    if (fabsf(value - old_value) > settings->clip_value) {
        float clipped = old_value + copysignf(settings->clip_value, value - old_value) - target;
        if (fabsf(clipped) > fabsf(error)) error = clipped, slope = 0;
    }
    sums->value += settings->vfcoef * error * error;
    return slope;
}
