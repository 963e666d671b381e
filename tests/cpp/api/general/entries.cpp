#include "api/general/entries.hpp"

#include <algorithm>
#include <numeric>

#include "core/general/value.hpp"

#if SPMUL_HAS_CUDA
#include "cuda/general/memory.hpp"
#endif

namespace spmul::test {
namespace {

using general::Kind;
using general::kind_of;

void store(void* data, Type type, std::int64_t index, Number value) {
  if (kind_of(type) <= Kind::integer)
    general::store_wide(data, type, index, static_cast<std::uint64_t>(static_cast<std::int64_t>(value.real())));
  else if (kind_of(type) == Kind::real)
    general::store_wide(data, type, index, value.real());
  else
    general::store_wide(data, type, index, general::Complex<double>{value.real(), value.imag()});
}

Number load(const void* data, Type type, std::int64_t index) {
  const auto [real, imag] = general::load_wide<general::Complex<double>>(data, type, index);
  return {real, imag};
}

Bytes encode(Type type, const std::vector<Number>& values) {
  Bytes bytes(values.size() * size_of(type));
  for (std::size_t i = 0; i < values.size(); ++i) store(bytes.data(), type, i, values[i]);
  return bytes;
}

void sort_by_rows(std::vector<Entry>& list) {
  std::stable_sort(list.begin(), list.end(),
                   [](const Entry& a, const Entry& b) { return a.row != b.row ? a.row < b.row : a.col < b.col; });
}

testing::AssertionResult match(const std::vector<Entry>& found, const std::vector<Entry>& expected) {
  const auto [got, want] = std::mismatch(found.begin(), found.end(), expected.begin(), expected.end());
  if (got == found.end() && want == expected.end()) return testing::AssertionSuccess();
  auto failure = testing::AssertionFailure() << found.size() << " entries for " << expected.size() << " expected";
  if (got != found.end()) failure << "; found " << got->value << " at " << got->row << ", " << got->col;
  if (want != expected.end()) failure << "; expected " << want->value << " at " << want->row << ", " << want->col;
  return failure;
}

Allocator real_allocator() {
#if SPMUL_HAS_CUDA
  return general::device::pool_allocator();
#else
  return {};
#endif
}

}  // namespace

Entries Entries::as(Type type) const {
  std::vector<Entry> sorted = list;
  sort_by_rows(sorted);
  Entries result{rows, cols};
  for (const Entry& entry : sorted) {
    if (!result.list.empty() && result.list.back().row == entry.row && result.list.back().col == entry.col)
      result.list.back().value += entry.value;
    else
      result.list.push_back(entry);
  }
  for (Entry& entry : result.list) {
    alignas(double) std::array<std::byte, sizeof(Number)> element{};
    store(element.data(), type, 0, entry.value);
    entry.value = load(element.data(), type, 0);
  }
  return result;
}

Entries Entries::with(Operation operation) const {
  Entries result = *this;
  const bool transposes = operation == Operation::transpose || operation == Operation::adjoint;
  if (transposes) std::swap(result.rows, result.cols);
  for (Entry& entry : result.list) {
    if (transposes) std::swap(entry.row, entry.col);
    if (operation == Operation::conjugate || operation == Operation::adjoint) entry.value = std::conj(entry.value);
  }
  return result;
}

Entries Entries::nonzeros() const {
  Entries result = *this;
  std::erase_if(result.list, [](const Entry& entry) { return entry.value == 0.0; });
  return result;
}

Entries operator*(const Entries& a, const Entries& b) {
  std::vector<std::vector<Entry>> rows_of_b(b.rows);
  for (const Entry& entry : b.list) rows_of_b[entry.row].push_back(entry);
  Entries result{a.rows, b.cols};
  for (const Entry& left : a.list) {
    for (const Entry& right : rows_of_b[left.col])
      result.list.push_back({left.row, right.col, left.value * right.value});
  }
  return result.as(Type::complex128);
}

Entries operator*(Number factor, Entries matrix) {
  for (Entry& entry : matrix.list) entry.value *= factor;
  return matrix;
}

Entries operator+(Entries a, const Entries& b) {
  a.list.insert(a.list.end(), b.list.begin(), b.list.end());
  return a;
}

Number small_number(Random& random, Type type) {
  if (type == Type::boolean) return 1;
  const double real = general::is_unsigned_integer(type) ? random.between(1, 3) : random.pick({-2, -1, 1, 2, 3});
  return {real, is_complex(type) ? random.between(-2, 2) : 0.0};
}

Entries random_entries(Random& random, Type type, Shape shape, const std::function<int(std::int64_t)>& length) {
  Entries result{shape.rows, shape.cols};
  for (std::int64_t row = 0; row < shape.rows && shape.cols > 0; ++row) {
    for (int i = length(row); i > 0; --i) {
      result.list.push_back({row, random.between(0, shape.cols - 1), small_number(random, type)});
      std::swap(result.list.back(), result.list[random.between(0, result.list.size() - 1)]);
    }
  }
  return result;
}

Entries full(Shape shape, const std::function<Number()>& value) {
  Entries result{shape.rows, shape.cols};
  for (std::int64_t i = 0; i < shape.rows * shape.cols; ++i)
    result.list.push_back({i / shape.cols, i % shape.cols, value()});
  return result;
}

Entries identity(std::int64_t order) {
  Entries result{order, order};
  for (std::int64_t i = 0; i < order; ++i) result.list.push_back({i, i, 1});
  return result;
}

Format Format::pick(Random& random) {
  return {random.pick({spmul::Layout::csr, spmul::Layout::csc, spmul::Layout::coo}),
          random.pick({Type::int32, Type::int64}), random.between(0, 1)};
}

Arrays::Arrays(Device device, Type type, const Entries& entries, Format format) {
  const bool by_columns = format.layout == spmul::Layout::csc, is_compressed = format.layout != spmul::Layout::coo;
  auto [rows, cols, list] = entries.with(by_columns ? Operation::transpose : Operation::as_is);
  if (is_compressed) std::stable_sort(list.begin(), list.end(), [](auto& a, auto& b) { return a.row < b.row; });
  std::vector<Number> major(is_compressed ? rows + 1 : 0), minor, values;
  for (const Entry& entry : list) {
    if (is_compressed)
      major[entry.row + 1] += 1;
    else
      major.emplace_back(entry.row + format.base);
    minor.emplace_back(entry.col + format.base);
    values.push_back(entry.value);
  }
  if (is_compressed) {
    major[0] = format.base;
    std::partial_sum(major.begin(), major.end(), major.begin());
  }
  buffers_.emplace_back(device, encode(format.index_type, by_columns ? minor : major));
  buffers_.emplace_back(device, encode(format.index_type, by_columns ? major : minor));
  buffers_.emplace_back(device, encode(type, values));
  const auto array = [&](int i) { return Array{buffers_[i].data(), buffers_[i].size()}; };
  view_ = {format.layout,    type,     format.index_type, format.base, device, entries.rows, entries.cols,
           std::ssize(list), array(0), array(1),          array(2)};
}

Entries Arrays::read() const {
  const auto indices = [&](int which, bool is_compressed) {
    const Bytes bytes = buffers_[which].read();
    std::vector<std::int64_t> found;
    for (std::size_t i = 0; i < bytes.size() / size_of(view_.index_type); ++i) {
      const auto index = load_real<std::int64_t>(bytes.data(), view_.index_type, i) - view_.index_base;
      if (is_compressed)
        found.resize(index, static_cast<std::int64_t>(i) - 1);
      else
        found.push_back(index);
    }
    return found;
  };
  const auto rows = indices(0, view_.layout == spmul::Layout::csr),
             cols = indices(1, view_.layout == spmul::Layout::csc);
  const Bytes values = buffers_[2].read();
  Entries result{view_.rows, view_.cols};
  for (std::size_t i = 0; i < std::max(rows.size(), cols.size()); ++i) {
    result.list.push_back({rows.at(i), cols.at(i), load(values.data(), view_.type, i)});
  }
  return result;
}

SparseMatrix make_sparse(Device device, Type type, const Entries& entries, Format format,
                         const SparseOptions& options) {
  return SparseMatrix(Arrays(device, type, entries, format).view(), options);
}

Matrix make_dense(Device device, Type type, const Entries& entries, Layout layout) {
  Matrix matrix(device, type, {entries.rows, entries.cols}, layout);
  const View to = matrix.host_view();
  matrix.for_each([&](auto, auto row, auto col) { store(to.data, type, to.offset(0, row, col), 0); });
  for (const Entry& entry : entries.as(type).list)
    store(to.data, type, to.offset(0, entry.row, entry.col), entry.value);
  matrix.upload();
  return matrix;
}

testing::AssertionResult holds(const SparseMatrix& matrix, const Entries& expected, Format format) {
  const Entries placeholder{expected.rows, expected.cols, std::vector<Entry>(matrix.entries(), {0, 0, 77})};
  const Arrays exported(matrix.device(), matrix.type(), placeholder, format);
  matrix.export_to(exported.view());
  const Operation order = format.layout == spmul::Layout::csc ? Operation::transpose : Operation::as_is;
  return match(exported.read().with(order).list, expected.with(order).as(matrix.type()).list);
}

testing::AssertionResult holds(const Matrix& matrix, const Entries& expected) {
  Bytes bytes = matrix.device_bytes();
  const View view = matrix.view_of(bytes);
  Entries found{view.rows, view.cols};
  matrix.for_each([&](auto, auto row, auto col) {
    found.list.push_back({row, col, load(view.data, view.type, view.offset(0, row, col))});
    std::memset(static_cast<std::byte*>(view.data) + view.offset(0, row, col) * size_of(view.type), 0xFF,
                size_of(view.type));
  });
  if (bytes != Bytes(bytes.size(), std::byte{0xFF})) return testing::AssertionFailure() << "a gap was written";
  return match(found.nonzeros().list, expected.as(view.type).nonzeros().list);
}

testing::AssertionResult is_refused(Status status, std::string_view text, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    if (error.status() == status && std::string_view(error.what()).find(text) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "status " << static_cast<int>(error.status()) << ": " << error.what();
  }
  return testing::AssertionFailure() << "it was accepted";
}

SparseOptions Ledger::options() {
  const auto allocate = [](std::size_t bytes, int device, Stream stream, void* self) -> void* {
    auto& ledger = *static_cast<Ledger*>(self);
    void* data = ledger.grants_left-- > 0 ? real_allocator().allocate(bytes, device, stream, nullptr) : nullptr;
    if (data != nullptr) ledger.peak = std::max(ledger.peak, ledger.live += bytes);
    return data;
  };
  const auto deallocate = [](void* data, std::size_t bytes, int device, Stream stream, void* self) {
    static_cast<Ledger*>(self)->live -= bytes;
    real_allocator().deallocate(data, bytes, device, stream, nullptr);
  };
  return {.allocator = {allocate, deallocate, this}};
}

}  // namespace spmul::test
