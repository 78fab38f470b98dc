// The stem: the encoder's first convolution and max-pool. With so few input channels, Winograd's method would
// save little. A direct convolution also gives equal patches equal outputs, so the max-pool's ties in a
// frame's flat areas stay exact.
#pragma once

#include "filters.h"
#include "matmul.h"
#include "pool.h"

// A frame as floats, channels last, inside a border of zeros.
typedef struct {
    int height, width, channels;
    int step;          // The convolution's stride in pixels: 1 or 2.
    int rows, columns; // The size of the convolution's output.
    ptrdiff_t stride; // Floats from one row to the next.
} Image;

// Rows are convolved SUMS pixels at a time.
INLINE int padded_width(const Image *image) { return ceil_div(image->columns, SUMS) * SUMS; }

static Image make_image(int height, int width, int channels, int step) {
    Image image = {height, width, channels, step, ceil_div(height, step), ceil_div(width, step), 0};
    image.stride = (ptrdiff_t)(padded_width(&image) * step + 2) * channels;
    return image;
}

// Returns the image's size in vectors, with room to load a whole vector at its last float.
INLINE ptrdiff_t image_size(const Image *image) { return (image->height + 2) * image->stride / LANES + 2; }
INLINE ptrdiff_t frame_bytes(const Image *image) {
    return (ptrdiff_t)image->height * image->width * image->channels;
}

NOINLINE void load_image(const Image *image, const uint8_t *restrict frame, float *restrict pixels) {
    ptrdiff_t row = (ptrdiff_t)image->width * image->channels;
    for (int y = 0; y < image->height; y++) {
        float *to = pixels + (y + 1) * image->stride + image->channels;
        for (ptrdiff_t i = 0; i < row; i++) to[i] = frame[y * row + i] / 255.0f;
    }
}

// The filters are [out block][row][column][input].
static void pack_stem(const Conv *conv, const float *weight, vec *filters) {
    for (int output = 0; output < conv->outputs; output++)
        for (int input = 0; input < conv->inputs; input++)
            for (int tap = 0; tap < TAPS; tap++)
                filters[(output / LANES * TAPS + tap) * conv->inputs + input][output % LANES] = *weight++;
}

// The stem filters' gradient is [output][row][vector]. Each vector holds some of a filter row's columns and
// inputs.
INLINE int row_vectors(const Conv *conv) { return ceil_div(3 * conv->inputs, LANES); }
INLINE ptrdiff_t stem_size(const Conv *conv) {
    return (ptrdiff_t)conv->out_blocks * LANES * 3 * row_vectors(conv);
}

static void unpack_stem_gradient(const Conv *conv, const vec *sums, float *gradient) {
    for (int output = 0; output < conv->outputs; output++)
        for (int input = 0; input < conv->inputs; input++)
            for (int tap = 0; tap < TAPS; tap++) {
                int row = output * 3 + tap / 3, i = tap % 3 * conv->inputs + input;
                *gradient++ = sums[conv->filters + row * row_vectors(conv) + i / LANES][i % LANES];
            }
}

// Adds the contribution of one filter row and one input channel to SUMS pixels. Each input is loaded once for
// three taps.
INLINE void add_taps(vec sums[SUMS], const float *inputs, const vec *taps, ptrdiff_t channels, int step) {
    UNROLL for (int x = 0; x < (SUMS - 1) * step + 3; x++) {
        vec input = splat(inputs[x * channels]);
        UNROLL for (int tap = 0; tap < 3; tap++)
            if (x >= tap && (x - tap) % step == 0 && x - tap < SUMS * step)
                sums[(x - tap) / step] += input * taps[tap * channels];
    }
}

INLINE void convolve_row_by(int step, const Image *image, const float *pixels, const vec *filters, vec bias,
                            vec *out) {
    ptrdiff_t channels = image->channels;
    for (int x = 0; x < image->columns; x += SUMS) {
        vec sums[SUMS];
        UNROLL for (int i = 0; i < SUMS; i++) sums[i] = splat(0);
        for (int row = 0; row < 3; row++)
            for (int c = 0; c < channels; c++)
                add_taps(sums, pixels + row * image->stride + x * step * channels + c,
                         filters + row * 3 * channels + c, channels, step);
        UNROLL for (int i = 0; i < SUMS; i++) out[x + i] = sums[i] + bias;
    }
}

// Computes row y of the output. Each stride is compiled separately, so that the sums stay in registers.
NOINLINE void convolve_row(const Image *image, const float *pixels, int y, const vec *filters, vec bias,
                           vec *out) {
    pixels += y * image->step * image->stride;
    if (image->step == 1) convolve_row_by(1, image, pixels, filters, bias, out);
    else convolve_row_by(2, image, pixels, filters, bias, out);
}

// Only three rows of the convolution's output exist at a time: row y is in `rows`, at y modulo 3.
NOINLINE void stem_forward(const Conv *conv, const vec *packed, const Image *image, const float *pixels,
                           vec *rows, int frame, const Map *out, const Map *notes) {
    int stride = padded_width(image);
    for (int block = 0; block < conv->out_blocks; block++) {
        const vec *filters = packed + conv->filters + block * TAPS * conv->inputs;
        for (int y = 0; y < image->rows; y += 2) {
            vec bias = packed[bias_offset(conv) + block], *middle = rows + y % 3 * stride;
            vec *above = y > 0 ? rows + (y - 1) % 3 * stride : NULL;
            vec *below = y + 1 < image->rows ? rows + (y + 1) % 3 * stride : NULL;
            convolve_row(image, pixels, y, filters, bias, middle);
            if (below) convolve_row(image, pixels, y + 1, filters, bias, below);
            pool_row(above, middle, below, image->columns, pixel(out, frame, block, y / 2, 0),
                     notes_row(notes, frame, block, y / 2));
        }
    }
}

#define TOGETHER 4 // Output channels whose gradients are summed side by side.

// For each output of a pooled row, adds its gradient times the input patch that won the max-pool.
INLINE void add_winning_patches(const Conv *conv, const Image *image, const float *pixels, int width,
                                const vec *d_row, const ivec *patches, vec *gradient) {
    int vectors = row_vectors(conv);
    ptrdiff_t stride = image->stride;
    for (int first = 0; first < LANES; first += TOGETHER)
        for (int v = 0; v < vectors; v++) {
            vec sums[TOGETHER][3] = {0};
            for (int x = 0; x < width; x++)
                UNROLL for (int i = 0; i < TOGETHER; i++) {
                    const float *patch = pixels + patches[x][first + i] + v * LANES;
                    UNROLL for (int row = 0; row < 3; row++)
                        sums[i][row] += d_row[x][first + i] * load(patch + row * stride);
                }
            UNROLL for (int i = 0; i < TOGETHER * 3; i++)
                gradient[(first * 3 + i) * vectors + v] += sums[i / 3][i % 3];
        }
}

// Only the max-pool's winners have a gradient, and the input frame needs none, so the unpooled gradient map
// is never built.
NOINLINE void stem_backward(const Conv *conv, vec *sums, const Image *image, const float *pixels,
                            ivec *patches, int frame, const Map *d_out, const Map *notes) {
    int down = image->step * image->stride, across = image->step * image->channels, width = d_out->grid.width;
    for (int block = 0; block < conv->out_blocks; block++) {
        vec total = {0}, *gradient = sums + conv->filters + block * LANES * 3 * row_vectors(conv);
        for (int y = 0; y < d_out->grid.height; y++) {
            const vec *d_row = pixel(d_out, frame, block, y, 0),
                      *row_notes = pixel(notes, frame, block, y, 0);
            for (int x = 0; x < width; x++) {
                ivec note = read_note(row_notes, x);
                patches[x] = ((note >> 2) + 2 * y - 1) * down + ((note & 3) + 2 * x - 1) * across;
                total += d_row[x];
            }
            add_winning_patches(conv, image, pixels, width, d_row, patches, gradient);
        }
        sums[bias_offset(conv) + block] += total;
    }
}
