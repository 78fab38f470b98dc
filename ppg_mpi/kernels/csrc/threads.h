// run_parts(work, job, parts) calls work(job, part, parts) for every part in parallel, and waits for all of
// them. Every kernel divides its work so that its result is bit-identical for any number of parts.
#pragma once

#include <stdint.h>

typedef void part_fn(void *job, int part, int parts);

// Part p of `count` items is [part_start(count, p, parts), part_start(count, p + 1, parts)).
static inline int64_t part_start(int64_t count, int part, int parts) { return count * part / parts; }

#ifdef _OPENMP

// If torch has loaded the same OpenMP runtime, this reuses torch's threads, so they do not spin and compete
// with ours.
static inline void run_parts(part_fn *work, void *job, int parts) {
    if (parts == 1) {
        work(job, 0, 1);
        return;
    }
#pragma omp parallel for num_threads(parts)
    for (int part = 0; part < parts; part++) work(job, part, parts);
}

#else

#include <pthread.h>

typedef struct {
    part_fn *work;
    void *job;
    int part, parts;
} PartCall;

// Hands the later parts to a new thread, and does one itself.
static inline void *run_parts_from(void *argument) {
    PartCall *call = argument, rest = *call;
    pthread_t thread;
    int more = ++rest.part < rest.parts;
    int started = more && pthread_create(&thread, NULL, run_parts_from, &rest) == 0;
    call->work(call->job, call->part, call->parts);
    if (started) pthread_join(thread, NULL);
    else if (more) run_parts_from(&rest);
    return NULL;
}

static inline void run_parts(part_fn *work, void *job, int parts) {
    run_parts_from(&(PartCall){work, job, 0, parts});
}

#endif
