// What the five opaque objects hold.
#pragma once

#include <array>
#include <atomic>
#include <cstring>
#include <limits>
#include <optional>
#include <type_traits>

#include "compressed.hpp"
#include "failure.hpp"
#include "spmul/structured.h"

namespace spmul::dropin {

/// An object's first bytes, which tell a live one of its kind from anything else.
enum class Tag : std::uint64_t {
  destroyed = 0,
  handle = 0x73706d756c2d4801,
  matrix = 0x73706d756c2d4d01,
  matmul = 0x73706d756c2d4401,
  selection = 0x73706d756c2d5301,
  plan = 0x73706d756c2d5001,
};

/// Tells an object from a later one at the same address.
inline std::uint64_t new_serial() {
  static std::atomic<std::uint64_t> count;
  return ++count;
}

struct Handle {
  using Opaque = cusparseLtHandle_t;
  Tag tag = Tag::handle;
  spmul_device device{};
  Writer writer{};
};

struct Matrix {
  using Opaque = cusparseLtMatDescriptor_t;
  Tag tag = Tag::matrix;
  std::int64_t rows = 0, cols = 0, ld = 0, batch_stride = 0;
  std::int32_t batches = 1;
  std::int16_t type = 0;  ///< An spmul_type, kept short so that a plan fits its object.
  bool is_row_major = false, is_structured = false;

  bool operator==(const Matrix&) const = default;

  /// The elements from one matrix to the next when they lie back to back.
  [[nodiscard]] std::int64_t extent() const { return ld * (is_row_major ? rows : cols); }

  [[nodiscard]] Matrix transposed() const {
    Matrix result = *this;
    result.rows = cols;
    result.cols = rows;
    result.is_row_major = !is_row_major;
    return result;
  }
};

/// The matrices that a scale can belong to, in the order of their attributes.
enum Scaled { scaled_a, scaled_b, scaled_c, scaled_d, scaled_d_out, scaled_count };

struct Epilogue {
  std::int32_t relu = 0, gelu = 0, alpha_is_vector = 0, beta_is_vector = 0;
  float relu_upper_bound = std::numeric_limits<float>::max(), relu_threshold = 0, gelu_scaling = 1;
  std::array<std::int32_t, scaled_count> scale_modes{};
  std::array<const void*, scaled_count> scales{};
  const void* bias = nullptr;
  std::int64_t bias_stride = 0;

  /// Null unless its mode is set too.
  [[nodiscard]] const void* scale(Scaled matrix) const {
    return scale_modes[matrix] == CUSPARSELT_MATMUL_SCALE_NONE ? nullptr : scales[matrix];
  }
};

struct Matmul {
  using Opaque = cusparseLtMatmulDescriptor_t;
  Tag tag = Tag::matmul;
  Matrix a, b;  ///< After their ops: [m, k] and [k, n].
  Matrix c, d;
  Epilogue epilogue;
  const void* sparse_matrix = nullptr;
  std::uint64_t serial = 0;
  /// A plan reads the bias from its descriptor, which may have gone out of scope and been partly overwritten.
  std::uint64_t bias_seal = 0;

  [[nodiscard]] std::uint64_t seal() const { return serial ^ reinterpret_cast<std::uintptr_t>(epilogue.bias); }

  /// The structured operand, as [out, in].
  [[nodiscard]] Matrix weight() const { return a.is_structured ? a : b.transposed(); }
};

/// An id saved from a search of NVIDIA's library means nothing here, so the ids of that range all stand for spmul's
/// default choice. Its list of plans starts after them.
inline constexpr std::int32_t first_plan_id = 128, config_id_count = 512;

inline constexpr std::int32_t unset_split_k = -1;

struct Selection {
  using Opaque = cusparseLtMatmulAlgSelection_t;
  Tag tag = Tag::selection;
  std::uint64_t serial = 0;
  std::int32_t config_id = 0, config_max_id = config_id_count, search_iterations = 5;
  std::int32_t split_k = unset_split_k, split_k_mode = CUSPARSELT_SPLIT_K_MODE_ONE_KERNEL, split_k_buffers = 0;
};

struct Plan {
  using Opaque = cusparseLtMatmulPlan_t;
  Tag tag = Tag::plan;
  Matmul matmul;
  std::int32_t config_id = 0;
  std::optional<spmul_plan> searched;
  /// Callers give each layer its bias by changing the descriptor of a plan that the layers share.
  const void* descriptor = nullptr;
  /// Callers read a search's result from the selection, which the search is not given.
  const void* selection = nullptr;
  std::uint64_t selection_serial = 0;
};

// Records are copied in and out through void*, since the headers of older releases do not align the objects.

template <class Record>
std::optional<Record> try_load(const void* object) {
  static_assert(sizeof(Record) <= sizeof(typename Record::Opaque) && std::is_trivially_copyable_v<Record>);
  Record record;
  if (std::memcmp(object, &record.tag, sizeof(Tag)) != 0) return std::nullopt;
  std::memcpy(static_cast<void*>(&record), object, sizeof(record));
  return record;
}

template <class Record>
Record load(const typename Record::Opaque* object, const char* name) {
  const std::optional<Record> record = try_load<Record>(required(object, name));
  if (!record) fail(CUSPARSE_STATUS_INVALID_VALUE, name, " was never initialised, or has been destroyed");
  return *record;
}

/// The interface declares its objects const even in the calls that change them.
template <class Record>
void store(const Record& record, const void* object) {
  std::memcpy(const_cast<void*>(object), &record, sizeof(record));
}

}  // namespace spmul::dropin
