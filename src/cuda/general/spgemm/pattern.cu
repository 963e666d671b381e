// The pattern of a sparse x sparse product, which no element type affects. A team collects a row's columns in a bitmap
// where one is small enough, since that also sorts them, and otherwise in a hash table.
#include "cuda/general/spgemm/team_sort.cuh"

namespace spmul::general::device {
namespace {

/// One row's columns, in shared memory.
template <int Kind>
class ColumnSet {
 public:
  using Threads = Team<Kind>;
  using Product = typename ProductWalk<Kind>::Product;

  /// The answer means nothing if the row overflows.
  __device__ int count(const Factors& factors, std::int64_t row, bool& overflows) {
    const auto products = static_cast<int>(factors.products(row));
    int mine = 0, total = 0;
    if (const int words = bitmap_words(factors, products); words > 0) {
      fill_bitmap(factors, row, words);
      for (int i = Threads::rank(); i < words; i += Threads::size) mine += __popc(table_[i]);
    } else {
      overflows = !fill_hash_table(factors, row, products, [&](std::int32_t /*column*/) {
        ++mine;
        return Kind != largest_team || atomicAdd(&hashed_, 1) < team_capacity(Kind);
      });
    }
    Threads::sum_before(mine, total);
    return total;
  }

  __device__ void list(const Factors& factors, std::int64_t row, int length, std::int32_t* columns) {
    const auto products = static_cast<int>(factors.products(row));
    if (factors.a.length(row) == 1) {
      return walk_.for_each(factors, row, [&](const Product& p) { columns[p.number] = p.column; }, Never{});
    }
    if (const int words = bitmap_words(factors, products); words > 0) {
      fill_bitmap(factors, row, words);
      return list_bitmap(words, columns);
    }
    const TeamSort<Threads> keys(table_, length);
    if (length == products) {
      walk_.for_each(factors, row, [&](const Product& p) { keys[p.number] = p.column; }, Never{});
    } else {
      fill_hash_table(factors, row, length, [&](std::int32_t column) {
        columns[atomicAdd(&hashed_, 1)] = column;
        return true;
      });
      for (int i = Threads::rank(); i < length; i += Threads::size) keys[i] = columns[i];
      Threads::sync();
    }
    keys.sort();
    for (int i = Threads::rank(); i < length; i += Threads::size) columns[i] = static_cast<std::int32_t>(keys[i]);
  }

 private:
  static constexpr unsigned vacant = ~0U;

  /// 0 if a bitmap does not fit, or would take longer to clear and scan than the products take to hash and sort.
  __device__ static int bitmap_words(const Factors& factors, int products) {
    const auto words = static_cast<int>(ceil_div(factors.b.cols, 32));
    static_assert(table_words(Kind) / 4 <= team_capacity(Kind), "a row that could overflow takes any bitmap that fits");
    return words <= table_words(Kind) && words / 4 <= products ? words : 0;
  }

  __device__ void clear(int words, unsigned value) {
    for (int i = Threads::rank(); i < words; i += Threads::size) table_[i] = value;
    if (Threads::rank() == 0) hashed_ = 0;
    Threads::sync();
  }

  __device__ void fill_bitmap(const Factors& factors, std::int64_t row, int words) {
    clear(words, 0);
    const auto insert = [&](const Product& p) { atomicOr(&table_[p.column >> 5], 1U << (p.column & 31)); };
    walk_.for_each(factors, row, insert, Never{});
  }

  __device__ void list_bitmap(int words, std::int32_t* columns) const {
    for (int first = 0, listed = 0; first < words; first += Threads::size) {
      const int word = first + Threads::rank();
      unsigned bits = word < words ? table_[word] : 0;
      std::int32_t* next = columns + listed;
      next += Threads::sum_before(__popc(bits), listed);
      for (; bits != 0; bits &= bits - 1) *next++ = word * 32 + __ffs(bits) - 1;
    }
  }

  /// Calls found(column) once for each different column, of which there are at most `bound`. A thread stops when that
  /// returns false, which keeps the table from filling. The answer is whether none stopped.
  template <class Found>
  __device__ bool fill_hash_table(const Factors& factors, std::int64_t row, int bound, Found found) {
    const int bits = ceil_log2(min(bound, team_capacity(Kind))) + 1;
    clear(1 << bits, vacant);
    bool has_stopped = false;
    const auto insert = [&](const Product& p) {
      if (has_stopped) return;
      constexpr unsigned golden_ratio = 0x9e3779b1;
      const auto column = static_cast<unsigned>(p.column);
      unsigned slot = column * golden_ratio >> (32 - bits), holder = 0;
      while ((holder = atomicCAS(&table_[slot], vacant, column)) != vacant && holder != column) {
        slot = (slot + 1) & ((1U << bits) - 1);
      }
      if (holder == vacant) has_stopped = !found(p.column);
    };
    const auto has_any_stopped = [&] { return Kind == largest_team && __syncthreads_or(has_stopped) != 0; };
    walk_.for_each(factors, row, insert, has_any_stopped);
    return !has_any_stopped();
  }

  ProductWalk<Kind> walk_;
  unsigned table_[table_words(Kind)];
  int hashed_;
};

template <int Kind>
__global__ void __launch_bounds__(Team<Kind>::block_threads)
    count_kernel(const __grid_constant__ Factors factors, RowList list, Unfinished result, GrowingList heavy) {
  using Threads = Team<Kind>;
  __shared__ ColumnSet<Kind> sets[Threads::per_block];
  const std::int32_t row = Threads::row_in(list);
  if (row == RowList::withdrawn || factors.a.length(row) == 1) return;
  bool overflows = false;
  const int length = sets[Threads::index_in_block()].count(factors, row, overflows);
  if (Threads::rank() != 0) return;
  result.offsets[row] = length;
  if (overflows) {
    heavy.rows[atomicAdd(heavy.count, 1)] = row;
    list.rows[Threads::index()] = RowList::withdrawn;
  }
}

template <int Kind>
__global__ void __launch_bounds__(Team<Kind>::block_threads)
    list_kernel(const __grid_constant__ Factors factors, RowList list, Unfinished result) {
  using Threads = Team<Kind>;
  __shared__ ColumnSet<Kind> sets[Threads::per_block];
  const std::int32_t row = Threads::row_in(list);
  if (row == RowList::withdrawn) return;
  const std::int64_t begin = result.offsets[row];
  sets[Threads::index_in_block()].list(factors, row, static_cast<int>(result.offsets[row + 1] - begin),
                                       result.columns + begin);
}

}  // namespace

void count_columns(const Context& context, const Factors& factors, const TeamRows& lists, Unfinished result,
                   GrowingList heavy) {
  for_each_team_kind([&]<int Kind>() {
    launch(context, count_kernel<Kind>, Team<Kind>::blocks_for(lists[Kind]), Team<Kind>::block_threads, factors,
           lists[Kind], result, heavy);
  });
}

void list_columns(const Context& context, const Factors& factors, const TeamRows& lists, Unfinished result) {
  for_each_team_kind([&]<int Kind>() {
    launch(context, list_kernel<Kind>, Team<Kind>::blocks_for(lists[Kind]), Team<Kind>::block_threads, factors,
           lists[Kind], result);
  });
}

}  // namespace spmul::general::device
