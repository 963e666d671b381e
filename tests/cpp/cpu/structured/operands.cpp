#include "cpu/structured/operands.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>
#include <random>

#include "core/error.hpp"
#include "reference/structured/backend.hpp"

namespace spmul::test {
namespace {

std::mt19937 random_bits;

View view_of(Type type, Extent shape, Order order) {
  const auto [rows, cols, batches] = shape;
  const std::int64_t col_stride = order == Order::rows ? 1 : (order == Order::cols ? rows : 2);
  const std::int64_t row_stride = order == Order::rows ? cols : (order == Order::cols ? 1 : 2 * cols + 1);
  const std::int64_t batch_stride = order == Order::spread ? rows * row_stride : rows * cols;
  const auto stride = [](std::int64_t size, std::int64_t step) { return size > 1 ? step : 0; };
  return {nullptr,
          type,
          batches,
          rows,
          cols,
          stride(batches, batch_stride),
          stride(rows, row_stride),
          stride(cols, col_stride)};
}

template <class Visit>
void for_each_offset(const View& view, Visit visit) {
  for (std::int64_t batch = 0; batch < view.batches; ++batch) {
    for (std::int64_t row = 0; row < view.rows; ++row) {
      for (std::int64_t col = 0; col < view.cols; ++col) visit(view.offset(batch, row, col));
    }
  }
}

}  // namespace

FencedBytes::FencedBytes(std::size_t size) : size_(size) {
  const std::size_t page = getpagesize(), open = round_up(size, page);
  void* start = mmap(nullptr, open + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mapping_.reset(start, [length = open + page](void* address) { munmap(address, length); });
  data_ = static_cast<std::byte*>(start) + open - size;
  mprotect(data_ + size, page, PROT_NONE);
  std::memset(data_, 0xFF, size);
}

bool FencedBytes::operator==(const FencedBytes& other) const {
  return size_ == other.size_ && std::memcmp(data_, other.data_, size_) == 0;
}

FencedMatrix::FencedMatrix(Type element, Extent shape, Order order)
    : View(view_of(element, shape, order)),
      memory(is_empty() ? 0 : (offset(batches - 1, rows - 1, cols - 1) + 1) * size_of(element)) {
  data = memory.data();
}

FencedMatrix& FencedMatrix::fill(const std::function<double()>& next) {
  for_each_offset(*this, [&](std::int64_t index) { store_real(data, type, index, next()); });
  return *this;
}

FencedMatrix& FencedMatrix::fill_small() {
  return fill([] { return static_cast<int>(random_bits() % 9) - 4; });
}

FencedMatrix& FencedMatrix::fill_real() {
  std::uniform_real_distribution<double> uniform(-1, 1);
  return fill([&] { return uniform(random_bits) * (type == Type::int8 ? 130 : 1); });
}

FencedMatrix& FencedMatrix::fill_awkward() {
  constexpr double special[] = {0.0, -0.0, 0.0, 1, -1, 1, 2, -128, INFINITY, -INFINITY, NAN};
  for_each_offset(*this, [&](std::int64_t index) {
    const std::uint32_t bits = random_bits();
    std::memcpy(memory.data() + index * size_of(type), &bits, size_of(type));
    // Infinities and NaNs are rare enough to leave most 4 x 4 blocks finite.
    const std::size_t choice = random_bits() % (bits % 8 == 0 ? std::size(special) : 16);
    if (choice < (bits % 8 == 0 ? std::size(special) : 8)) store_real(data, type, index, special[choice]);
  });
  return *this;
}

std::vector<double> FencedMatrix::values() const {
  std::vector<double> all;
  for_each_offset(*this, [&](std::int64_t index) { all.push_back(load_real<double>(data, type, index)); });
  return all;
}

FencedWeight::FencedWeight(const View& shape, Pattern of)
    : TwoFour{{shape.type, of, shape.rows, shape.cols}}, memory(bytes() * shape.batches) {
  data = memory.data();
  batches = shape.batches;
  batch_bytes = batches > 1 ? bytes() : 0;
}

FencedWeight pack(const View& weight, Pattern pattern) {
  FencedWeight packed(weight, pattern);
  reference::prune(weight, weight, pattern, PruneMethod::strip);
  reference::compress(weight, packed);
  return packed;
}

std::string first_difference(const FencedMatrix& actual, const FencedMatrix& expected, double absolute,
                             double relative) {
  const std::vector<double> got = actual.values(), wanted = expected.values();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) continue;
    if (std::isfinite(wanted[i]) && std::fabs(got[i] - wanted[i]) <= absolute + relative * std::fabs(wanted[i]))
      continue;
    return concat("[", i / actual.cols, ", ", i % actual.cols, "] is ", got[i], "; expected ", wanted[i], ", which is ",
                  wanted[i] - got[i], " more");
  }
  return "";
}

}  // namespace spmul::test
