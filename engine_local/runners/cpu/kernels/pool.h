// One set of threads for the process, which share out the items of a loop.
//
// OpenMP would do, but for its barriers: they wait for every thread, so each of a step's hundreds
// of loops stalls while the HTTP layer has one of the cores. Here the caller waits only for items
// that were taken, and does the rest itself.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "simd.h"

#define SPINS_BEFORE_YIELD 256
#define SPINS_BEFORE_SLEEP 4096
#define HUGE_PAGE (2 << 20)
#define WORKSPACE_BYTES (8 << 20)  // most of it is never touched

// What a thread has to itself.
typedef struct {
    _Alignas(128) float *workspace;
    int64_t number;
    int64_t loop, block;  // which rows of which product the workspace holds
} Worker;

typedef void (*Work)(const void *context, int64_t item, Worker *worker);

static struct {
    _Alignas(128) _Atomic int64_t left;
    _Alignas(128) _Atomic int64_t done;
    _Alignas(128) Work work;
    const void *context;
    int64_t count, loop;
    _Atomic int threads, sleepers;
    int helpers;
    float *shared_workspace;  // which one loop fills, and the next reads
    unsigned callers_rounding;
    pthread_mutex_t turn, bed;
    pthread_cond_t alarm;
} pool = {
    .turn = PTHREAD_MUTEX_INITIALIZER,
    .bed = PTHREAD_MUTEX_INITIALIZER,
    .alarm = PTHREAD_COND_INITIALIZER,
};

static Worker caller;

// On huge pages, which spread evenly over the L2 cache. Gives null if memory has run out.
static float *new_workspace(void) {
    void *memory;
    if (posix_memalign(&memory, HUGE_PAGE, WORKSPACE_BYTES)) return NULL;
#if defined(MADV_HUGEPAGE)
    madvise(memory, WORKSPACE_BYTES, MADV_HUGEPAGE);
#endif
    return memory;
}

// A fork copies no threads, so the child forgets the helpers and whatever they held.
static void forget_helpers(void) {
    pool.helpers = 0, pool.sleepers = 0, pool.left = 0;
    pthread_mutex_init(&pool.turn, NULL);
    pthread_mutex_init(&pool.bed, NULL);
    pthread_cond_init(&pool.alarm, NULL);
}

// Python calls this once, before all else. Gives 0 if memory has run out.
int64_t start_pool(void) {
    if (!caller.workspace) pthread_atfork(NULL, NULL, forget_helpers);
    if (!caller.workspace) caller.workspace = new_workspace();
    if (!pool.shared_workspace) pool.shared_workspace = new_workspace();
    return caller.workspace && pool.shared_workspace;
}

// Every thread must round alike. Results too small to be normal become zero, since x86 takes a
// hundred times as long over them, and a fading recurrent state is full of them.
#if defined(__x86_64__)
#define OUR_ROUNDING (_MM_MASK_MASK | _MM_FLUSH_ZERO_ON)
static unsigned swap_rounding(unsigned mode) {
    unsigned before = _mm_getcsr();
    _mm_setcsr(mode);
    return before;
}
#else
#define OUR_ROUNDING 0
static unsigned swap_rounding(unsigned mode) { return mode; }
#endif

static void idle(int64_t spins) {
    if (spins >= SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
    _mm_pause();
#endif
}

// A loop cannot end while items of it are held, so its fields are safe to read once some are.
static void take_items(Worker *worker) {
    for (int64_t left = pool.left; left > 0;) {
        int64_t share = parts(left, pool.threads == 1 ? 1 : 2 * pool.threads);
        if (!atomic_compare_exchange_weak(&pool.left, &left, left - share)) continue;
        for (int64_t i = 0; i < share; i++) pool.work(pool.context, pool.count - left + i, worker);
        pool.done += share;
        left = pool.left;
    }
}

static int is_needed(const Worker *worker) { return pool.left > 0 && worker->number < pool.threads; }

static void *help(void *worker) {
    swap_rounding(OUR_ROUNDING);
    for (;;) {
        for (int64_t spins = 0; !is_needed(worker) && spins < SPINS_BEFORE_SLEEP; spins++) idle(spins);
        if (!is_needed(worker)) {
            pthread_mutex_lock(&pool.bed);
            pool.sleepers++;
            while (!is_needed(worker)) pthread_cond_wait(&pool.alarm, &pool.bed);
            pool.sleepers--;
            pthread_mutex_unlock(&pool.bed);
        }
        take_items(worker);
    }
    return NULL;
}

static int add_helper(void) {
    Worker *worker;
    pthread_t thread;
    if (posix_memalign((void **)&worker, _Alignof(Worker), sizeof(Worker))) return 0;
    *worker = (Worker){new_workspace(), .number = pool.helpers + 1};
    if (worker->workspace && pthread_create(&thread, NULL, help, worker) == 0) return ++pool.helpers;
    free(worker->workspace), free(worker);
    return 0;
}

// Each call from Python holds the pool from start to end. `threads` includes the caller.
static void enter_pool(int64_t threads) {
    pthread_mutex_lock(&pool.turn);
    while (pool.helpers + 1 < threads && add_helper()) {}
    pool.threads = greatest(1, least(threads, pool.helpers + 1));
    pool.callers_rounding = swap_rounding(OUR_ROUNDING);
}

static void leave_pool(void) {
    swap_rounding(pool.callers_rounding);
    pthread_mutex_unlock(&pool.turn);
}

static void in_parallel(int64_t count, Work work, const void *context) {
    pool.loop++;
    if (count == 1) {
        work(context, 0, &caller);
        return;
    }
    pool.work = work, pool.context = context, pool.count = count, pool.done = 0;
    pool.left = count;
    if (pool.sleepers && pool.threads > 1) {
        pthread_mutex_lock(&pool.bed);
        pthread_cond_broadcast(&pool.alarm);
        pthread_mutex_unlock(&pool.bed);
    }
    take_items(&caller);
    for (int64_t spins = 0; pool.done < count; spins++) idle(spins);
}

// A call from Python that is one loop.
static void run_loop(int64_t threads, int64_t count, Work work, const void *context) {
    enter_pool(threads);
    in_parallel(count, work, context);
    leave_pool();
}
