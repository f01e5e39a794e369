/* Runs a whole program in one call from Python, with the GIL released. `launcher.py` writes the programs. */

/* Declared here so that building needs no Python headers. All are part of CPython's stable ABI. */
typedef struct {
    void *buf, *obj;
    i64 len, itemsize;
    int readonly, ndim;
    void *format, *shape, *strides, *suboffsets, *internal;
} Py_buffer;
enum { PyBUF_C_CONTIGUOUS = 0x38 };
int PyObject_GetBuffer(void *object, Py_buffer *view, int flags);
void PyBuffer_Release(Py_buffer *view), PyErr_Clear(void);
void *PyList_GetItem(void *list, i64 position);

enum { NEEDS_A_COPY = -1, INTERRUPTED = -2, STATUS_BITS = 8 };

typedef struct {
    i64 entry, scratch, buffer_count, dim_count;
    i64 operands[]; /* (array, byte offset) for each buffer, then the dims. Array -1 makes the offset an address. */
} step;

typedef struct {
    i64 threads, array_count, step_count;
    i64 steps[];
} program;

/* 0, or a step's status with its number above that. */
static __attribute__((noinline)) i64 run_steps(const program *code, const Py_buffer *arrays, caller *self) {
    const step *next = (const step *)code->steps;
    for (i64 number = 0; number < code->step_count; number++) {
        if (code->step_count > 1) leave_if_interrupted(self);
        void *buffers[next->buffer_count + 1];
        const i64 *operand = next->operands;
        for (i64 slot = 0; slot < next->buffer_count; slot++, operand += 2)
            buffers[slot] = operand[0] < 0 ? (char *)operand[1] : (char *)arrays[operand[0]].buf + operand[1];
        char *scratch = next->scratch < 0 ? NULL : (char *)arrays[code->array_count - 1].buf + next->scratch;
        self->call = (cinn_call){buffers, operand, scratch, code->threads, parallel_for};
        i32 status = ((cinn_entry)next->entry)(&self->call);
        if (status != CINN_OK) return number << STATUS_BITS | status;
        next = (const step *)(operand + next->dim_count);
    }
    return 0;
}

/* INTERRUPTED leaves Python's exception set. A child that a handler forked starts again, since no input has changed. */
static i64 execute(const program *code, const Py_buffer *arrays, caller *self) {
    if (_setjmp(self->unwind) == HANDLER_RAISED) return INTERRUPTED;
    return run_steps(code, arrays, self);
}

/* The last array of the list is the arena, if the program needs one. */
static i64 run(const program *code, void *list, int may_use_openmp) {
    Py_buffer arrays[code->array_count + 1];
    i64 held = 0, result = 0;
    while (held < code->array_count && result == 0) {
        Py_buffer *view = &arrays[held];
        if (PyObject_GetBuffer(PyList_GetItem(list, held), view, PyBUF_C_CONTIGUOUS) != 0) {
            PyErr_Clear();
            result = NEEDS_A_COPY;
        } else {
            held++;
            if ((u64)view->buf & (view->itemsize - 1) && view->len) result = NEEDS_A_COPY;
        }
    }
    if (result == 0) {
        caller self;
        self.state = PyEval_SaveThread(), self.signals_due = 0, self.may_use_openmp = may_use_openmp;
        result = execute(code, arrays, &self);
        PyEval_RestoreThread(self.state);
    }
    while (held) PyBuffer_Release(&arrays[--held]);
    return result;
}

CINN_EXPORT i64 cinn_run(const program *code, void *list) { return run(code, list, 0); }

CINN_EXPORT i64 cinn_run_with_openmp(const program *code, void *list) { return run(code, list, 1); }

/* Sends the workers to sleep until the next job. */
CINN_EXPORT void cinn_rest(void) { atomic_store(&pool.resting, atomic_load(&pool.epoch) & ~1u); }
