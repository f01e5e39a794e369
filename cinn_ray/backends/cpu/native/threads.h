/* The process's thread pool. Workers spin briefly after a job, so that the next one starts at once, then sleep. */

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MOST_THREADS = 256, SPIN_NANOSECONDS = 200000, BITES_PER_SHARE = 8 };
enum { MOST_TASKS_IN_A_BITE = 8 }; /* Signals wait for a bite. Each task is worth a thread's while, so this costs nothing. */
enum { BRIEF_NANOSECONDS = 10000, BRIEF_JOBS = 61 };

/* Each thread starts on the same share of the tasks every time, so its part of the data stays in its cache. */
typedef struct {
    _Alignas(64) _Atomic i64 next;
    i64 end;
} share;

static struct {
    _Alignas(64) _Atomic u32 epoch; /* Odd while a job is open. */
    cinn_tasks tasks;
    void *frame;
    i64 threads, bite;
    _Atomic u32 resting; /* In this epoch, workers sleep without spinning first. */
    _Alignas(64) _Atomic i32 inside;
    _Alignas(64) _Atomic i32 sleepers;
    _Alignas(64) atomic_flag busy;
    i64 started, last_end;
    u64 brief_jobs[BRIEF_JOBS];
    share shares[MOST_THREADS];
} pool;

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static i64 nanoseconds(void) { return read_clock(CLOCK_MONOTONIC); }

/* Says whether a signal handler raised. Only the caller's thread has a `self`. */
static int work(i64 worker, caller *self) {
    for (i64 turn = 0; turn < pool.threads; turn++) {
        share *own = &pool.shares[(worker + turn) % pool.threads];
        while (atomic_load_explicit(&own->next, memory_order_relaxed) < own->end) {
            i64 begin = atomic_fetch_add_explicit(&own->next, pool.bite, memory_order_relaxed);
            if (begin < own->end) pool.tasks(pool.frame, begin, begin + pool.bite < own->end ? begin + pool.bite : own->end, worker);
            if (self && is_interrupted(self)) return 1;
        }
    }
    return 0;
}

static u32 await_job(u32 done) {
    i64 give_up = nanoseconds() + SPIN_NANOSECONDS;
    for (u32 spins = 1;; spins++) {
        u32 epoch = atomic_load(&pool.epoch);
        if (epoch & 1 && epoch != done) return epoch;
        relax();
        if (epoch == atomic_load(&pool.resting) || (spins % 64 == 0 && nanoseconds() > give_up)) {
            atomic_fetch_add(&pool.sleepers, 1);
            syscall(SYS_futex, &pool.epoch, FUTEX_WAIT_PRIVATE, epoch, NULL, NULL, 0);
            atomic_fetch_sub(&pool.sleepers, 1);
            give_up = nanoseconds() + SPIN_NANOSECONDS;
        }
    }
}

static void *serve(void *number) {
    for (u32 epoch = 0;;) {
        epoch = await_job(epoch);
        atomic_fetch_add(&pool.inside, 1);
        /* The caller waits only for those inside, so a job that closed meanwhile must not be touched. */
        if (atomic_load(&pool.epoch) == epoch && (i64)number < pool.threads) work((i64)number, NULL);
        atomic_fetch_sub(&pool.inside, 1);
    }
    return NULL;
}

static void start_workers(i64 count) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* Signals belong to the application's own threads. */
    pthread_t thread;
    while (pool.started < count && pthread_create(&thread, NULL, serve, (void *)(pool.started + 1)) == 0) {
        pthread_detach(thread);
        pool.started++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Waking a thread costs more than a brief job takes, and it would come too late to help. So a job that was brief the
   last time wakes none, unless it follows another at once and there are likely to be more. */
static int work_beside_sleepers(i64 count, caller *self) {
    u64 job = (u64)pool.tasks + count, *known = &pool.brief_jobs[job % BRIEF_JOBS];
    if (*known != job || nanoseconds() - pool.last_end < BRIEF_NANOSECONDS)
        syscall(SYS_futex, &pool.epoch, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
    i64 start = nanoseconds();
    int has_raised = work(0, self);
    pool.last_end = nanoseconds();
    *known = pool.last_end - start < BRIEF_NANOSECONDS ? job : 0;
    return has_raised;
}

static i64 bite_for(i64 count, i64 threads) {
    i64 bite = (count - 1) / (threads * BITES_PER_SHARE) + 1;
    return bite < MOST_TASKS_IN_A_BITE ? bite : MOST_TASKS_IN_A_BITE;
}

static void work_alone(caller *self, cinn_tasks tasks, void *frame, i64 count) {
    for (i64 begin = 0, bite = bite_for(count, 1); begin < count; begin += bite) {
        if (begin) leave_if_interrupted(self);
        tasks(frame, begin, begin + bite < count ? begin + bite : count, 0);
    }
}

/* OpenMP's threads spin for milliseconds after each of a framework's ops, on the cores that ours would need. So a call
   between such ops runs on those threads. The symbols bind if the framework has loaded its library globally. */
__attribute__((weak)) void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);
__attribute__((weak)) int omp_get_max_threads(void), omp_get_thread_num(void);
static int is_forked; /* OpenMP would wait for the parent's threads. */

/* A team of another size would make OpenMP end or start threads. */
static int suits_openmp(const caller *self) {
    return self->may_use_openmp && GOMP_parallel && !is_forked && omp_get_max_threads() == self->call.threads;
}

/* No call can be left from within OpenMP, so signals wait for the kernel's end. */
static void work_in_team(void *unused) {
    if (omp_get_thread_num() < pool.threads) work(omp_get_thread_num(), NULL);
}

static void parallel_for(const cinn_call *call, cinn_tasks tasks, void *frame, i64 count) {
    caller *self = (caller *)call;
    i64 threads = call->threads < count ? call->threads : count;
    threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    /* While another caller has the pool, this one does its own work. Results do not depend on who does it. */
    if (threads < 2 || atomic_flag_test_and_set(&pool.busy)) return work_alone(self, tasks, frame, count);
    pool.tasks = tasks, pool.frame = frame, pool.threads = threads;
    pool.bite = bite_for(count, threads);
    for (i64 worker = 0; worker < threads; worker++) {
        atomic_store_explicit(&pool.shares[worker].next, (count * worker + threads - 1) / threads, memory_order_relaxed);
        pool.shares[worker].end = (count * (worker + 1) + threads - 1) / threads;
    }
    if (suits_openmp(self)) {
        GOMP_parallel(work_in_team, NULL, call->threads, 0);
        return atomic_flag_clear(&pool.busy);
    }
    if (pool.started < threads - 1) start_workers(threads - 1);
    atomic_fetch_add(&pool.epoch, 1);
    int has_raised = atomic_load(&pool.sleepers) ? work_beside_sleepers(count, self) : work(0, self);
    for (i64 worker = 0; has_raised && worker < threads; worker++)
        atomic_store_explicit(&pool.shares[worker].next, pool.shares[worker].end, memory_order_relaxed);
    atomic_fetch_add(&pool.epoch, 1);
    for (u32 spins = 1; atomic_load(&pool.inside); spins++) spins % 4096 ? relax() : (void)sched_yield();
    atomic_flag_clear(&pool.busy);
    if (has_raised) _longjmp(self->unwind, HANDLER_RAISED);
}

/* A forked child has none of the parent's threads. */
static void forget_workers(void) { memset(&pool, 0, sizeof pool), is_forked = 1; }

/* glibc's pthread_atfork lies in a static library, which is not linked in, and calls __register_atfork. */
#pragma weak pthread_atfork
__attribute__((weak)) int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void), void *dso);

__attribute__((constructor)) static void survive_fork(void) {
    if (__register_atfork) __register_atfork(NULL, NULL, forget_workers, NULL);
    else pthread_atfork(NULL, NULL, forget_workers);
}
