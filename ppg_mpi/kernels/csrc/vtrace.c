// The V-trace passes for CPUs, which vtrace.py describes. A row is one step of one trajectory. A row's
// arithmetic does not depend on its thread, so the results are bit-identical for any thread count.

#include "threads.h"
#include "vector_math.h"

#define AHEAD 512 // The backward pass prefetches this many floats ahead.

typedef double dvec __attribute__((vector_size(8 * LANES)));

typedef struct {
    float *top, *log_sum, *entropy, *policy_slope, *value_slope;
} Notes;

static Notes split_notes(float *notes, int64_t rows) {
    return (Notes){notes, notes + rows, notes + 2 * rows, notes + 3 * rows, notes + 4 * rows};
}

// A row has `whole` logits in full vectors, followed by a last vector in which the 1 to LANES `real` lanes
// are valid.
typedef struct {
    int64_t choices, whole;
    ivec real;
} RowShape;

INLINE RowShape row_shape(int64_t choices) {
    int64_t whole = (choices - 1) / LANES * LANES;
    return (RowShape){choices, whole, lane_numbers() < (int32_t)(choices - whole)};
}

// Loads a row's last vector. It reads on into the next row, which is faster than a partial load, and masks
// those lanes. `end` is the array's end, or NULL if that is known to be far enough away.
INLINE vec load_last(const float *row, RowShape shape, const float *end) {
    const float *last = row + shape.whole;
    return blend(shape.real, end ? load_some(last, end - last) : load(last), splat(-INFINITY));
}

// Softmax statistics of LANES rows. With shifted = logit - top, `sum` adds up exp(shifted), `moment` adds up
// exp(shifted) * shifted, and `taken` is the action's shifted logit.
typedef struct {
    vec top, sum, moment, taken;
} Softmax;

// Computes the statistics of `count` rows. If there are fewer than LANES, the last row fills the other lanes.
INLINE Softmax softmax(const float *logits, const int64_t *action, int count, RowShape shape, const float *end) {
    vec tops[LANES], sums[LANES], moments[LANES], floor = splat(EXP_FLOOR);
    float top[LANES], taken[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        int index = lane < count ? lane : count - 1;
        const float *row = logits + index * shape.choices;
        vec most = load_last(row, shape, end);
        for (int64_t n = 0; n < shape.whole; n += LANES) most = at_least(most, load(row + n));
        tops[lane] = most;
        taken[lane] = row[action[index]];
    }
    store(top, reduce_rows(tops, MAX));
    for (int lane = 0; lane < LANES; lane++) {
        const float *row = logits + (lane < count ? lane : count - 1) * shape.choices;
        // The loop above is memory-bound and this one is compute-bound, so prefetch the next rows here.
        const float *next = row + LANES * shape.choices;
        __builtin_prefetch(next + shape.whole);
        vec shifted = at_least(floor, load_last(row, shape, end) - top[lane]);
        vec sum = exp_quickly(shifted), moment = sum * shifted;
        for (int64_t n = 0; n < shape.whole; n += LANES) {
            __builtin_prefetch(next + n);
            shifted = at_least(floor, load(row + n) - top[lane]);
            vec odds = exp_quickly(shifted);
            sum += odds;
            moment += odds * shifted;
        }
        sums[lane] = sum;
        moments[lane] = moment;
    }
    return (Softmax){load(top), reduce_rows(sums, SUM), reduce_rows(moments, SUM), load(taken) - load(top)};
}

// Rows that fit in one vector, as most policies' do, get a specialised version without inner loops.
INLINE Softmax softmax_block(const float *logits, const int64_t *action, int64_t rows_left, RowShape shape) {
    if (shape.whole == 0 && rows_left >= 2 * LANES)
        return softmax(logits, action, LANES, (RowShape){shape.choices, 0, shape.real}, NULL);
    int count = rows_left < LANES ? rows_left : LANES;
    return softmax(logits, action, count, shape, logits + rows_left * shape.choices);
}

typedef struct {
    const float *target_logits, *behaviour_logits;
    const int64_t *action;
    const float *value, *reward, *weight, *done;
    int64_t rows, batch, choices;
    float gamma, lambda, rho_clip, c_clip, rho_pg_clip;
    Notes notes;
    float *log_prob, *ratio;
} Forward;

static void softmax_rows(void *argument, int part, int parts) {
    const Forward job = *(Forward *)argument;
    RowShape shape = row_shape(job.choices);
    int64_t blocks = (job.rows + LANES - 1) / LANES;
    int64_t stop = part_start(blocks, part + 1, parts) * LANES;
    for (int64_t row = part_start(blocks, part, parts) * LANES; row < stop; row += LANES) {
        int64_t left = job.rows - row, at = row * job.choices;
        Softmax target = softmax_block(job.target_logits + at, job.action + row, left, shape);
        Softmax behaviour = softmax_block(job.behaviour_logits + at, job.action + row, left, shape);
        vec log_sum = log_from_one(target.sum), log_prob = target.taken - log_sum;
        vec ratio = exp_any(target.taken - behaviour.taken) * (behaviour.sum / target.sum);
        ivec impossible = log_prob == -INFINITY;
        store_some(job.notes.top + row, left, target.top);
        store_some(job.notes.log_sum + row, left, log_sum);
        store_some(job.notes.entropy + row, left, log_sum - target.moment / target.sum);
        store_some(job.log_prob + row, left, blend(impossible, splat(0), log_prob));
        store_some(job.ratio + row, left, blend(impossible, splat(0), ratio));
    }
}

// Runs the V-trace recursion for LANES trajectories at a time. It is a small part of the work, so one thread
// does it all, which keeps the order of the sums fixed.
static void scan_columns(const Forward job, double losses[3]) {
    dvec sums[3] = {{0}};
    float per_row = 1.0 / job.rows;
    for (int64_t column = 0; column < job.batch; column += LANES) {
        int64_t count = job.batch - column;
        vec next_value = load_some(job.value + job.rows + column, count), later = {0};
        for (int64_t at = job.rows - job.batch + column; at >= 0; at -= job.batch) {
            vec value = load_some(job.value + at, count), ratio = load_some(job.ratio + at, count);
            vec log_prob = load_some(job.log_prob + at, count);
            vec weight = job.weight ? load_some(job.weight + at, count) : splat(1);
            vec discount = job.gamma * (1 - (job.done ? load_some(job.done + at, count) : splat(0)));
            vec error = load_some(job.reward + at, count) + discount * next_value - value;
            vec trace = discount * job.lambda * at_most(splat(job.c_clip), ratio);
            vec correction = at_most(splat(job.rho_clip), ratio) * error + trace * later;
            vec advantage = at_most(splat(job.rho_pg_clip), ratio) * (error + discount * later);
            store_some(job.notes.policy_slope + at, count, -per_row * weight * advantage);
            store_some(job.notes.value_slope + at, count, -2 * per_row * weight * correction);
            sums[0] -= __builtin_convertvector(weight * advantage * log_prob, dvec);
            sums[1] += __builtin_convertvector(weight * correction * correction, dvec);
            sums[2] += __builtin_convertvector(weight * load_some(job.notes.entropy + at, count), dvec);
            later = correction;
            next_value = value;
        }
    }
    for (int loss = 0; loss < 3; loss++) {
        losses[loss] = 0;
        for (int lane = 0; lane < LANES; lane++) losses[loss] += sums[loss][lane] / job.rows;
    }
}

// weight and done may be NULL. The caller has checked that every action is in range.
EXPORT void KERNEL(vtrace_forward)(const float *target_logits, const float *behaviour_logits,
                                   const int64_t *action, const float *value, const float *reward,
                                   const float *weight, const float *done, float *notes, double losses[3],
                                   float gamma, float lambda, float rho_clip, float c_clip, float rho_pg_clip,
                                   int64_t steps, int64_t batch, int64_t choices, int parts) {
    Forward job = {target_logits, behaviour_logits, action, value, reward, weight, done,
                   steps * batch, batch, choices, gamma, lambda, rho_clip, c_clip, rho_pg_clip,
                   split_notes(notes, steps * batch)};
    // log_prob and ratio can share memory with the slopes, because the scan reads each entry just before it
    // overwrites it.
    job.log_prob = job.notes.policy_slope;
    job.ratio = job.notes.value_slope;
    run_parts(softmax_rows, &job, parts);
    scan_columns(job, losses);
}

typedef struct {
    const float *logits;
    const int64_t *action;
    const float *weight;
    Notes notes;
    float *logits_grad;
    float policy_upstream, entropy_upstream;
    int64_t rows, choices;
} Backward;

// What one row's gradient depends on, besides its logits.
typedef struct {
    float top, log_sum, entropy, by_log_prob, by_entropy;
} RowSlopes;

// Returns a row's gradient without its one-hot term, which the caller adds. It uses d log p_a / d logit =
// onehot(a) - p, and d entropy / d logit = -p (log p + entropy).
INLINE vec gradient(vec logits, RowSlopes row) {
    vec log_prob = at_least(splat(EXP_FLOOR), (logits - row.top) - row.log_sum);
    return exp_quickly(log_prob) * (-row.by_log_prob - row.by_entropy * (log_prob + row.entropy));
}

static void gradient_rows(void *argument, int part, int parts) {
    const Backward job = *(Backward *)argument;
    RowShape shape = row_shape(job.choices);
    int64_t stop = part_start(job.rows, part + 1, parts);
    float by_entropy = job.entropy_upstream / job.rows;
    for (int64_t row = part_start(job.rows, part, parts); row < stop; row++) {
        RowSlopes slopes = {job.notes.top[row], job.notes.log_sum[row], job.notes.entropy[row],
                            job.policy_upstream * job.notes.policy_slope[row],
                            job.weight ? by_entropy * job.weight[row] : by_entropy};
        const float *logits = job.logits + row * job.choices;
        float *grad = job.logits_grad + row * job.choices;
        for (int64_t n = 0; n < shape.whole; n += LANES) {
            __builtin_prefetch(logits + n + AHEAD);
            __builtin_prefetch(grad + n + AHEAD, 1);
            store(grad + n, gradient(load(logits + n), slopes));
        }
        // The last vector's spare lanes spill into later rows, which overwrite them, but never into another
        // thread's rows.
        int64_t room = (stop - row) * job.choices - shape.whole;
        store_some(grad + shape.whole, room, gradient(load_some(logits + shape.whole, room), slopes));
        grad[job.action[row]] += slopes.by_log_prob;
    }
}

EXPORT void KERNEL(vtrace_gradient)(const float *logits, const int64_t *action, const float *weight,
                                    float *notes, float *logits_grad, float *value_grad,
                                    const float *of_policy, const float *of_value, const float *of_entropy,
                                    int64_t steps, int64_t batch, int64_t choices, int parts) {
    float policy_upstream = *of_policy, value_upstream = *of_value, entropy_upstream = *of_entropy;
    int64_t rows = steps * batch;
    Backward job = {logits, action, weight, split_notes(notes, rows), logits_grad,
                    policy_upstream, entropy_upstream, rows, choices};
    run_parts(gradient_rows, &job, parts);
    for (int64_t row = 0; row < rows; row++) value_grad[row] = value_upstream * job.notes.value_slope[row];
    memset(value_grad + rows, 0, batch * sizeof(float));
}
