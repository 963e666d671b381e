// A block multiplies one strip by up to 256 tokens. One warp feeds a pipeline by TMA, a slice of both factors at a
// time. Two warpgroups decode 64 rows each into registers, and run the dense wgmma on them:
//
//     producer       | load 2 | load 3 | load 4 |
//     consumers      |decode 1|decode 2|decode 3|
//     tensor cores   |slice 0 |slice 1 |slice 2 |
//
// With few tokens the time is that of reading the tiles, or of decoding them. With many, decoding hides behind the
// multiply. When strips are too few to fill the card, the blocks of a cluster split k.
#include "cuda/general/tensor_cores/decode.cuh"
#include "cuda/general/tensor_cores/epilogue.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/structured/launch.cuh"
#include "cuda/structured/sm90/job.hpp"

namespace spmul::general::device::bitmap {
namespace {

struct Job {
  /// The last tile's tokens have a map of their own. TMA is slower at zeroing a row than at fetching it, and a stale
  /// row reaches only sums that are never written.
  CUtensorMap x_map, last_x_map;
  Csr a;
  Tiles tiles;
  View x;
  Output output;
  Config config;
  int strips, slices, token_tiles;
};

/// The widest tile's consumers need more than an even share of registers, which only a whole warpgroup can give up.
constexpr bool borrows_registers(int tokens) { return tokens == tile_tokens.back(); }
constexpr int threads_of(int tokens) { return consumer_threads + (borrows_registers(tokens) ? 4 : 1) * warp_size; }

/// What one block does.
struct Share {
  int strip, token_tile, first_slice, slices;

  /// Blocks run through the strips with a few tiles of tokens at a time, which stay in L2 meanwhile.
  __device__ __forceinline__ explicit Share(const Job& job) {
    constexpr int patch_tiles = 8;
    const int cluster = ptx::cluster_index(), rank = ptx::rank_in_cluster();
    const int first_tile = cluster / (patch_tiles * job.strips) * patch_tiles;
    const int width = min(patch_tiles, job.token_tiles - first_tile), in_patch = cluster - first_tile * job.strips;
    strip = in_patch / width;
    token_tile = first_tile + in_patch % width;
    first_slice = rank * job.slices / job.config.split;
    slices = (rank + 1) * job.slices / job.config.split - first_slice;
  }
};

struct alignas(barrier_bytes) Barriers {
  ptx::Barrier full[stages];
};

/// A kernel with no static shared memory gets its dynamic memory at a multiple of 1024 bytes.
__device__ __forceinline__ Barriers& barriers() {
  extern __shared__ __align__(1024) std::byte bitmap_shared[];
  return *reinterpret_cast<Barriers*>(bitmap_shared);
}

__device__ __forceinline__ ptx::SharedAddress after_barriers() { return ptx::shared_address(&barriers() + 1); }

/// A position in the pipeline. All the stages' slices of x come first, and then their tiles.
template <int Tokens>
struct Stage {
  int index = 0;
  std::uint32_t phase = 0;

  [[nodiscard]] __device__ __forceinline__ ptx::Barrier& full() const { return barriers().full[index]; }
  /// Each consumer thread releases a stage that is to be refilled, and the producer's whole warp waits. One of the
  /// hardware's own barriers counts a warp at once, where an mbarrier would take its lanes in turn.
  __device__ __forceinline__ void release() const { ptx::arrive_threads<consumer_threads + warp_size>(2 + index); }
  __device__ __forceinline__ void wait_until_free() const {
    ptx::sync_threads<consumer_threads + warp_size>(2 + index);
  }
  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress x() const {
    return after_barriers() + index * dense_stage_bytes(Tokens);
  }
  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress tile(const Job& job) const {
    return after_barriers() + stages * dense_stage_bytes(Tokens) + index * (job.tiles.largest_bytes + overread_bytes);
  }
  [[nodiscard]] __device__ __forceinline__ Stage next() const {
    return index + 1 == stages ? Stage{0, phase ^ 1} : Stage{index + 1, phase};
  }
};

template <int Tokens>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Job& job, const Share& share)
      : job_(job),
        share_(share),
        is_last_(share.token_tile == job.token_tiles - 1),
        x_bytes_(dense_stage_bytes(is_last_ ? static_cast<int>(job.x.rows) - share.token_tile * Tokens : Tokens)),
        tile_policy_(job.token_tiles == 1 ? ptx::evict_first() : ptx::evict_normally()) {}

  /// The lanes hold the extents of the next 32 tiles, so that no load of an offset holds up a copy.
  __device__ __forceinline__ void run(int lane) const {
    if (!job_.tiles.are_complete) ptx::wait_for_previous_kernel();
    Extent own = extent_of(lane);

    // The first tiles are on their way while the kernel that writes x is still running.
    const int early = min(stages, share_.slices);
    if (lane < early) load_tile({lane}, own);
    if (lane == 0) ptx::prefetch_map(map());
    ptx::wait_for_previous_kernel();
    if (lane < early) load_x({lane}, lane);

    Stage<Tokens> stage;
#pragma unroll 1
    for (int first = 0; first < share_.slices; first += warp_size) {
      const Extent ahead = extent_of(first + warp_size + lane);
#pragma unroll 1
      for (int slice = max(first, early); slice < min(first + warp_size, share_.slices); ++slice) {
        const Extent extent{__shfl_sync(whole_warp, own.begin, slice - first),
                            __shfl_sync(whole_warp, own.end, slice - first)};
        stage.wait_until_free();
        if (ptx::elect_one()) {
          load_tile(stage, extent);
          load_x(stage, slice);
        }
        stage = stage.next();
      }
      own = ahead;
    }
    ptx::let_next_kernel_start();
  }

 private:
  struct Extent {
    std::int64_t begin, end;
  };

  [[nodiscard]] __device__ __forceinline__ Extent extent_of(int slice) const {
    const std::int64_t* offsets =
        job_.tiles.offsets + share_.strip * job_.slices + share_.first_slice + min(slice, share_.slices - 1);
    return {offsets[0], offsets[1]};
  }

  [[nodiscard]] __device__ __forceinline__ const CUtensorMap& map() const {
    return is_last_ ? job_.last_x_map : job_.x_map;
  }

  __device__ __forceinline__ void load_tile(Stage<Tokens> stage, Extent extent) const {
    const auto bytes = static_cast<std::uint32_t>(extent.end - extent.begin);
    stage.full().arrive_expecting(bytes + x_bytes_);
    ptx::load_run(stage.tile(job_), job_.tiles.data + extent.begin, bytes, stage.full(), tile_policy_);
  }

  __device__ __forceinline__ void load_x(Stage<Tokens> stage, int slice) const {
    const ptx::Corner corner{(share_.first_slice + slice) * slice_cols, share_.token_tile * Tokens, 0};
    ptx::load_box(stage.x(), map(), corner, stage.full(), ptx::evict_normally());
  }

  const Job& job_;
  Share share_;
  bool is_last_;
  std::uint32_t x_bytes_;
  ptx::CachePolicy tile_policy_;
};

/// Leaves the sums over the block's slices in the accumulators.
template <Type Element, int Tokens, class Decoder>
__device__ __forceinline__ void multiply(const Job& job, int slices, int warp, int lane) {
  const Decoder decoder(warp, lane);
  Stage<Tokens> stage;
  const auto decode = [&] {
    stage.full().wait(stage.phase);
    return decoder.decode(stage.tile(job));
  };
  // wgmma reads its registers until it retires, so two sets take turns.
  const auto multiply_slice = [&](const Fragments& current, Fragments& next, int slice) {
    const Stage<Tokens> used = stage;
    const std::uint64_t x = ptx::matrix_descriptor(used.x());
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Fragments::count; ++i) {
      const std::uint64_t part = ptx::advanced(x, i * slice_cols / Fragments::count * value_bytes);
      ptx::dense_wgmma<Element, Tokens>(current.registers[i], part, slice + i > 0);
    }
    ptx::wgmma_commit();
    stage = stage.next();
    if (slice + 1 < slices) next = decode();
    ptx::wgmma_wait<0>();
    if (slice + stages < slices) used.release();
  };
  Fragments even = decode(), odd{};
#pragma unroll 1
  for (int slice = 0; slice < slices; slice += 2) {
    multiply_slice(even, odd, slice);
    if (slice + 1 == slices) break;
    multiply_slice(odd, even, slice + 1);
  }
}

template <class T, int Tokens>
__device__ __forceinline__ void consume(const Job& job, const Share& share, int warp, int lane) {
  constexpr Type type = std::is_same_v<T, Bf16> ? Type::bf16 : Type::fp16;
  job.tiles.unit == Unit::pair ? multiply<type, Tokens, PairDecoder>(job, share.slices, warp, lane)
                               : multiply<type, Tokens, ElementDecoder>(job, share.slices, warp, lane);

  const Epilogue<T, Tokens> epilogue(job.output, after_barriers(), share.strip * strip_rows, share.token_tile * Tokens);
  const int split = job.config.split;
  ptx::sync_threads<consumer_threads>(1);  // The other warpgroup may still be reading the stages.
  epilogue.stage(warp, lane);
  split > 1 ? ptx::publish_in_cluster() : ptx::sync_threads<consumer_threads>(1);
  ptx::wait_for_previous_kernel();
  epilogue.finish(job.a, job.x, ptx::rank_in_cluster(), split);
  if (split > 1) ptx::sync_cluster();  // A block's shared memory ends with it.
}

template <class T, int Tokens>
__global__ void __launch_bounds__(threads_of(Tokens), resident_blocks(Tokens))
    bitmap_kernel(const __grid_constant__ Job job) {
  ptx::declare_accumulators<Tokens / 2>();
  const Share share(job);
  const int warp = ptx::warp_index(), lane = threadIdx.x % warp_size;
  if (threadIdx.x < stages) {
    barriers().full[threadIdx.x].init(1);
    ptx::fence_barrier_init();
  }
  __syncthreads();
  if (warp >= warps) {
    if constexpr (borrows_registers(Tokens)) ptx::shrink_registers<56>();
    if (warp == warps) Producer<Tokens>(job, share).run(lane);
  } else {
    if constexpr (borrows_registers(Tokens)) ptx::grow_registers<224>();
    consume<T, Tokens>(job, share, warp, lane);
  }
}

template <class T>
void launch_as(Queue queue, const Job& job) {
  const Config& config = job.config;
  const cuda::Hardware& hardware = cuda::hardware_of(queue.device.index);
  const cuda::Grid grid{job.strips * job.token_tiles * config.split, threads_of(config.tokens),
                        config.shared_bytes(job.tiles.largest_bytes), config.split};
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    ((tile_tokens[I] == config.tokens
          ? cuda::launch_overlapped<bitmap_kernel<T, tile_tokens[I]>>(queue, hardware, grid, job)
          : void()),
     ...);
  }(std::make_index_sequence<tile_tokens.size()>{});
}

}  // namespace

void launch_product(Queue queue, const Product& product, const Config& config) {
  const View& x = product.x;
  const auto token_tiles = static_cast<int>(ceil_div(x.rows, config.tokens));
  const auto map = [&](std::int64_t tokens) {
    return cuda::map_matrix(x, static_cast<int>(tokens), slice_cols * value_bytes);
  };
  const Job job{token_tiles > 1 ? map(config.tokens) : CUtensorMap{},
                map(x.rows - (token_tiles - 1) * std::int64_t{config.tokens}),
                product.a,
                product.tiles,
                x,
                Output(product.scaling),
                config,
                static_cast<int>(count_strips(product.a)),
                static_cast<int>(count_slices(product.a)),
                token_tiles};
  x.type == Type::bf16 ? launch_as<Bf16>(queue, job) : launch_as<Fp16>(queue, job);
}

}  // namespace spmul::general::device::bitmap
