// What the choice of a kernel knows about a card. It is plain data, so that choices can be tested without a GPU.
#pragma once

#include "cuda/card.hpp"
#include "cuda/structured/formats/staging.hpp"

namespace spmul::cuda {

/// The cost model's rates, in nanoseconds unless they are ratios. bench/fit_rates.cpp fits them. These were fitted to
/// rank configurations on an H100, and those of fp32 on an H200, so each also stands for
/// whatever varies with it.
struct Rates {
  double memory_efficiency = 1.36;  ///< The ratio to the card's peak. It is above 1 because soft_max adds time.
  double uneven_memory = 0.931;     ///< Memory slows by this times the share of the card that runs out of blocks early.
  double l2_bytes = 57.3;           ///< The bytes that L2 gives each multiprocessor in a nanosecond.
  double steady_l2_bytes = 75.8;    ///< The same, when blocks are persistent.
  double load_latency = 456;
  double held_stages = 0.998;       ///< How many stages are being read, and so cannot be filled.
  double early_substage = 0.5;      ///< How many of those substages win back,
  double promoted_substage = 0.25;  ///< how many they do under promotion, which holds a stage for longer,
  double spare_weight = 0.744;      ///< and how many a spare buffer for the weight does.
  double lockstep = 0.0106;         ///< The ratio by which a block slows for each other block that shares its loads.
  double ragged_wave = 1.46;        ///< What the empty part of a last wave costs, relative to a full part.
  double power_share = 0.0748;      ///< At the power limit, time on the tensor cores counts with this weight,
  double power_l2_byte = 0.000759;  ///< and each byte from L2 adds this.

  double fill_byte = 0.00071;   ///< What an arriving byte takes from wgmma's bandwidth to shared memory.
  double promotion = 0.55;      ///< For each fp8 accumulator and stage.
  double two_halves = 70.8;     ///< For each stage of a wide tile whose halves are fetched apart.
  double mma_fragment = 2.8;    ///< One mma.sp's share of a multiprocessor's time.
  double fp32_fragment = 4.65;  ///< The same for the six that multiply fp32's parts,
  double fp32_split = 25.9;     ///< and for splitting one operand.
  double mma_byte = 9.25e-05;   ///< For each byte that cp.async moves.
  double mma_stage_gap = 147;   ///< From one stage's last instruction to the next stage's first.

  struct OfFormat {
    double wgmma_token, wgmma_start;  ///< A wgmma's time for each token, and for reading A from shared memory.
    double wgmma_unpack;              ///< Making A in registers instead, which overlaps the wgmma.
    double wgmma_stage_gap, mma_unpack;
  };
  /// In the order of AnyFormat.
  std::array<OfFormat, std::variant_size_v<AnyFormat>> formats{
      {{0.286, 11.1, 0, 88.5, 0}, {0.359, 0, 25.5, 102, 2.45}}};

  double launch = 1080;
  double mma_launch = 870;    ///< The mma.sp kernel takes this much longer to start.
  double late_start = 206;    ///< When there is no room to start beside the previous kernel.
  double pile_up = 872;       ///< When blocks could crowd some multiprocessors and leave others empty.
  double stragglers = 692;    ///< Some blocks fall behind, by this for each 100 KB that a multiprocessor has in flight.
  double block_start = 3420;  ///< For each wave after the first.
  double second_wave = 389;   ///< Waiting blocks keep the next kernel from starting early.
  double split_finish = 71.6;
  double split_k_byte = 0.0441;              ///< For each byte of partial sums that a block receives.
  double plain_output = 0.0551;              ///< For each sum of a tile, in the plain epilogue,
  double general_output = 0.12;              ///< in the general one,
  double tma_output = 0.0908;                ///< and in the wide kernel's stores through TMA.
  double store_wait = 0.00397;               ///< For each sum that finds no free store buffer.
  double wide_finish = 545;                  ///< For each of its tiles, whatever the size.
  double direct_output = 0.2;                ///< For each plain result of a wide tile that has no store buffers.
  double activation = 0.055, addend = 0.05;  ///< What these add for each result.
  double lone_finish = 2.2;  ///< The ratio by which a warpgroup that finishes a whole tile is slower than two.
};

struct Hardware : Card {
  /// For each cluster size, how many run at once if a block fills a multiprocessor. A cluster cannot span two of the
  /// card's groups of multiprocessors, so large ones leave some idle. All are 0 before Hopper.
  std::array<int, max_cluster + 1> resident_clusters{};
  Rates rates;

  /// A card with clusters also has programmatic dependent launch.
  [[nodiscard]] bool has_clusters() const { return resident_clusters[1] > 0; }
  [[nodiscard]] bool is_hopper() const { return compute_capability == 90 && has_clusters(); }

  /// The driver adds 1 KB to each block's shared memory, and allocates it in steps of 128 bytes.
  static constexpr int reserved_bytes = 1024, allocation_step = 128;

  [[nodiscard]] int blocks_that_fit(int shared_bytes) const {
    return shared_bytes_per_multiprocessor / (shared_bytes + reserved_bytes);
  }
  /// The shared memory that a block should ask for so that a multiprocessor holds `blocks` and no more: one step above
  /// the size at which another would fit.
  [[nodiscard]] int bytes_to_fit_only(int blocks) const {
    return shared_bytes_per_multiprocessor / (blocks + 1) - reserved_bytes + allocation_step;
  }
};

/// Reads each GPU once, and it must be the current one. A card with no sparse tensor cores is an error.
const Hardware& hardware_of(int device);

}  // namespace spmul::cuda
