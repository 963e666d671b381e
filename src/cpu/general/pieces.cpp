#include "cpu/general/pieces.hpp"

namespace spmul::cpu {

Pieces::Pieces(const general::Csr& matrix) {
  const std::int64_t* offsets = matrix.offsets;
  for (std::int64_t row = 0; row < matrix.rows;) {
    const std::int64_t* limit = offsets + std::min(row + Piece::most_rows, matrix.rows) + 1;
    const std::int64_t end = std::upper_bound(offsets + row, limit, offsets[row] + Piece::most_entries) - offsets - 1;
    if (end > row) {
      pieces_.push_back({{row, end}, {offsets[row], offsets[end]}});
    } else {
      add_long_row(row, {offsets[row], offsets[row + 1]});
    }
    row = std::max(end, row + 1);
  }
}

std::int64_t Pieces::first_after(std::int64_t numerator, std::int64_t denominator) const {
  // Starting and finishing a row takes about as long as this many entries.
  constexpr std::int64_t row_cost = 4;
  const std::int64_t whole = pieces_.back().entries.end + row_cost * pieces_.back().rows.end;
  const auto is_before = [&](const Piece& piece) {
    const std::int64_t rows = piece.rows.begin + (piece.part < 0 ? piece.rows.end : piece.rows.begin);
    const std::int64_t twice_its_middle = piece.entries.begin + piece.entries.end + row_cost * rows;
    return twice_its_middle * denominator < 2 * whole * numerator;
  };
  return std::ranges::partition_point(pieces_, is_before) - pieces_.begin();
}

void Pieces::add_long_row(std::int64_t row, Range entries) {
  Range numbers{parts(), parts()};
  for (std::int64_t at = entries.begin; at < entries.end; at += Piece::most_entries) {
    pieces_.push_back({{row, row + 1}, {at, std::min(at + Piece::most_entries, entries.end)}, numbers.end++});
  }
  long_rows_.push_back({row, numbers});
}

}  // namespace spmul::cpu
