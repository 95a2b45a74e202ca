// Rows of activations times a matrix: how the work is cut into tiles, and shared among threads.
#pragma once

#include "bfloat16.h"
#include "codes.h"
#include "integers.h"
#include "operands.h"
#include "program.h"

// Rows are cut into blocks and inputs into stretches, so that a stretch of a block stays in the
// cache while a group of panels passes it. AVX-512 reads rows so fast that it needs the L2 cache.
// For narrower vectors the L3 cache keeps up, and longer stretches save on starting and ending tiles.
#define BLOCK_BYTES ((LANES == 16 ? 384 : 1536) * 1024)
#define STRETCH_CHUNKS (LANES == 16 ? 20 : 64)
#define GROUP_PANELS 4
#define MOST_BLOCK_ROWS 384

// What a product keeps in a thread's workspace.
typedef struct {
    union {
        vec widened[STRETCH_CHUNKS * CHUNK][2];
        Levels levels;
    };
    vec sums[GROUP_PANELS][MOST_BLOCK_ROWS][2];
    _Alignas(64) char rows[];
} ProductSpace;

INLINE int64_t most_tile_rows(const Matrix *m) {
    if (by_integers(m)) return INTEGER_ROWS;
    return m->arithmetic == BY_TILE_REGISTERS ? 2 * REGISTER_ROWS : TILE_ROWS;
}

INLINE int64_t gathered_row_bytes(const Matrix *m) {
    return round_up(m->inputs, CHUNK) * (rounds_to_bfloat16(m) ? 2 : 4);
}

INLINE int64_t stretch_chunks(const Matrix *m) {
    const int64_t chunks = parts(m->inputs, CHUNK);
    if (rounds_to_bfloat16(m)) return chunks;
    if (by_integers(m)) return least(chunks, STRIPE_CHUNKS);
    const int64_t unit = is_coded(m) ? STRIPE_CHUNKS : 1;
    return least(chunks, round_up(parts(chunks, parts(chunks, STRETCH_CHUNKS / unit * unit)), unit));
}

static int64_t most_block_rows(const Matrix *m) {
    const int64_t row_bytes = gathered_row_bytes(m), tile = most_tile_rows(m);
    const int64_t stretch_bytes = row_bytes / parts(m->inputs, CHUNK) * stretch_chunks(m);
    const int64_t rows = least(MOST_BLOCK_ROWS, greatest(4 * tile, BLOCK_BYTES / stretch_bytes));
    return least(rows, (WORKSPACE_BYTES - sizeof(ProductSpace)) / row_bytes) / tile * tile;
}

INLINE int has_many_tiles(const Block *block) {
    return !rounds_to_bfloat16(block->matrix) && parts(block->count, TILE_ROWS) >= LEAST_OF_MANY;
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

// As `multiply_stretch`, for one stripe.
static void multiply_stripe_by_integers(const Product *p, const Block *block, ProductSpace *space,
                                        int64_t panel, int64_t chunk, int64_t chunks, const char *ahead) {
    const Matrix *m = block->matrix;
    const int ends = (chunk + chunks) * CHUNK >= m->inputs;
    const int64_t row_bytes = gathered_row_bytes(m), tiles = parts(block->count, INTEGER_ROWS);
    Tile tile = {.weights = (const char *)&space->levels, .chunks = chunks, .continues = chunk > 0,
                 .ahead = ahead, .pace = parts(bytes_before(m, chunks), tiles * chunks * CHUNK / 2)};
    unpack_stripe(m, weights_at(m, panel, chunk), chunks, &space->levels);
    for (int64_t done = 0; done < block->count; done += INTEGER_ROWS) {
        const int64_t rows = least(INTEGER_ROWS, block->count - done), first = block->first + done;
        if (ends) fetch_targets(p, m, panel, first, rows);
        tile.rows = block->integers + done * row_bytes + chunk * rows * CHUNK * sizeof(float);
        tile.sums = space->sums[panel % GROUP_PANELS] + done;
        INTEGER_TILES[rows - 1](m, &tile);
        for (int64_t r = 0; ends && r < rows; r++) {
            const Outliers *outliers = block->outliers + done + r;
            if (outliers->count) add_outliers(m, panel, outliers, tile.sums[r]);
        }
        if (ends) finish_tile(p, m, panel, first, rows, tile.sums);
        tile.ahead += tile.pace * chunks * CHUNK / 2;
    }
}

// A block times `chunks` of a panel from `chunk` on. Its tiles share the fetching of `ahead`.
static void multiply_stretch(const Product *p, const Block *block, ProductSpace *space, int gathers,
                             int64_t panel, int64_t chunk, int64_t chunks, const char *ahead) {
    const Matrix *m = block->matrix;
    if (by_integers(m)) return multiply_stripe_by_integers(p, block, space, panel, chunk, chunks, ahead);
    const int many = has_many_tiles(block), ends = (chunk + chunks) * CHUNK >= m->inputs;
    const int64_t row_bytes = gathered_row_bytes(m);
    // Where the tiles share widened weights, the first one widens them, and has this many rows.
    const int64_t widening = is_coded(m) ? least(block->count, UNPACKING_ROWS) : many * TILE_ROWS;
    int64_t tiles = (widening > 0) + parts(block->count - widening, most_tile_rows(m)), type = m->type;
    Tile tile = {.weights = weights_at(m, panel, chunk), .chunks = chunks, .continues = chunk > 0,
                 .ahead = ahead, .pace = parts(bytes_before(m, chunks), tiles * chunks * CHUNK / 2),
                 .widened = space->widened[0]};
    // A lone tile looks only a little ahead, since the next panel may be another thread's.
    if (tiles == 1) tile.ahead = tile.weights + 2 * PAGE;
    for (int64_t done = 0; tiles; tiles--, tile.ahead += tile.pace * chunks * CHUNK / 2) {
        const int64_t rows = widening && !done ? widening : parts(block->count - done, tiles);
        const int64_t first = block->first + done;
        char *own = space->rows + done * row_bytes;
        if (gathers) gather_tile(p, m, first, rows, own);
        if (ends) fetch_targets(p, m, panel, first, rows);
        tile.rows = own + chunk * rows * CHUNK * sizeof(float);
        tile.sums = chunk || !ends ? space->sums[panel % GROUP_PANELS] + done : space->sums[0];
        if (is_coded(m) && !done) unpacking_tile(m, &tile, rows);
        else if (widening) one_of_many(&tile, rows, type);
        else if (m->arithmetic == IN_FLOAT32) FEW_TILES[rows - 1][type](&tile);
        else if (m->arithmetic == BY_PAIRS) multiply_by_pairs(&tile, rows);
        else multiply_by_registers(&tile, rows);
        if (widening && type != FLOAT32) tile.weights = (const char *)space->widened, type = FLOAT32;
        if (ends) finish_tile(p, m, panel, first, rows, tile.sums);
        done += rows;
    }
}

// Says whether the block's rows are new to the worker's workspace, and so have to be gathered.
INLINE int starts_block(Worker *worker, int64_t index) {
    const int is_new = worker->loop != pool.loop || worker->block != index;
    worker->loop = pool.loop, worker->block = index;
    return is_new;
}

// One block times one group of panels.
static void multiply_group(const void *context, int64_t item, Worker *worker) {
    const Product *p = context;
    const int64_t panels = panel_count(p->blocks->matrix), groups = parts(panels, p->group);
    const int64_t index = quotient(item, groups), first = (item - index * groups) * p->group;
    const Block *block = p->blocks + index;
    const Matrix *m = block->matrix;
    int gathers = starts_block(worker, index);
    if (gathers && m->arithmetic == BY_TILE_REGISTERS) shape_registers();

    // A few rows wait on memory, which is fastest read straight through.
    const int64_t chunks = parts(m->inputs, CHUNK), end = least(panels, first + p->group);
    const int64_t stretch = has_many_tiles(block) || is_coded(m) ? stretch_chunks(m) : chunks;
    for (int64_t chunk = 0; chunk < chunks; chunk += stretch) {
        for (int64_t panel = first; panel < end; panel++, gathers = 0) {
            const char *ahead = weights_at(m, panel + 1, chunk);
            if (panel + 1 == end) {
                ahead = chunk + stretch < chunks ? weights_at(m, first, chunk + stretch)
                                                 : weights_at(m, end, 0);
            }
            multiply_stretch(p, block, (ProductSpace *)worker->workspace, gathers, panel, chunk,
                             least(stretch, chunks - chunk), ahead);
        }
    }
}

INLINE int64_t panels_at_once(const Matrix *m) { return is_coded(m) ? CODED_PANELS_AT_ONCE : PANELS_AT_ONCE; }

static void row_times_coded_panels(const Matrix *m, const float *row, const char **panels,
                                   vec (*sums)[2]) {
    const int64_t chunks = parts(m->inputs, CHUNK), step = stripe_bytes(m);
    Stripes s;
    s.coding = &m->coding, s.row_step = CHUNK, s.sums = sums;
    memset(sums, 0, CODED_PANELS_AT_ONCE * sizeof *sums);
    for (int64_t chunk = 0, start = 0; chunk < chunks; chunk += STRIPE_CHUNKS, start += step) {
        for (int k = 0; k < CODED_PANELS_AT_ONCE; k++) open_stripe(&s, k, panels[k] + start);
        s.chunks = least(chunks - chunk, STRIPE_CHUNKS), s.rows = row + chunk * CHUNK;
        if (by_integers(m)) row_by_integers(m, &s);
        else CODE_FUNCTIONS[m->type].row(&s);
    }
}

static void multiply_one_row(const Product *p, const Block *block, ProductSpace *space, int gathers,
                             int64_t first, int64_t apart) {
    const Matrix *m = block->matrix;
    const int64_t count = panel_count(m), chunks = parts(m->inputs, CHUNK);
    float *row = (float *)(by_integers(m) ? block->integers : space->rows);
    if (gathers && !by_integers(m)) gather_tile(p, m, block->first, 1, row);

    const char *panels[PANELS_AT_ONCE];
    for (int64_t k = 0, panel = first; k < PANELS_AT_ONCE; k++, panel += apart) {
        panels[k] = weights_at(m, panel < count ? panel : first, 0);  // a spare one is not stored
    }
    vec sums[PANELS_AT_ONCE][2];
    if (is_coded(m)) row_times_coded_panels(m, row, panels, sums);
    else if (m->type == BFLOAT16) row_times_panels(row, chunks, panels, sums, BFLOAT16);
    else if (m->type == FLOAT16) row_times_panels(row, chunks, panels, sums, FLOAT16);
    else row_times_panels(row, chunks, panels, sums, FLOAT32);
    for (int64_t k = 0, panel = first; panel < count; k++, panel += apart) {
        if (by_integers(m)) add_outliers(m, panel, block->outliers, sums[k]);
        finish_tile(p, m, panel, block->first, 1, sums + k);
    }
}

// A block of few rows times a few panels. They lie far apart, so that the next item goes on reading
// where each of them ends.
static void multiply_apart(const void *context, int64_t item, Worker *worker) {
    const Product *p = context;
    const int64_t count = panel_count(p->blocks->matrix);
    const int64_t apart = parts(count, panels_at_once(p->blocks->matrix));
    const int64_t index = quotient(item, apart), first = item - index * apart;
    const Block *block = p->blocks + index;
    ProductSpace *space = (ProductSpace *)worker->workspace;
    int gathers = starts_block(worker, index);
    if (block->count == 1) {
        multiply_one_row(p, block, space, gathers, first, apart);
        return;
    }
    // Quantised weights are widened a stripe at a time, which fits in the L1 cache.
    const Matrix *m = block->matrix;
    const int64_t chunks = parts(m->inputs, CHUNK);
    for (int64_t panel = first; panel < count; panel += apart) {
        for (int64_t chunk = 0; chunk < chunks; chunk += STRIPE_CHUNKS, gathers = 0) {
            const int64_t size = least(STRIPE_CHUNKS, chunks - chunk);
            const char *ahead = weights_at(m, panel, chunk) + bytes_before(m, size);
            multiply_stretch(p, block, space, gathers, panel, chunk, size, ahead);
        }
    }
}

// Whether all are single rows of plain matrices, or all are few rows of quantised ones.
static int suit_panels_apart(const Block *blocks, int64_t count) {
    for (const Block *block = blocks; block < blocks + count; block++) {
        const Matrix *m = block->matrix;
        if (is_coded(m) != is_coded(blocks->matrix) || rounds_to_bfloat16(m)) return 0;
        if (is_coded(m) ? has_many_tiles(block) : block->count > 1) return 0;
    }
    return 1;
}

static void share_out_blocks(Product *p, int64_t count) {
    const Matrix *m = p->blocks->matrix;
    const int64_t panels = panel_count(m), fair = count * panels / (4 * pool.threads);
    if (suit_panels_apart(p->blocks, count)) {
        in_parallel(count * parts(panels, panels_at_once(m)), multiply_apart, p);
        return;
    }
    const int has_stretches = has_many_tiles(p->blocks) && stretch_chunks(m) * CHUNK < m->inputs;
    p->group = has_stretches ? greatest(1, least(GROUP_PANELS, fair)) : 1;
    in_parallel(count * parts(panels, p->group), multiply_group, p);
}

// The items are the blocks' rows, which follow one another.
static void block_row_to_integers(const void *context, int64_t item, Worker *worker) {
    const Product *p = context;
    const Block *block = p->blocks;
    while (item >= block->count) item -= block++->count;
    if (!by_integers(block->matrix)) return;
    const int64_t done = item / INTEGER_ROWS * INTEGER_ROWS;
    Piece *tile = (Piece *)(block->integers + done * gathered_row_bytes(block->matrix));
    row_to_integers(block->matrix, source_of(p, block->first + item), worker->workspace, tile + item - done,
                    least(INTEGER_ROWS, block->count - done), block->outliers + item);
}

// Rows that become integers are rounded once for all threads, as many blocks at a time as fit.
static void multiply_blocks(Product p, int64_t count) {
    for (int64_t taken; count; p.blocks += taken, count -= taken) {
        int64_t used = 0, rows = 0;
        for (taken = 0; taken < count; rows += p.blocks[taken++].count) {
            Block *block = p.blocks + taken;
            if (!by_integers(block->matrix)) continue;
            block->outliers = (Outliers *)((char *)pool.shared_workspace + used);
            block->integers = (char *)(block->outliers + block->count);
            used += block->count * (sizeof(Outliers) + gathered_row_bytes(block->matrix));
            if (used > WORKSPACE_BYTES) break;
        }
        if (used) in_parallel(rows, block_row_to_integers, &p);
        share_out_blocks(&p, taken);
    }
}

static void multiply_rows(Product p, const Matrix *m, int64_t rows) {
    Block blocks[parts(rows, most_block_rows(m))];
    p.blocks = blocks;
    multiply_blocks(p, cut_blocks(m, 0, rows, blocks));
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
