#pragma once

#include "core/general/csr.hpp"
#include "core/general/semiring.hpp"

namespace spmul::general {

/// What a back end works out once from a pattern, or from those of two sparse factors, for values of any type.
class Analysis {
 public:
  virtual ~Analysis() = default;
  [[nodiscard]] virtual std::size_t bytes() const = 0;
};

/// The work that has been queued on a matrix. Destroying this waits for it.
class PendingWork {
 public:
  virtual ~PendingWork() = default;
  /// Includes all that is on the queue now. Any thread may call it.
  virtual void add(Queue queue) noexcept = 0;
};

/// Sparse x sparse, with a result of `type`. The values of a and b are of sum_type(type).
struct SparseProduct {
  Csr a, b;
  Type type{};
  std::size_t scratch_bytes = 0;
  Algebra algebra{};
};

struct SparseResult {
  OwnedCsr matrix;
  std::unique_ptr<Analysis> plan;  ///< For multiply_again. It must be idle when it is destroyed.
};

/// values[e] = the dot product of row i of `a` and row j of `b`, for each entry e of `pattern`, which lies at (i, j).
template <class Matrix>
struct Sampling {
  Csr pattern;
  Matrix a, b;
  void* values = nullptr;  ///< Of the type of both a and b.
};

class PackedBackend;

/// The general sparse operations of one kind of device. The front door has checked the arguments, and reduces every
/// layout, transposition and mix of types to these. Sparse matrices may be empty, but not dense outputs.
/// Work may still be queued on return.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Checks the indices, `major` first, then sorts each row and adds repeats in their given order.
  [[nodiscard]] virtual OwnedCsr import_arrays(const Context& context, const ForeignArrays& arrays) const = 0;
  /// Writes the indices, but not the values.
  virtual void export_indices(const Context& context, const Csr& matrix, const ForeignArrays& arrays) const = 0;
  [[nodiscard]] virtual OwnedCsr from_dense(const Context& context, const View& dense) const = 0;
  /// Both have one type. `background` goes where there is no entry.
  virtual void to_dense(const Context& context, const Csr& matrix, const View& dense, Factor background) const = 0;
  /// Reads no values. The result's are the positions that its entries have in `matrix`, of position_type.
  [[nodiscard]] virtual OwnedCsr transpose(const Context& context, const Csr& matrix) const = 0;
  virtual void permute(const Context& context, const Permutation& order, Type type, const void* from,
                       void* to) const = 0;
  /// Both have one type and shape. The pattern is the union of theirs.
  [[nodiscard]] virtual OwnedCsr add(const Context& context, const Csr& a, const Csr& b) const = 0;
  /// The entries whose flag is 1 and not 0. There is room for one more flag, and all may be overwritten.
  [[nodiscard]] virtual OwnedCsr select(const Context& context, const Csr& matrix, std::int64_t* flags) const = 0;
  virtual void combine(const Context& context, const Combination& combination) const = 0;

  /// Null if there is nothing to keep.
  [[nodiscard]] virtual std::unique_ptr<Analysis> analyse(const Context& /*context*/, const Csr& /*matrix*/) const {
    return nullptr;
  }
  /// Sparse x dense. a, b, out and c have one type; the dense ones have any strides.
  virtual void multiply_dense(const Context& context, const Csr& a, const Analysis* analysis, const View& b,
                              const Scaling& scaling, const Algebra& algebra) const = 0;
  /// The caller's arrays, or their transpose, times `b`, all of one type. It checks the indices as import_arrays does.
  /// False if it cannot read them in place, and then it has done nothing.
  [[nodiscard]] virtual bool multiply_arrays(const Context& /*context*/, const ForeignArrays& /*a*/,
                                             bool /*transposed*/, const View& /*b*/, const View& /*out*/) const {
    return false;
  }
  [[nodiscard]] virtual SparseResult multiply_sparse(const Context& context, const SparseProduct& product) const = 0;
  /// The values that multiply_sparse would give, bit for bit, from the pattern and the plan that it gave before.
  [[nodiscard]] virtual Buffer multiply_again(const Context& context, const SparseProduct& product, const Csr& pattern,
                                              const Analysis* plan) const = 0;
  /// The pattern has entries, and `analysis` is its own. The dense matrices have any strides.
  virtual void sample_dense(const Context& context, const Sampling<View>& sampling, const Analysis* analysis) const = 0;
  /// For a type that is its own sum_type. Each of `flags`, unless that is null, says whether its sum had any term.
  virtual void sample_sparse(const Context& context, const Sampling<Csr>& sampling, const Algebra& algebra,
                             std::int64_t* flags) const = 0;
  /// Null if the device has no such form.
  [[nodiscard]] virtual const PackedBackend* packed() const { return nullptr; }

  /// The rest serves devices that queue their work.
  [[nodiscard]] virtual Allocator allocator(const Allocator& /*offered*/) const { return host_allocator(); }
  /// Refuses a queue that is being captured.
  virtual void require_can_wait(Queue /*queue*/, const char* /*operation*/) const {}
  virtual void wait(Queue /*queue*/) const {}
  [[nodiscard]] virtual std::unique_ptr<PendingWork> track_work() const { return nullptr; }
};

}  // namespace spmul::general
