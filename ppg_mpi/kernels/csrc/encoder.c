// The convolutional part of the IMPALA encoder: the functions that Python calls, and the division of their
// work among threads. Nothing here allocates memory or checks its arguments.

#include "encoder/passes.h"
#include "threads.h"

typedef struct {
    Plan plan;
    int64_t count;
    const uint8_t *frames;
    float *features;
    vec *packed, *scratch, *tape;
    float *const *tensors; // Each convolution's weight and then its bias, or their gradients.
    // The backward pass cuts the batch into slices, sums each slice's gradient separately, and adds those
    // sums in order. A thread takes whole slices, so the result is bit-identical for any number of threads.
    vec *sums;
    int slices;
} Job;

#define SPAN_ADDED 256 // Vectors of the total that stay in the first-level cache while every slice is added.

// Repacks the convolutions whose weights have changed. A new, zeroed buffer is already correct for zero
// weights.
static void refresh_part(void *argument, int part, int parts) {
    Job *job = argument;
    for (int i = part; i < job->plan.convs; i += parts) {
        const Conv *conv = conv_number(&job->plan, i);
        const float *weight = job->tensors[2 * i], *bias = job->tensors[2 * i + 1];
        vec *source = job->packed + conv->source;
        size_t bytes = count_weights(conv) * sizeof(float);
        memcpy(job->packed + bias_offset(conv), bias, conv->outputs * sizeof(float));
        if (memcmp(source, weight, bytes) == 0) continue;
        memcpy(source, weight, bytes);
        if (i == 0) {
            pack_stem(conv, weight, job->packed + conv->filters);
        } else {
            pack_filters(conv, weight, 0, job->packed + conv->filters);
            pack_filters(conv, weight, 1, job->packed + conv->flipped);
        }
    }
}

static Chunk chunk_at(const Job *job, int part, vec *sums, int64_t frame) {
    const Plan *plan = &job->plan;
    vec *scratch = job->scratch + part * plan->scratch_size;
    return (Chunk){
        .plan = plan,
        .bench = {job->packed, sums, (Points *)(scratch + plan->points), (Points *)(scratch + plan->input_points)},
        .scratch = scratch,
        .frames = job->frames + frame * frame_bytes(&plan->image),
        .features = job->features + frame * count_features(plan),
        .tape = job->tape ? job->tape + frame * plan->record_size : NULL,
    };
}

static void forward_part(void *argument, int part, int parts) {
    const Job *job = argument;
    int64_t start = part_start(job->count, part, parts), end = part_start(job->count, part + 1, parts);
    for (; start < end; start += CHUNK) {
        Chunk chunk = chunk_at(job, part, NULL, start);
        chunk_forward(&chunk, smaller(CHUNK, end - start));
    }
}

static void backward_slice(const Job *job, int part, int slice, vec *sums) {
    int64_t start = part_start(job->count, slice, job->slices);
    memset(sums, 0, job->plan.sums_size * sizeof(vec));
    // Take the last frames first, because their saved activations are the likeliest to be still in the cache.
    for (int64_t end = part_start(job->count, slice + 1, job->slices); end > start; end -= CHUNK) {
        int count = smaller(CHUNK, end - start);
        Chunk chunk = chunk_at(job, part, sums, end - count);
        chunk_backward(&chunk, count);
    }
}

INLINE vec *sums_of(const Job *job, int slice) { return job->sums + slice * job->plan.sums_size; }

static void add_sums(vec *restrict total, const vec *restrict more, int64_t start, int64_t end) {
    for (int64_t i = start; i < end; i++) total[i] += more[i];
}

// The total accumulates in the first slice's buffer. The first thread's slices come first in the order of
// summation, so it adds each one as soon as it is done, and reuses one buffer that stays in the cache.
static void backward_part(void *argument, int part, int parts) {
    const Job *job = argument;
    int first = part_start(job->slices, part, parts), end = part_start(job->slices, part + 1, parts);
    for (int slice = first; slice < end; slice++) {
        int adds_now = part == 0 && slice > 0;
        backward_slice(job, part, slice, sums_of(job, adds_now ? 1 : slice));
        if (adds_now) add_sums(job->sums, sums_of(job, 1), 0, job->plan.sums_size);
    }
}

// Adds the remaining threads' slices to the total. Each thread works on its own range of the total.
static void add_slices_part(void *argument, int part, int parts) {
    const Job *job = argument;
    int64_t size = job->plan.sums_size, end = part_start(size, part + 1, parts);
    for (int64_t start = part_start(size, part, parts); start < end; start += SPAN_ADDED)
        for (int slice = larger(1, part_start(job->slices, 1, parts)); slice < job->slices; slice++)
            add_sums(job->sums, sums_of(job, slice), start, smaller(start + SPAN_ADDED, end));
}

static void gradients_part(void *argument, int part, int parts) {
    Job *job = argument;
    for (int i = part; i < job->plan.convs; i += parts) {
        const Conv *conv = conv_number(&job->plan, i);
        (i == 0 ? unpack_stem_gradient : unpack_filter_gradient)(conv, job->sums, job->tensors[2 * i]);
        unpack_bias_gradient(conv, job->sums, job->tensors[2 * i + 1]);
    }
}

// Reports four sizes in bytes: the packed weights, one thread's scratch, one frame's record on the tape, and
// one slice's sums.
EXPORT void KERNEL(encoder_sizes)(const Shape *shape, int64_t sizes[4]) {
    Plan plan = make_plan(shape);
    sizes[0] = plan.packed_size * sizeof(vec);
    sizes[1] = plan.scratch_size * sizeof(vec);
    sizes[2] = plan.record_size * sizeof(vec);
    sizes[3] = plan.sums_size * sizeof(vec);
}

EXPORT void KERNEL(encoder_refresh)(const Shape *shape, float *const *weights, vec *packed, int threads) {
    run_parts(refresh_part, &(Job){make_plan(shape), .packed = packed, .tensors = weights}, threads);
}

EXPORT void KERNEL(encoder_forward)(const Shape *shape, int64_t count, const uint8_t *frames, float *features,
                                    vec *packed, vec *scratch, vec *tape, int threads) {
    run_parts(forward_part, &(Job){make_plan(shape), count, frames, features, packed, scratch, tape},
              threads);
}

EXPORT void KERNEL(encoder_gradients)(const Shape *shape, int64_t count, const uint8_t *frames,
                                      float *d_features, vec *packed, vec *scratch, vec *tape,
                                      float *const *gradients, vec *sums, int slices, int threads) {
    Job job = {make_plan(shape), count, frames, d_features, packed, scratch, tape, gradients, sums, slices};
    run_parts(backward_part, &job, threads);
    run_parts(add_slices_part, &job, threads);
    run_parts(gradients_part, &job, threads);
}
