// A GRU or an LSTM over sequences, with its state cleared at each episode's end, forward and backward.
// This file does only the sequential part, and recurrent.py does the rest as whole matrix products. Arrays
// are [time][sequence][...], and the gates are in torch's order. Nothing here allocates memory or checks its
// arguments.

#include "dense.h"
#include "mlp/activations.h"

// This layout must match recurrent.py.
typedef struct {
    int64_t is_lstm, length, sequences, size;
    const uint8_t *done;
    // On entry to the forward pass, the inputs' contribution to each gate. Afterwards, the activated gates.
    float *gates;
    float *previous; // The output that each step starts from.
    // For an LSTM, the cell that each step starts from. For a GRU, the state's contribution to the NEW gate.
    float *notes;
} Recurrence;

enum { INPUT, FORGET, CANDIDATE, OUTPUT };
enum { RESET, UPDATE, NEW };

// Up to LANES units of one step of one sequence.
typedef struct {
    int64_t size, first;
} Units;

INLINE vec get(const float *row, int gate, Units at) { return load_some(row + gate * at.size + at.first, at.size - at.first); }
INLINE void put(float *row, int gate, Units at, vec x) { store_some(row + gate * at.size + at.first, at.size - at.first, x); }
INLINE vec tanh_of(vec x) { return activate(TANH, x).output; }

INLINE vec sigmoid_of(vec x) {
    vec small = decay(blend(x > 0, -x, x));
    return blend(x > 0, splat(1), small) / (1 + small);
}

// `state` is [part][sequence][unit], where part 0 is the output and an LSTM's part 1 is the cell. It is
// overwritten with the state after the last step. `products` is scratch space for one step's gates.
EXPORT void KERNEL(recurrent_forward)(const Recurrence *job, const float *weight, const float *bias, float *state,
                                      float *products, float *outputs) {
    int64_t size = job->size, width = size * (job->is_lstm ? 4 : 3), sequences = job->sequences;
    for (int64_t time = 0; time < job->length; time++) {
        KERNEL(dense_forward)(sequences, size, width, state, weight, products, 1);
        for (int64_t sequence = 0; sequence < sequences; sequence++) {
            int64_t step = time * sequences + sequence;
            float *gates = job->gates + step * width, *recurrent = products + sequence * width;
            float *hidden = state + sequence * size;
            for (int64_t i = 0; i < width; i++) recurrent[i] += bias[i];
            for (Units at = {size, 0}; at.first < size; at.first += LANES) {
                vec before = get(hidden, 0, at), output, note;
#define SUM_AT(gate) (get(gates, gate, at) + get(recurrent, gate, at))
                if (job->is_lstm) {
                    float *cell = hidden + sequences * size;
                    vec input = sigmoid_of(SUM_AT(INPUT)), forget = sigmoid_of(SUM_AT(FORGET));
                    vec candidate = tanh_of(SUM_AT(CANDIDATE)), shown = sigmoid_of(SUM_AT(OUTPUT));
                    note = get(cell, 0, at);
                    vec after = forget * note + input * candidate;
                    output = shown * tanh_of(after);
                    put(gates, INPUT, at, input), put(gates, FORGET, at, forget);
                    put(gates, CANDIDATE, at, candidate), put(gates, OUTPUT, at, shown);
                    put(cell, 0, at, job->done[step] ? splat(0) : after);
                } else {
                    vec reset = sigmoid_of(SUM_AT(RESET)), update = sigmoid_of(SUM_AT(UPDATE));
                    note = get(recurrent, NEW, at);
                    vec new = tanh_of(get(gates, NEW, at) + reset * note);
                    output = new + update * (before - new);
                    put(gates, RESET, at, reset), put(gates, UPDATE, at, update), put(gates, NEW, at, new);
                }
                put(job->previous + step * size, 0, at, before);
                put(job->notes + step * size, 0, at, note);
                put(outputs + step * size, 0, at, output);
                put(hidden, 0, at, job->done[step] ? splat(0) : output);
            }
        }
    }
}

// Computes the gradients of the inputs' and of the state's contributions to the gates. For an LSTM they are
// equal, and `d_inputs` and `d_recurrent` are the same pointer. `d_state` starts as zeros, and ends as the
// gradient of the initial state. `transposed` is the recurrent weights as [unit][gate], and `products` is
// scratch space for one step's outputs.
EXPORT void KERNEL(recurrent_backward)(const Recurrence *job, const float *transposed, const float *d_outputs,
                                       float *d_state, float *products, float *d_inputs, float *d_recurrent) {
    int64_t size = job->size, width = size * (job->is_lstm ? 4 : 3), sequences = job->sequences;
    for (int64_t time = job->length - 1; time >= 0; time--) {
        for (int64_t sequence = 0; sequence < sequences; sequence++) {
            int64_t step = time * sequences + sequence;
            const float *gates = job->gates + step * width;
            float *d_hidden = d_state + sequence * size, *d_in = d_inputs + step * width, *d_own = d_recurrent + step * width;
            for (Units at = {size, 0}; at.first < size; at.first += LANES) {
                vec d_output = get(d_outputs + step * size, 0, at), note = get(job->notes + step * size, 0, at);
                if (!job->done[step]) d_output += get(d_hidden, 0, at);
                if (job->is_lstm) {
                    float *d_cell = d_hidden + sequences * size;
                    vec input = get(gates, INPUT, at), forget = get(gates, FORGET, at);
                    vec candidate = get(gates, CANDIDATE, at), shown = get(gates, OUTPUT, at);
                    vec squashed = tanh_of(forget * note + input * candidate);
                    vec d_after = d_output * shown * (1 - squashed * squashed);
                    if (!job->done[step]) d_after += get(d_cell, 0, at);
                    put(d_in, INPUT, at, d_after * candidate * input * (1 - input));
                    put(d_in, FORGET, at, d_after * note * forget * (1 - forget));
                    put(d_in, CANDIDATE, at, d_after * input * (1 - candidate * candidate));
                    put(d_in, OUTPUT, at, d_output * squashed * shown * (1 - shown));
                    put(d_cell, 0, at, d_after * forget);
                    put(d_hidden, 0, at, splat(0));
                } else {
                    vec reset = get(gates, RESET, at), update = get(gates, UPDATE, at), new = get(gates, NEW, at);
                    vec d_new = d_output * (1 - update) * (1 - new * new);
                    vec d_reset = d_new * note * reset * (1 - reset);
                    vec d_update = d_output * (get(job->previous + step * size, 0, at) - new) * update * (1 - update);
                    put(d_in, RESET, at, d_reset), put(d_in, UPDATE, at, d_update), put(d_in, NEW, at, d_new);
                    put(d_own, RESET, at, d_reset), put(d_own, UPDATE, at, d_update), put(d_own, NEW, at, d_new * reset);
                    put(d_hidden, 0, at, d_output * update);
                }
            }
        }
        KERNEL(dense_forward)(sequences, width, size, d_recurrent + time * sequences * width, transposed, products, 1);
        for (int64_t i = 0; i < sequences * size; i++) d_state[i] += products[i];
    }
}
