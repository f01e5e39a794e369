/* Blocks run one after another. A block's threads are coroutines, which take turns from barrier to barrier. */

#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

namespace toy {

static i64 block_x, block_y, thread;
static bool is_done;
static const i64 *words;
static ucontext_t scheduler, threads[8];
static char stacks[8][1 << 18];

template <class... P, size_t... I> void call(void (*body)(P...), std::index_sequence<I...>) { body((P)words[I]...); }
template <class... P> void call(void (*body)(P...)) { call(body, std::index_sequence_for<P...>()), is_done = true; }

static void run_grid(void (*enter)(), int count, i64 x, i64 y) {
    for (block_y = 0; block_y < y; block_y++)
        for (block_x = 0; block_x < x; block_x++) {
            for (thread = 0; thread < count; thread++) {
                getcontext(&threads[thread]);
                threads[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
                threads[thread].uc_link = &scheduler;
                makecontext(&threads[thread], enter, 0);
            }
            /* All threads meet the same barriers, so all end in the same round. */
            for (is_done = false; !is_done;)
                for (thread = 0; thread < count; thread++) swapcontext(&scheduler, &threads[thread]);
        }
}

}  // namespace toy

#define INLINE static inline
#define KERNEL(name, threads, ...) static void name##_body(__VA_ARGS__)
#define EXPORT(name, threads)                                         \
    extern "C" void name(i64 x, i64 y, const i64 *words) {            \
        toy::words = words;                                           \
        toy::run_grid([] { toy::call(name##_body); }, threads, x, y); \
    }
#define SHARED(T, name, size) static T name[size]
#define BLOCK_X toy::block_x
#define BLOCK_Y toy::block_y
#define THREAD_X toy::thread
#define BARRIER() swapcontext(&toy::threads[toy::thread], &toy::scheduler)

INLINE b8 arrive(u32 *counter, u32 count) { return (*counter = (*counter + 1) % count) == 0; }
