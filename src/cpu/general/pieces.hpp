// How a matrix is divided among threads for sparse x dense. It depends on the pattern alone, and so do the bits.
#pragma once

#include <vector>

#include "core/general/backend.hpp"
#include "cpu/general/ranges.hpp"

namespace spmul::cpu {

/// Some whole rows, or a part of one row that is too long for a piece.
struct Piece {
  static constexpr std::int64_t most_rows = 256, most_entries = 8192;

  Range rows, entries;
  std::int64_t part = -1;  ///< Counts the parts of all long rows. Whole rows have -1.
};

struct LongRow {
  std::int64_t row;
  Range parts;
};

class Pieces final : public general::Analysis {
 public:
  explicit Pieces(const general::Csr& matrix);

  [[nodiscard]] const std::vector<Piece>& all() const { return pieces_; }
  [[nodiscard]] const std::vector<LongRow>& long_rows() const { return long_rows_; }
  [[nodiscard]] std::int64_t parts() const { return long_rows_.empty() ? 0 : long_rows_.back().parts.end; }

  /// The number of the first piece that lies mostly beyond a fraction of the whole cost. There must be a piece.
  [[nodiscard]] std::int64_t first_after(std::int64_t numerator, std::int64_t denominator) const;

  [[nodiscard]] std::size_t bytes() const override {
    return pieces_.capacity() * sizeof(Piece) + long_rows_.capacity() * sizeof(LongRow);
  }

 private:
  void add_long_row(std::int64_t row, Range entries);

  std::vector<Piece> pieces_;
  std::vector<LongRow> long_rows_;
};

}  // namespace spmul::cpu
