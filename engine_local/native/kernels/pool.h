// One set of threads for the process, which share out the items of a loop.
//
// OpenMP would do, but for its barriers: they wait for every thread, so each of a step's hundreds
// of loops stalls while the HTTP layer has one of the cores. Here the caller waits only for items
// that were taken, and does the rest itself.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "simd.h"

typedef void (*Work)(const void *context, int64_t item);

#define SPINS_BEFORE_YIELD 256
#define SPINS_BEFORE_SLEEP 4096

static struct {
    _Alignas(128) _Atomic int64_t left;
    _Alignas(128) _Atomic int64_t done;
    _Alignas(128) Work work;
    const void *context;
    int64_t count;
    _Atomic int helpers, sleepers;
    pthread_mutex_t turn, bed;
    pthread_cond_t alarm;
} pool = {
    .turn = PTHREAD_MUTEX_INITIALIZER,
    .bed = PTHREAD_MUTEX_INITIALIZER,
    .alarm = PTHREAD_COND_INITIALIZER,
};

static void idle(int64_t spins) {
    if (spins >= SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

// A loop cannot end while items of it are held, so its fields are safe to read once some are.
static void take_items(void) {
    for (int64_t left = pool.left; left > 0;) {
        int64_t share = parts(left, 2 * (pool.helpers + 1));
        if (!atomic_compare_exchange_weak(&pool.left, &left, left - share)) continue;
        for (int64_t i = 0; i < share; i++) pool.work(pool.context, pool.count - left + i);
        pool.done += share;
        left = pool.left;
    }
}

static void *help(void *nothing) {
    for (;;) {
        for (int64_t spins = 0; pool.left == 0 && spins < SPINS_BEFORE_SLEEP; spins++) idle(spins);
        if (pool.left == 0) {
            pthread_mutex_lock(&pool.bed);
            pool.sleepers++;
            if (pool.left == 0) pthread_cond_wait(&pool.alarm, &pool.bed);
            pool.sleepers--;
            pthread_mutex_unlock(&pool.bed);
        }
        take_items();
    }
    return nothing;
}

static void in_parallel(int64_t count, Work work, const void *context) {
    if (count == 1) {
        work(context, 0);
        return;
    }
    pthread_mutex_lock(&pool.turn);
    pool.work = work, pool.context = context, pool.count = count, pool.done = 0;
    pool.left = count;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.bed);
        pthread_cond_broadcast(&pool.alarm);
        pthread_mutex_unlock(&pool.bed);
    }
    take_items();
    for (int64_t spins = 0; pool.done < count; spins++) idle(spins);
    pthread_mutex_unlock(&pool.turn);
}

// Grows the pool to `count` threads, the caller included.
void use_threads(int64_t count) {
    pthread_mutex_lock(&pool.turn);
    pthread_t thread;
    while (pool.helpers + 1 < count && pthread_create(&thread, NULL, help, NULL) == 0) pool.helpers++;
    pthread_mutex_unlock(&pool.turn);
}
