// Rows of activations times a matrix, with what follows: bias, activation and residual.
#pragma once

#include "bfloat16.h"
#include "functions.h"
#include "program.h"

#define BLOCK_BYTES (384 * 1024)  // of activations, which stay in the L2 cache as panels pass

// Rows that one matrix multiplies.
typedef struct {
    const Matrix *matrix;
    int64_t first, count;
} Block;

// The blocks' matrices all have one shape.
typedef struct {
    const Block *blocks;
    const float *source;
    float *target;
    int64_t source_stride, target_stride;
    const int64_t *gathers;   // if set, row i comes from row gathers[i] / share of the source
    const int64_t *scatters;  // if set, row i goes to row scatters[i] of the target
    int64_t share, adds;
    Activation activation;
} Product;

INLINE int64_t most_tile_rows(const Matrix *m) {
    return m->arithmetic == BY_TILE_REGISTERS ? 2 * REGISTER_ROWS : TILE_ROWS;
}

INLINE int64_t gathered_row_bytes(const Matrix *m) {
    return round_up(m->inputs, CHUNK) * (m->arithmetic == IN_FLOAT32 ? 4 : 2);
}

static int64_t most_block_rows(const Matrix *m) {
    const int64_t row_bytes = gathered_row_bytes(m), tile = most_tile_rows(m);
    const int64_t tiles = greatest(4, BLOCK_BYTES / row_bytes / tile);
    return tile * least(tiles, WORKSPACE_BYTES / row_bytes / tile);
}

// Cuts rows into even blocks, and gives their number.
static int64_t cut_blocks(const Matrix *m, int64_t first, int64_t rows, Block *blocks) {
    const int64_t count = parts(rows, most_block_rows(m));
    for (int64_t i = 0, done = 0; i < count; done += blocks[i++].count) {
        int64_t even = round_up(parts(rows - done, count - i), most_tile_rows(m));
        blocks[i] = (Block){m, first + done, least(even, rows - done)};
    }
    return count;
}

// Copies a tile's rows into the order that it reads them in.
static void gather_tile(const Product *p, const Matrix *m, int64_t first, int64_t rows, void *to) {
    const int64_t inputs = m->inputs, padded = round_up(inputs, CHUNK), rounds = m->arithmetic != IN_FLOAT32;
    for (int64_t r = 0; r < rows; r++) {
        const int64_t row = p->gathers ? p->gathers[first + r] / p->share : first + r;
        const float *from = p->source + row * p->source_stride;
        for (int64_t i = 0; i < padded; i += LANES) {
            const int64_t place = (i & -CHUNK) * rows + r * CHUNK + (i & (CHUNK - 1));
            const vec some = load_some(from + i, inputs - i, 0);
            if (rounds) store_bfloat16((uint16_t *)to + place, some);
            else store((float *)to + place, some);
        }
    }
}

INLINE float *target_of(const Product *p, int64_t row) {
    return p->target + (p->scatters ? p->scatters[row] : row) * p->target_stride;
}

static void finish_tile(const Product *product, const Matrix *m, int64_t panel, int64_t first,
                        int64_t rows, vec (*sums)[2]) {
    const Product p = *product;  // a copy, which the stores below cannot be thought to change
    const int64_t column = panel * outputs_per_panel(m), room = m->outputs - column;
    const int64_t gated = m->gated;
    const float *bias = m->bias ? m->bias + panel * PAIR : NULL;
    for (int64_t r = 0; r < rows; r++) {
        float *to = target_of(&p, first + r) + column;
        vec low = sums[r][0], high = sums[r][1];
        if (bias) low += load(bias), high += load(bias + LANES);
        if (gated) {
            store_some(to, room, activate_gated(&p.activation, low, high));
            continue;
        }
        if (p.activation.kind != IDENTITY) {
            low = activate(&p.activation, low), high = activate(&p.activation, high);
        }
        if (p.adds) low += load_some(to, room, 0), high += load_some(to + LANES, room - LANES, 0);
        store_some(to, room, low), store_some(to + LANES, room - LANES, high);
    }
}

// One block by one panel. Its tiles share the job of fetching the next panel.
static void multiply_panel(const void *context, int64_t item, Worker *worker) {
    const Product *p = context;
    const int64_t panels = panel_count(p->blocks->matrix), index = item / panels, panel = item % panels;
    const Block *block = p->blocks + index;
    const Matrix *m = block->matrix;
    const int64_t chunks = parts(m->inputs, CHUNK), bytes = panel_bytes(m);
    const int gathered = worker->loop == pool.loop && worker->block == index;
    worker->loop = pool.loop, worker->block = index;
    if (!gathered && m->arithmetic == BY_TILE_REGISTERS) shape_registers();

    int64_t tiles = parts(block->count, most_tile_rows(m));
    _Alignas(64) vec sums[2 * REGISTER_ROWS][2];
    Tile tile = {.weights = m->panels + panel * bytes, .chunks = chunks, .sums = sums};
    tile.ahead = tile.weights + bytes, tile.pace = parts(2 * PAIR * weight_bytes(m->type), tiles);
    for (int64_t done = 0; tiles; tiles--, tile.ahead += tile.pace * chunks * CHUNK / 2) {
        const int64_t rows = parts(block->count - done, tiles), first = block->first + done;
        char *own = (char *)worker->workspace + done * gathered_row_bytes(m);
        if (!gathered) gather_tile(p, m, first, rows, own);
        tile.rows = own;
        if (m->arithmetic == IN_FLOAT32) FLOAT32_TILES[rows - 1][m->type](&tile);
        else if (m->arithmetic == BY_PAIRS) multiply_by_pairs(&tile, rows);
        else multiply_by_registers(&tile, rows);
        finish_tile(p, m, panel, first, rows, sums);
        done += rows;
    }
}

static void multiply_blocks(const Product *p, int64_t count) {
    in_parallel(count * panel_count(p->blocks->matrix), multiply_panel, p);
}

static void multiply_rows(Product p, const Matrix *m, int64_t rows) {
    Block blocks[parts(rows, most_block_rows(m))];
    p.blocks = blocks;
    multiply_blocks(&p, cut_blocks(m, 0, rows, blocks));
}

typedef struct {
    Matrix matrix;
    Activation activation;
    Buffer source, target;
    int64_t adds;
} Project;

void project(const Project *s, Batch *batch) {
    Product p = {.source = row_of(batch, s->source, 0), .source_stride = s->source.stride,
                 .target = row_of(batch, s->target, 0), .target_stride = s->target.stride,
                 .adds = s->adds, .activation = s->activation};
    multiply_rows(p, &s->matrix, batch->tokens);
}

// For the head: some rows of `source`, [any, inputs], to `target`, [count, outputs].
void project_picked(int64_t threads, const Matrix *m, const Activation *activation,
                    const float *source, const int64_t *picks, int64_t count, float *target) {
    Product p = {.source = source, .source_stride = m->inputs, .gathers = picks, .share = 1,
                 .target = target, .target_stride = m->outputs, .activation = *activation};
    enter_pool(threads);
    multiply_rows(p, m, count);
    leave_pool();
}
