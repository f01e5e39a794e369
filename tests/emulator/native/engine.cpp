// The threads of a block are fibers, which switch at barriers and shuffles.
#include "engine.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

// Save this stack in *from and go on with `to`. Unlike swapcontext, it makes no system call.
extern "C" void simt_switch(void** from, void* to);
asm(R"(
    .pushsection .text
simt_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
    .popsection
)");

namespace simt {

Index thread_index, block_index, block_size, grid_size;

namespace {

constexpr unsigned WIDEST_WARP = 64, SAVED_REGISTERS = 6;
constexpr size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 4096;

enum class Stop { shuffle, barrier, end };

struct Fiber {
    void **stack_top, *stack;
    Index index;
    Stop stop;
    size_t place;
    unsigned long sent, received;
    int distance;
};

Fiber fibers[MAX_THREADS], *running;
void* scheduler_stack;
const Kernel* running_kernel;
const long* running_arguments;
unsigned warp;
std::mt19937_64 order;

// A hash of the whole call chain, since a helper that holds a barrier may be called from two branches.
size_t current_place() {
    size_t place = 0;
    for (auto frame = (size_t*)__builtin_frame_address(0); frame; frame = (size_t*)frame[0])
        place = place * 1000003 + frame[1];
    return place;
}

void stop_at(Stop stop, size_t place) {
    running->stop = stop;
    running->place = place;
    simt_switch(&running->stack, scheduler_stack);
}

void fiber_main() {
    running_kernel->enter(running_arguments);
    stop_at(Stop::end, 0);
}

Index unflatten(size_t flat, Index size) {
    return {unsigned(flat % size.x), unsigned(flat / size.x % size.y), unsigned(flat / size.x / size.y)};
}

void** map_stack(unsigned thread) {
    auto base = (char*)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(base, GUARD_BYTES, PROT_NONE);
    return (void**)(base + STACK_BYTES - thread % 61 * 320);  // Staggered, or all would share a few cache sets.
}

void rewind(Fiber& fiber) {
    fiber.stack_top[-1] = nullptr;  // The return address of fiber_main.
    fiber.stack_top[-2] = (void*)fiber_main;
    fiber.stack_top[-3] = nullptr;  // The frame pointer, which ends the call chain.
    fiber.stack = fiber.stack_top - 2 - SAVED_REGISTERS;
}

bool stopped_together(const Fiber* first, unsigned count) {
    return std::all_of(first, first + count, [&](const Fiber& fiber) { return fiber.place == first->place; });
}

// Run a warp to its next barrier or its end, so that it gets as far ahead of the others as it legally can.
bool advance_warp(Fiber* lanes, unsigned count) {
    unsigned turns[WIDEST_WARP];
    std::iota(turns, turns + count, 0);
    std::shuffle(turns, turns + count, order);
    while (true) {
        for (unsigned turn = 0; turn < count; turn++) {
            running = &lanes[turns[turn]];
            thread_index = running->index;
            simt_switch(&scheduler_stack, running->stack);
        }
        if (!stopped_together(lanes, count)) return false;
        if (lanes->stop != Stop::shuffle) return true;
        for (unsigned lane = 0; lane < count; lane++) {
            unsigned source = (lane ^ lanes[lane].distance) % warp;
            lanes[lane].received = source < count ? lanes[source].sent : ~0ul;
        }
    }
}

bool run_block(unsigned threads) {
    std::for_each(fibers, fibers + threads, rewind);
    unsigned warps[MAX_THREADS], count = (threads + warp - 1) / warp;
    std::iota(warps, warps + count, 0);
    do {
        std::shuffle(warps, warps + count, order);
        for (unsigned turn = 0; turn < count; turn++) {
            unsigned first = warps[turn] * warp;
            if (!advance_warp(fibers + first, std::min(warp, threads - first))) return false;
        }
        if (!stopped_together(fibers, threads)) return false;
    } while (fibers->stop == Stop::barrier);
    return true;
}

// While it lives, a crash of this thread jumps to `landing`.
class CrashCatcher {
public:
    static inline thread_local sigjmp_buf* landing;

    explicit CrashCatcher(sigjmp_buf* target) {
        landing = target;
        stack_t stack = {handler_stack, 0, sizeof handler_stack};
        sigaltstack(&stack, &previous_stack);
        struct sigaction action = {};
        action.sa_handler = on_signal;
        action.sa_flags = SA_ONSTACK | SA_NODEFER;
        for (int signal : SIGNALS) sigaction(signal, &action, &previous_actions[signal]);
    }

    ~CrashCatcher() {
        for (int signal : SIGNALS) sigaction(signal, &previous_actions[signal], nullptr);
        sigaltstack(&previous_stack, nullptr);
        landing = nullptr;
    }

private:
    static constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    static inline char handler_stack[1 << 16];
    static inline struct sigaction previous_actions[NSIG];
    stack_t previous_stack;

    static void on_signal(int signal) {
        if (landing) siglongjmp(*landing, signal);
        sigaction(signal, &previous_actions[signal], nullptr);  // Another thread crashed: let it do so again.
    }
};

}  // namespace

void wait_at_barrier() { stop_at(Stop::barrier, current_place()); }

unsigned long shuffle_xor(unsigned long bits, int distance) {
    running->sent = bits;
    running->distance = distance;
    stop_at(Stop::shuffle, current_place());
    return running->received;
}

void restart_order() { order.seed(); }

Fault run_grid(const Program& program, const Kernel& kernel, Index grid, Index block, const long* arguments) {
    warp = program.warp;
    running_kernel = &kernel;
    running_arguments = arguments;
    grid_size = grid;
    block_size = block;
    for (unsigned thread = 0; thread < volume(block); thread++) {
        if (!fibers[thread].stack_top) fibers[thread].stack_top = map_stack(thread);
        fibers[thread].index = unflatten(thread, block);
    }
    std::vector<size_t> blocks(volume(grid));
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), order);

    sigjmp_buf landing;
    CrashCatcher catcher(&landing);
    switch (sigsetjmp(landing, 0)) {
        case 0: break;
        case SIGSEGV:
        case SIGBUS: return Fault::bad_address;
        default: return Fault::trap;
    }
    for (size_t flat : blocks) {
        block_index = unflatten(flat, grid);
        std::fill(program.shared_begin, program.shared_end, POISON);
        if (!run_block(volume(block))) return Fault::divergence;
    }
    return Fault::none;
}

}  // namespace simt
