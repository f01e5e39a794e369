/* What micro-kernels are written in: float32 vectors of TILE_LANES elements. */

typedef f32 tile_vector __attribute__((vector_size(TILE_LANES * sizeof(f32))));
typedef f32 tile_in_memory __attribute__((vector_size(TILE_LANES * sizeof(f32)), aligned(4)));

#define tile_load(p) (*(const tile_in_memory *)(p))
#define tile_store(p, v) (*(tile_in_memory *)(p) = (v))
#define tile_splat(x) ((x) - (tile_vector){0})

/* As assembly, so that each sum stays in its one register and the steps in their order. */
#if defined(__FMA__) && (TILE_LANES <= 8 || defined(__AVX512F__))
#define TILE_ADD(sum, a, b) __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define TILE_ADD(sum, a, b) (sum += a * b)
#endif
