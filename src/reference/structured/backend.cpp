#include "reference/structured/backend.hpp"

#include <algorithm>

#include "core/structured/formats/weight_quantization.hpp"

namespace spmul::reference {
namespace {

/// What lies outside the matrix reads as zero.
template <class T, int Size>
void read_group(const View& weight, std::int64_t batch, std::int64_t row, std::int64_t col, T (&group)[Size]) {
  for (int i = 0; i < Size; ++i) {
    group[i] = row < weight.rows && col + i < weight.cols ? weight.at<T>(batch, row, col + i) : T{};
  }
}

template <class T, int Size>
void write_group(const View& weight, std::int64_t batch, std::int64_t row, std::int64_t col, const T (&group)[Size],
                 std::uint32_t mask) {
  for (int i = 0; i < Size && row < weight.rows && col + i < weight.cols; ++i) {
    weight.at<T>(batch, row, col + i) = (mask >> i & 1) != 0 ? group[i] : T{};
  }
}

/// Calls visit(batch, row, col) for the corner of each block, in row-major order.
template <class Visit>
void for_each_block(const View& weight, int block_rows, int block_cols, Visit visit) {
  for (std::int64_t batch = 0; batch < weight.batches; ++batch) {
    for (std::int64_t row = 0; row < weight.rows; row += block_rows) {
      for (std::int64_t col = 0; col < weight.cols; col += block_cols) visit(batch, row, col);
    }
  }
}

template <class T>
void quantize(const View& weight, const PackedView& packed) {
  for (std::int64_t batch = 0; batch < packed.batches; ++batch) {
    std::fill_n(packed.data + batch * packed.batch_bytes, packed.bytes(), std::byte{0});
  }
  View padded = weight;
  padded.rows = packed.bands() * RecordLayout::rows;
  padded.cols = packed.band_records() * RecordLayout::cols;
  for_each_block(padded, 1, packed.scale_cols, [&](std::int64_t batch, std::int64_t row, std::int64_t first) {
    const std::int64_t end = std::min(first + packed.scale_cols, padded.cols);
    T group[4];
    std::uint32_t largest = 0;
    for (std::int64_t col = first; col < end; col += 4) {
      read_group(weight, batch, row, col, group);
      for (const T value : group) largest = std::max(largest, magnitude_key(value));
    }
    const T scale = scale_for<T>(largest, packed.bits);
    for (std::int64_t col = first; col < end; col += 4) {
      read_group(weight, batch, row, col, group);
      std::int8_t levels[4];
      for (int i = 0; i < 4; ++i) levels[i] = level_of(widen<float>(group[i]), widen<float>(scale), packed.bits);
      RecordGroup::at(packed, batch, row, col).write(levels, scale.bits);
    }
  });
}

template <class T>
void dequantize(const PackedView& packed, const View& weight) {
  for_each_block(weight, 1, 4, [&](std::int64_t batch, std::int64_t row, std::int64_t col) {
    const RecordGroup stored = RecordGroup::at(packed, batch, row, col);
    const T kept[2] = {value_of(stored.level(0), stored.scale<T>()), value_of(stored.level(1), stored.scale<T>())};
    T group[4];
    expand_group(kept, stored.nibble(), group);
    write_group(weight, batch, row, col, group, ~0U);
  });
}

template <class T>
double quantized_dot(const Product& product, std::int64_t batch, std::int64_t token, std::int64_t feature) {
  double sum = 0;
  for (std::int64_t col = 0; col < product.weight.cols; col += 4) {
    const RecordGroup stored = RecordGroup::at(product.weight, batch, feature, col);
    for (int slot = 0; slot < 2; ++slot) {
      const std::int64_t k = col + kept_position(Pattern::two_of_four, stored.nibble(), slot);
      if (k >= product.weight.cols) continue;
      sum += widen<double>(value_of(stored.level(slot), stored.scale<T>())) * product.x.load<double>(batch, token, k);
    }
  }
  return sum;
}

double dot(const Product& product, std::int64_t batch, std::int64_t token, std::int64_t feature) {
  const PackedView& weight = product.weight;
  if (weight.is_quantized()) {
    return visit_scale_type(weight.type, [&]<class T>() { return quantized_dot<T>(product, batch, token, feature); });
  }
  const int slots = weight.group_size() / 2;
  double sum = 0;
  for (std::int64_t kept = 0; kept < weight.kept(); ++kept) {
    const std::int64_t group = kept / slots;
    const std::uint32_t nibble = weight.nibble(batch, feature, group);
    const auto k = group * weight.group_size() + kept_position(weight.pattern, nibble, static_cast<int>(kept % slots));
    if (k >= weight.cols) continue;
    sum +=
        load_real<double>(weight.values(batch, feature), weight.type, kept) * product.x.load<double>(batch, token, k);
  }
  return sum;
}

}  // namespace

void prune(const View& weight, const View& pruned, Pattern pattern, PruneMethod method) {
  visit_group(weight.type, pattern, [&]<class T, int Size>() {
    const int rows = method == PruneMethod::tile ? Size : 1;
    for_each_block(weight, rows, Size, [&](std::int64_t batch, std::int64_t row, std::int64_t col) {
      T block[Size][Size]{};
      for (int r = 0; r < rows; ++r) read_group(weight, batch, row + r, col, block[r]);
      const std::uint32_t mask = method == PruneMethod::tile ? tile_mask(block) : strip_mask(block[0]);
      for (int r = 0; r < rows; ++r) write_group(pruned, batch, row + r, col, block[r], mask >> (Size * r));
    });
  });
}

std::int64_t first_bad_group(const View& weight, Pattern pattern) {
  std::int64_t first = no_bad_group;
  visit_group(weight.type, pattern, [&]<class T, int Size>() {
    for_each_block(weight, 1, Size, [&](std::int64_t batch, std::int64_t row, std::int64_t col) {
      T group[Size];
      read_group(weight, batch, row, col, group);
      if (first == no_bad_group && has_too_many<Size>(nonzero_mask(group))) {
        first = (batch * weight.rows + row) * weight.cols + col;
      }
    });
  });
  return first;
}

void compress(const View& weight, const PackedView& packed) {
  if (packed.is_quantized()) return visit_scale_type(packed.type, [&]<class T>() { quantize<T>(weight, packed); });
  for (std::int64_t batch = 0; batch < packed.batches; ++batch) {
    std::fill_n(packed.values(batch, 0), packed.value_bytes(), std::byte{0});
    std::fill_n(packed.words(batch), (packed.bytes() - packed.value_bytes()) / 4, metadata::padding_word);
  }
  visit_group(weight.type, packed.pattern, [&]<class T, int Size>() {
    for_each_block(weight, 1, Size, [&](std::int64_t batch, std::int64_t row, std::int64_t col) {
      T group[Size];
      read_group(weight, batch, row, col, group);
      const std::uint32_t nibble = nibble_of<Size>(nonzero_mask(group));
      for (int slot = 0; slot < Size / 2; ++slot) {
        packed.values<T>(batch, row)[col / 2 + slot] = group[kept_position(packed.pattern, nibble, slot)];
      }
      std::uint32_t& word = packed.words(batch)[packed.word_of(row, col / Size)];
      const int shift = packed.shift_of(row, col / Size);
      word = (word & ~(0xFU << shift)) | nibble << shift;
    });
  });
}

void to_dense(const PackedView& packed, const View& weight) {
  if (packed.is_quantized()) return visit_scale_type(packed.type, [&]<class T>() { dequantize<T>(packed, weight); });
  visit_group(weight.type, packed.pattern, [&]<class T, int Size>() {
    for_each_block(weight, 1, Size, [&](std::int64_t batch, std::int64_t row, std::int64_t col) {
      T group[Size];
      expand_group(packed.values<T>(batch, row) + col / 2, packed.nibble(batch, row, col / Size), group);
      write_group(weight, batch, row, col, group, ~0U);
    });
  });
}

void multiply(const Product& product) {
  const View& out = product.out;
  for_each_block(out, 1, 1, [&](std::int64_t batch, std::int64_t token, std::int64_t feature) {
    const double value = product.epilogue.apply(dot(product, batch, token, feature), batch, token, feature);
    store_real(out.data, out.type, out.offset(batch, token, feature), value);
  });
}

}  // namespace spmul::reference
