// 3 x 3 convolutions by Winograd's method, a batch of tiles at a time: transform, multiply, transform back.
#pragma once

#include "products.h"
#include "zeros.h"

// out = conv(rectify ? relu(in) : in) + skip, where skip may be NULL.
INLINE void conv_forward(const Workbench *bench, const Conv *conv, int frames, const Map *in, int rectify,
                         const Map *skip, const Map *out) {
    const vec *bias = bench->packed + bias_offset(conv);
    for (Batch batch = {0}; next_batch(&batch, &in->grid, frames);) {
        read_inputs(in, rectify, &batch, bench->points, NULL);
        forward_products(bench, conv, batch.count, (Upcoming){out, &batch});
        write_outputs(out, &batch, bench->points, bias, NULL, skip);
    }
    clear_overhang(out, frames);
    if (all_zero(bias, conv->out_blocks)) restore_zeros(in, rectify, skip, out, frames);
}

// Computes d_in: the gradient of conv_forward's `in` given d_out, plus d_skip, which may be NULL. That
// gradient is d_out convolved with the flipped filters, so the transformed d_out also serves for the filters'
// gradient. `next_in` is a map of the same shape to prefetch for the next call. Its start may be NULL.
INLINE void conv_backward(const Workbench *bench, const Conv *conv, int frames, const Map *in, int rectify,
                          const Map *d_out, const Map *d_skip, const Map *d_in, const Map *next_in) {
    Batch first = {0};
    next_batch(&first, &in->grid, frames);
    for (Batch batch = first, ahead = first; batch.count; batch = ahead) {
        int more = next_batch(&ahead, &in->grid, frames);
        read_inputs(d_out, 0, &batch, bench->points, bench->sums + bias_offset(conv));
        read_outputs(in, rectify, &batch, bench->input_points);
        backward_products(bench, conv, batch.count,
                          more ? (Upcoming){in, &ahead} : (Upcoming){next_in, &first});
        write_outputs(d_in, &batch, bench->points, NULL, rectify ? in : NULL, d_skip);
    }
    clear_overhang(d_in, frames);
}
