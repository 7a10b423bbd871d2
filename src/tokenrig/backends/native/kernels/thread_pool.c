// Runs a list of operations, one after the other, on a pool of threads.
//
// There is no barrier and no leader. An operation is over when its tasks are done, whoever did
// them, and the thread that does the last one starts the next operation. So a thread that is
// asleep or has no core holds nobody up, unless it has begun on the present operation.
//
// Each thread has a range of the tasks, which it takes from the front, so that it reads weights in
// order. When its own are gone it takes others' from the back.

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include "ops.h"

enum {
    // A waiting thread spins, then offers its core to others, and then sleeps.
    SPIN_NS = 5000,
    YIELD_NS = 100000,
    STACK_BYTES = 1 << 20,
    // A phase is one run of an operation. Its number is kept in the high bits of a word.
    PHASE_SHIFT = 40,
    COUNT_BITS = 20,
    COUNT_MASK = (1 << COUNT_BITS) - 1,
};

typedef struct Pool Pool;

typedef struct {
    // The phase, and how many of this thread's claims are taken from the front and from the back.
    // Counts of an earlier phase stand for none, so nobody has to reset them.
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t taken;
    Pool *pool;
    pthread_t handle;
} Thread;

struct Pool {
    // The phase and its number of claims, which is 0 between steps.
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t current;
    // These belong to the phase. Only a thread that holds one of its claims may read them.
    const Op *op, *end;
    Work work;
    // A claim is one task, unless there are more than its bits can count.
    int tasks, tasks_a_claim;

    _Alignas(2 * CACHE_LINE) atomic_int unfinished;
    _Alignas(2 * CACHE_LINE) atomic_int sleepers;
    atomic_int closing;
    int count;
    Thread *threads;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
};

static int claims_of(uint64_t phase) { return phase & COUNT_MASK; }

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void publish(Pool *pool, int claims) {
    pool->current = ((pool->current >> PHASE_SHIFT) + 1) << PHASE_SHIFT | claims;
    if (pool->sleepers) {
        pthread_mutex_lock(&pool->mutex);
        pthread_mutex_unlock(&pool->mutex);
        pthread_cond_broadcast(&pool->changed);
    }
}

static uint64_t await_change(Pool *pool, uint64_t seen) {
    int64_t began = 0, waited = 0;
    while (waited < YIELD_NS) {
        for (int i = 0; i < 16; i++) {
            uint64_t phase = pool->current;
            if (phase != seen) return phase;
            relax();
        }
        if (waited > SPIN_NS) sched_yield();
        int64_t now = now_ns();
        began = began ? began : now;
        waited = now - began;
    }
    pthread_mutex_lock(&pool->mutex);
    pool->sleepers++;
    while (pool->current == seen)
        pthread_cond_wait(&pool->changed, &pool->mutex);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->mutex);
    return pool->current;
}

// Starts the first operation from `op` on that has tasks to share, and runs those before it.
static void start_from(Pool *pool, const Op *op, int thread) {
    const Step *step = pool->work.step;
    for (; op < pool->end; op++) {
        int tokens = op->outputs_only ? step->output_count : step->token_count;
        Work work = {step, op->arguments, tokens, pool->count};
        int tasks = tokens ? op->kernel->count(&work) : 0;
        if (tasks == 1) op->kernel->run(&work, (Task){0, -1, thread});
        if (tasks <= 1) continue;
        pool->op = op;
        pool->work = work;
        pool->tasks = tasks;
        pool->tasks_a_claim = ceil_div(tasks, COUNT_MASK);
        int claims = ceil_div(tasks, pool->tasks_a_claim);
        atomic_store_explicit(&pool->unfinished, claims, memory_order_relaxed);
        publish(pool, claims);
        return;
    }
    publish(pool, 0);
}

// Runs what is left of `owner`'s claims. Returns how many that was.
static int run_claims(Pool *pool, uint64_t phase, int owner, int thread) {
    int start = share_start(claims_of(phase), owner, pool->count), done = 0;
    int end = share_start(claims_of(phase), owner + 1, pool->count), own = owner == thread;
    _Atomic uint64_t *word = &pool->threads[owner].taken;
    uint64_t seen = *word;
    // While a claim is left, the phase can't end. So if the exchange succeeds, it has not.
    while (pool->current == phase) {
        uint64_t number = phase >> PHASE_SHIFT;
        uint64_t taken = seen >> PHASE_SHIFT == number ? seen : number << PHASE_SHIFT;
        int front = start + (taken >> COUNT_BITS & COUNT_MASK), back = end - (taken & COUNT_MASK);
        if (front >= back) break;
        taken += own ? 1 << COUNT_BITS : 1;
        if (!atomic_compare_exchange_weak(word, &seen, taken)) continue;
        seen = taken;
        int claim = own ? front : back - 1, each = pool->tasks_a_claim;
        int next = front + 1 == back ? -1 : (own ? claim + 1 : claim - 1) * each;
        for (int task = claim * each; task < min_int(pool->tasks, (claim + 1) * each); task++) {
            pool->op->kernel->run(&pool->work, (Task){task, next, thread});
        }
        done++;
    }
    return done;
}

static void take_part(Pool *pool, uint64_t phase, int thread) {
    for (int i = 0; i < pool->count && pool->current == phase; i++) {
        int done = run_claims(pool, phase, (thread + i) % pool->count, thread);
        if (done && atomic_fetch_sub(&pool->unfinished, done) == done) {
            start_from(pool, pool->op + 1, thread);
        }
    }
}

static void *serve(void *argument) {
    Thread *self = argument;
    Pool *pool = self->pool;
    for (uint64_t phase = pool->current; !pool->closing; phase = await_change(pool, phase)) {
        if (claims_of(phase)) take_part(pool, phase, self - pool->threads);
    }
    return NULL;
}

// The calling thread is one of the pool's. One call at a time.
EXPORT void pool_run(Pool *pool, const Op *ops, int count, const Step *step) {
    // Phase numbers wrap round, so no thread's word may keep a very old one.
    for (int i = 0; i < pool->count; i++) {
        atomic_store_explicit(&pool->threads[i].taken, pool->current, memory_order_relaxed);
    }
    pool->end = ops + count;
    pool->work.step = step;
    start_from(pool, ops, 0);
    for (uint64_t phase = pool->current; claims_of(phase); phase = await_change(pool, phase)) {
        take_part(pool, phase, 0);
    }
}

static void close_pool(Pool *pool, int started) {
    pool->closing = 1;
    publish(pool, 0);
    for (int i = 1; i < started; i++)
        pthread_join(pool->threads[i].handle, NULL);
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->mutex);
    free(pool->threads);
    free(pool);
}

EXPORT void pool_close(Pool *pool) { close_pool(pool, pool->count); }

// Null if the system refuses the memory or the threads.
EXPORT Pool *pool_open(int count) {
    Pool *pool = aligned_alloc(_Alignof(Pool), sizeof(Pool));
    Thread *threads = aligned_alloc(_Alignof(Thread), count * sizeof(Thread));
    if (!pool || !threads) {
        free(pool);
        free(threads);
        return NULL;
    }
    *pool = (Pool){.count = count, .threads = threads};
    for (int i = 0; i < count; i++)
        threads[i] = (Thread){.pool = pool};
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->changed, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int started = 1;
    for (; started < count; started++) {
        if (pthread_create(&threads[started].handle, &attributes, serve, &threads[started])) break;
    }
    pthread_attr_destroy(&attributes);
    if (started == count) return pool;
    close_pool(pool, started);
    return NULL;
}
