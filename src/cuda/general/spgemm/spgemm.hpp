// Sparse x sparse: what its steps share.
//
// A row of the result goes to a team of threads that is sized to its number of products, and works in shared memory:
// first to count its entries, then to list them in order, then to add up their values. A row that would hold up the
// card, or that overflows shared memory, is "heavy": all of the card sorts its products, a slice at a time.
// A repeat keeps the teams and the pattern, and takes only the last step.
#pragma once

#include <array>

#include "cuda/general/memory.hpp"

namespace spmul::general::device {

struct Factors {
  Csr a, b;
  /// For each entry of a, and one past them: how many products the entries before it make.
  const std::int64_t* products_before;
  Algebra algebra;

  [[nodiscard]] SPMUL_HOST_DEVICE std::int64_t first_product(std::int64_t row) const {
    return products_before[a.offsets[row]];
  }
  [[nodiscard]] SPMUL_HOST_DEVICE std::int64_t products(std::int64_t row) const {
    return first_product(row + 1) - first_product(row);
  }
};

/// The result while it is being filled. Until the rows have all been counted, `offsets` holds their lengths.
struct Unfinished {
  std::int64_t* offsets;
  std::int32_t* columns;
  void* values;
};

inline constexpr int team_kinds = 4, largest_team = team_kinds - 1;

constexpr int team_threads(int kind) { return std::array{8, 32, 64, 256}[kind]; }

/// How many columns a team can hash and sort. The smaller teams get no row with more products than that.
constexpr int team_capacity(int kind) { return std::array{64, 512, 1024, 4096}[kind]; }

/// The words of shared memory in which a team collects columns, as a half-empty hash table or as a bitmap.
constexpr int table_words(int kind) { return 2 * team_capacity(kind); }

/// Whether the largest team's table has a bit for each column, so that no row can overflow it.
SPMUL_HOST_DEVICE bool fits_bitmap(const Csr& b) { return b.cols <= 32 * table_words(largest_team); }

struct RowList {
  /// Takes the place of a row that turned out to be heavy.
  static constexpr std::int32_t withdrawn = -1;

  std::int32_t* rows;
  int count;
};

/// A RowList that grows on the GPU, in no fixed order.
struct GrowingList {
  std::int32_t* rows;
  int* count;
};

/// Calls `function.template operator()<Kind>()` for each kind of team, the slowest rows' first.
template <int Kind = largest_team, class Function>
void for_each_team_kind(Function function) {
  function.template operator()<Kind>();
  if constexpr (Kind > 0) for_each_team_kind<Kind - 1>(function);
}

using TeamRows = std::array<RowList, team_kinds>;

/// Moves the rows that overflow to `heavy`.
void count_columns(const Context& context, const Factors& factors, const TeamRows& lists, Unfinished result,
                   GrowingList heavy);
void list_columns(const Context& context, const Factors& factors, const TeamRows& lists, Unfinished result);
void sum_values(const Context& context, const Factors& factors, const TeamRows& lists, Unfinished result);

/// The heavy rows of a product, complete and waiting for the result to be allocated.
class HeavyRows {
 public:
  HeavyRows(const Context& context, const Factors& factors, RowList list, std::size_t scratch_bytes);

  void write_lengths(const Context& context, Unfinished result) const;
  /// Null columns are not written.
  void write_entries(const Context& context, Unfinished result) const;

 private:
  struct Slice {
    const std::int32_t* rows;  ///< Where each row of `matrix` belongs.
    OwnedCsr matrix;
  };

  std::vector<Slice> slices_;
};

}  // namespace spmul::general::device
