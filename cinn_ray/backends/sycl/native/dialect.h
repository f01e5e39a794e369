/* SYCL, with oneAPI's extensions for a kernel's position and its shared memory. Each kernel is exported as a host
   function that puts it on a queue, and gives the text of an error or nothing. */

#include <math.h>

/* All of sycl.hpp would double the time to compile. */
#include <sycl/atomic_ref.hpp>
#include <sycl/ext/oneapi/free_function_queries.hpp>
#include <sycl/ext/oneapi/group_local_memory.hpp>
#include <sycl/group_algorithm.hpp>
#include <sycl/group_barrier.hpp>
#include <sycl/queue.hpp>

#define INLINE static inline __attribute__((always_inline))
#define KERNEL(name, threads, ...) INLINE void name##_body(__VA_ARGS__)
#define EXPORT(name, threads)                                                                                   \
    extern "C" __attribute__((visibility("default"))) const char *name(sycl::queue *queue, u64 x, u64 y, const i64 *words) { \
        return SUBMIT<name##_body, threads>(name##_body, *queue, x, y, words);                                  \
    }
#define ITEM sycl::ext::oneapi::this_work_item::get_nd_item<2>()
#define SHARED(T, name, size) auto &name = *sycl::ext::oneapi::group_local_memory_for_overwrite<T[size]>(ITEM.get_group())
#define BLOCK_X ITEM.get_group(1)
#define BLOCK_Y ITEM.get_group(0)
/* Not get_local_id: Intel's CPU runtime 2025.3 turns a test such as `id - n < 0` into wrong loop bounds. SYCL does not
   promise either that local ids follow the lanes, as `exchange` needs. */
#define THREAD_X (ITEM.get_sub_group().get_group_linear_id() * WARP + ITEM.get_sub_group().get_local_linear_id())
#define BARRIER() sycl::group_barrier(ITEM.get_group())
#define memcpy __builtin_memcpy

template <class T> INLINE T exchange(T value, int distance) {
    return sycl::permute_group_by_xor(ITEM.get_sub_group(), value, distance);
}

INLINE b8 arrive(u32 *counter, u32 count) {
    sycl::atomic_ref<u32, sycl::memory_order::acq_rel, sycl::memory_scope::device> arrivals(*counter);
    const b8 is_last = arrivals.fetch_add(1) == count - 1;
    if (is_last) arrivals.store(0);
    return is_last;
}

template <auto body, class... P, size_t... I> INLINE void call_with(const i64 *words, std::index_sequence<I...>) {
    body((P)words[I]...);
}

/* The runtime knows kernels by their names, which must differ between libraries. So the compiler's command names this. */
template <auto body, int THREADS, class... P>
const char *SUBMIT(void (*)(P...), sycl::queue &queue, u64 x, u64 y, const i64 *given) {
    static thread_local std::string error;
    struct { i64 words[sizeof...(P) + 1]; } parameters;
    std::copy_n(given, sizeof...(P), parameters.words);
    try {
        const sycl::nd_range<2> grid({y, x * THREADS}, {1, THREADS});
        queue.parallel_for(grid, [=](sycl::nd_item<2>) [[sycl::reqd_sub_group_size(WARP)]] {
            call_with<body, P...>(parameters.words, std::index_sequence_for<P...>());
        });
    } catch (const sycl::exception &thrown) {
        return (error = thrown.what()).c_str();
    }
    return nullptr;
}
