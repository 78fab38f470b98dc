// Steps groups of Procgen games in parallel. Each group is one instance of Procgen's library.

#include <stdatomic.h>

#include "simd.h"
#include "threads.h"

typedef struct {
    void *to;
    const void *from;
    size_t bytes;
} Copy;

// This layout must match kernels/games.py.
typedef struct {
    void (*act)(void *games);
    void *games;
    Copy actions, results[3];
} Group;

typedef struct {
    const Group *groups;
    int count;
    atomic_int next;
} Job;

static void copy(Copy one) { memcpy(one.to, one.from, one.bytes); }

// Each thread takes the next free group, because a game that starts a new level takes many times longer.
static void step_some(void *argument, int part, int parts) {
    Job *job = argument;
    for (int index; (index = atomic_fetch_add(&job->next, 1)) < job->count;) {
        const Group *group = job->groups + index;
        copy(group->actions);
        group->act(group->games);
        for (int result = 0; result < 3; result++) copy(group->results[result]);
    }
}

EXPORT void KERNEL(step_games)(const Group *groups, int count, int threads) {
    run_parts(step_some, &(Job){groups, count, 0}, threads);
}
