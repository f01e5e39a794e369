/* Python's signal handlers run during a long call, between kernels and between the tasks of one. */

#include <setjmp.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Declared here so that building needs no Python headers. All are part of CPython's stable ABI. */
int PyErr_CheckSignals(void);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *state);

enum { SIGNAL_NANOSECONDS = 100000000 };
enum { HANDLER_RAISED = 1, HANDLER_FORKED = 2 };

/* A call's thread while it has given up the GIL. */
typedef struct {
    cinn_call call; /* First, so that parallel_for finds the rest from it. */
    void *state;
    i64 signals_due; /* 0 until the clock is first read. */
    int may_use_openmp;
    jmp_buf unwind;  /* A kernel owns nothing, so it can be left at any point. */
} caller;

static i64 read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

/* Taking the GIL can mean a wait of some milliseconds, so only the main thread does, since no other runs handlers. */
static __attribute__((noinline)) int run_handlers(caller *self) {
    pid_t process = getpid();
    if (syscall(SYS_gettid) != process) return 0;
    PyEval_RestoreThread(self->state);
    int has_raised = PyErr_CheckSignals() != 0;
    self->state = PyEval_SaveThread();
    /* The child has no job to close, and will never get the results of the tasks that its parent's workers took. */
    if (getpid() != process) _longjmp(self->unwind, has_raised ? HANDLER_RAISED : HANDLER_FORKED);
    return has_raised;
}

/* Runs the handlers now and then, and says whether one raised. The coarse clock costs a few nanoseconds. */
static int is_interrupted(caller *self) {
    i64 now = read_clock(CLOCK_MONOTONIC_COARSE);
    if (!self->signals_due) self->signals_due = now + SIGNAL_NANOSECONDS;
    if (now < self->signals_due) return 0;
    int has_raised = run_handlers(self);
    self->signals_due = read_clock(CLOCK_MONOTONIC_COARSE) + SIGNAL_NANOSECONDS;
    return has_raised;
}

static void leave_if_interrupted(caller *self) {
    if (is_interrupted(self)) _longjmp(self->unwind, HANDLER_RAISED);
}
