// Sparse x dense. A task multiplies one piece of A by one panel of B's columns.
//
// The kernels read B and write the result as contiguous rows of sums. Operands that lie so are used in place. Any other
// B is packed, a slab of panels at a time, and any other result goes through a tile.
#include <array>

#include "cpu/general/dense_kernels.hpp"
#include "cpu/general/elements.hpp"
#include "cpu/general/operations.hpp"
#include "cpu/general/pieces.hpp"

namespace spmul::cpu {

using namespace general;

namespace {

/// About what a core's second cache holds.
constexpr std::int64_t near_bytes = 512 << 10;
constexpr std::int64_t tile_bytes = 16 << 10;

/// Many tasks even out threads that run at different speeds. But a small matrix stays in the cores' own caches from
/// call to call if each of them has one run of it.
std::int64_t tasks_per_thread(std::int64_t work) { return work * 8 <= 2 * near_bytes * thread_count() ? 1 : 16; }

class DenseProduct {
 public:
  DenseProduct(const Context& context, const Csr& a, const Pieces& pieces, const View& b, const Scaling& scaling,
               const Algebra& algebra)
      : context_(context), a_(a), pieces_(pieces), b_(b), scaling_(scaling), algebra_(algebra) {}

  void run() {
    // Packing reads all of B, but a matrix with far fewer entries than columns needs little of it.
    if (!can_read_b_in_place() && a_.entries * 4 <= b_.rows) return run_without_packing();
    // A panel of a wider B falls into few sets of the caches, so it is worth packing if it is read often.
    const bool is_reused = panels_ > 1 && a_.entries >= 8 * b_.rows;
    is_packed_ = !can_read_b_in_place() || is_reused;

    const std::int64_t slab_rows = std::max(is_packed_ ? b_.rows : 0, pieces_.parts());
    const std::int64_t panel_bytes = stride_ * sum_size_;
    const std::int64_t slab = std::clamp<std::int64_t>(near_bytes / (slab_rows * panel_bytes + 1), 1, panels_);
    if (is_packed_) packed_ = Buffer(context_, slab * b_.rows, panel_bytes);
    if (pieces_.parts() > 0) partial_sums_ = Buffer(context_, slab * pieces_.parts(), panel_bytes);
    if (is_narrow_) wide_values_ = Buffer(context_, thread_count() * Piece::most_entries, sum_size_);
    for (std::int64_t first = 0; first < panels_; first += slab) run_slab({first, std::min(first + slab, panels_)});
  }

 private:
  [[nodiscard]] bool can_read_b_in_place() const {
    if (is_narrow_) return false;
    return b_.cols == 1 ? b_.has_contiguous_cols() : b_.has_contiguous_rows() && stride_ <= b_.cols;
  }

  /// Panels differ in width by at most one, so that the last is never too narrow for a vector.
  [[nodiscard]] Range columns_of(std::int64_t panel) const {
    return {panel * b_.cols / panels_, (panel + 1) * b_.cols / panels_};
  }

  [[nodiscard]] std::byte* sum_at(const void* sums, std::int64_t index) const {
    return static_cast<std::byte*>(const_cast<void*>(sums)) + index * sum_size_;
  }

  void run_without_packing() const {
    for_each_range(a_.rows, b_.cols * (1 + a_.entries / a_.rows),
                   [&](Range rows) { steps_.multiply_in_place(a_, b_, rows, scaling_, algebra_); });
  }

  void run_slab(Range slab) {
    if (is_packed_) pack(slab);
    const std::int64_t pieces = std::ssize(pieces_.all());
    const std::int64_t work = (a_.entries + a_.rows) * ceil_div(stride_ * sum_size_, std::int64_t{64});
    const std::int64_t tasks =
        std::clamp<std::int64_t>(work * slab.size() / (task_work / 2), 1, tasks_per_thread(work) * thread_count());
    // The tasks share out the slab's panels in turn, and each panel's pieces by their cost.
    const auto first_of = [&](std::int64_t task) {
      return task * slab.size() / tasks * pieces + pieces_.first_after(task * slab.size() % tasks, tasks);
    };
    parallel_for(tasks, [&](std::int64_t task, int thread) {
      for (std::int64_t i = first_of(task), end = first_of(task + 1); i < end; ++i) {
        multiply(pieces_.all()[i % pieces], i / pieces, columns_of(slab.begin + i / pieces), thread);
      }
    });
    for (std::int64_t slot = 0; slot < slab.size(); ++slot) finish_long_rows(slot, columns_of(slab.begin + slot));
  }

  void pack(Range slab) {
    for_each_range(b_.rows, slab.size() * stride_, [&](Range rows) {
      for (std::int64_t slot = 0; slot < slab.size(); ++slot) {
        steps_.widen(b_, {rows, columns_of(slab.begin + slot), stride_},
                     sum_at(packed_.data(), (slot * b_.rows + rows.begin) * stride_));
      }
    });
  }

  [[nodiscard]] std::byte* partial_sums(std::int64_t slot, std::int64_t part) const {
    return sum_at(partial_sums_.data(), (slot * pieces_.parts() + part) * stride_);
  }

  [[nodiscard]] const void* values_of(const Piece& piece, int thread) const {
    if (!is_narrow_) return sum_at(a_.values, piece.entries.begin);
    void* widened = sum_at(wide_values_.data(), thread * Piece::most_entries);
    steps_.widen(a_.value_view(), {{0, 1}, piece.entries, piece.entries.size()}, widened);
    return widened;
  }

  /// `slot` is the panel's place in its slab.
  void multiply(const Piece& piece, std::int64_t slot, Range cols, int thread) const {
    const int width = padded_width(sum_type_, cols.size());
    const PanelKernel kernel = panel_kernel(sum_type_, width, algebra_);
    PanelProduct product{
        .offsets = a_.offsets + piece.rows.begin,
        .rows = piece.rows.size(),
        .columns = a_.columns + piece.entries.begin,
        .values = values_of(piece, thread),
        .b = is_packed_ ? sum_at(packed_.data(), slot * b_.rows * stride_) : sum_at(b_.data, cols.begin),
        .b_stride = is_packed_ ? stride_ : b_.row_stride,
        .width = width,
        .is_b_far = b_.rows * (is_packed_ ? stride_ : b_.cols) * sum_size_ > near_bytes,
        .algebra = algebra_};
    const View& out = scaling_.out;
    if (piece.part >= 0) {
      const std::array ends{piece.entries.begin, piece.entries.end};
      product.offsets = ends.data();
      product.sums = partial_sums(slot, piece.part);
      kernel(product);
    } else if (!is_narrow_ && scaling_.is_plain() && out.has_contiguous_rows() && width == cols.size()) {
      product.sums = sum_at(out.data, out.offset(0, piece.rows.begin, cols.begin));
      product.sum_stride = out.row_stride;
      kernel(product);
    } else {
      multiply_by_tiles(kernel, product, piece.rows, cols);
    }
  }

  void multiply_by_tiles(PanelKernel kernel, PanelProduct product, Range rows, Range cols) const {
    alignas(64) std::array<std::byte, tile_bytes> tile;
    product.sums = tile.data();
    product.sum_stride = product.width;
    for (std::int64_t top = rows.begin; top < rows.end; top += product.rows) {
      product.rows = std::min(tile_bytes / (product.width * sum_size_), rows.end - top);
      kernel(product);
      steps_.finish(tile.data(), {{top, top + product.rows}, cols, product.width}, scaling_);
      const std::int64_t entries = product.offsets[product.rows] - product.offsets[0];
      product.offsets += product.rows;
      product.columns += entries;
      product.values = sum_at(product.values, entries);
    }
  }

  void finish_long_rows(std::int64_t slot, Range cols) const {
    for (const auto& [row, parts] : pieces_.long_rows()) {
      std::byte* sums = partial_sums(slot, parts.begin);
      for (std::int64_t part = parts.begin + 1; part < parts.end; ++part) {
        steps_.add(sums, partial_sums(slot, part), cols.size(), algebra_);
      }
      steps_.finish(sums, {{row, row + 1}, cols, stride_}, scaling_);
    }
  }

  const Context& context_;
  const Csr& a_;
  const Pieces& pieces_;
  const View& b_;
  const Scaling& scaling_;
  const Algebra& algebra_;

  ElementSteps steps_ = element_steps(a_.type, algebra_);
  Type sum_type_ = sum_type(a_.type);
  std::int64_t sum_size_ = size_of(sum_type_);
  bool is_narrow_ = sum_type_ != a_.type;
  std::int64_t panels_ = ceil_div(b_.cols, std::int64_t{widest_panel(sum_type_)});
  std::int64_t stride_ = padded_width(sum_type_, ceil_div(b_.cols, panels_));  ///< Of a packed panel.
  bool is_packed_ = false;
  Buffer packed_, partial_sums_, wide_values_;
};

}  // namespace

std::unique_ptr<Analysis> GeneralBackend::analyse(const Context& /*context*/, const Csr& matrix) const {
  return std::make_unique<Pieces>(matrix);
}

void GeneralBackend::multiply_dense(const Context& context, const Csr& a, const Analysis* analysis, const View& b,
                                    const Scaling& scaling, const Algebra& algebra) const {
  DenseProduct(context, a, static_cast<const Pieces&>(*analysis), b, scaling, algebra).run();
}

}  // namespace spmul::cpu
