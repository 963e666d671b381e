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

void Pieces::add_long_row(std::int64_t row, Range entries) {
  Range numbers{parts(), parts()};
  for (std::int64_t at = entries.begin; at < entries.end; at += Piece::most_entries) {
    pieces_.push_back({{row, row + 1}, {at, std::min(at + Piece::most_entries, entries.end)}, numbers.end++});
  }
  long_rows_.push_back({row, numbers});
}

}  // namespace spmul::cpu
