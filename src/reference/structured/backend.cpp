#include "reference/structured/backend.hpp"

#include <algorithm>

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

/// Steps through a matrix in row-major order, and calls visit(batch, row, col).
template <class Visit>
void for_each_corner(const View& weight, int row_step, int col_step, Visit visit) {
  for (std::int64_t batch = 0; batch < weight.batches; ++batch) {
    for (std::int64_t row = 0; row < weight.rows; row += row_step) {
      for (std::int64_t col = 0; col < weight.cols; col += col_step) visit(batch, row, col);
    }
  }
}

/// Keeps the places where `pattern`, which has the weight's type, is not zero.
void pack(const View& weight, const TwoFour& packed, const View& pattern) {
  for (std::int64_t batch = 0; batch < packed.batches; ++batch) {
    std::fill_n(packed.values(batch, 0), packed.value_bytes(), std::byte{0});
    std::fill_n(packed.words(batch), (packed.bytes() - packed.value_bytes()) / 4, padding_word);
  }
  packed.visit_elements([&]<class T, int Size>() {
    for_each_corner(weight, 1, Size, [&](std::int64_t batch, std::int64_t row, std::int64_t col) {
      T group[Size];
      read_group(pattern, batch, row, col, group);
      const std::uint32_t nibble = nibble_of<Size>(nonzero_mask(group));
      read_group(weight, batch, row, col, group);
      for (int slot = 0; slot < Size / 2; ++slot) {
        packed.values<T>(batch, row)[col / 2 + slot] = group[kept_position(packed.pattern, nibble, slot)];
      }
      std::uint32_t& word = packed.words(batch)[packed.word_of(row, col / Size)];
      const int shift = packed.shift_of(row, col / Size);
      word = (word & ~(0xFU << shift)) | nibble << shift;
    });
  });
}

void pack(const View& weight, const TwoFour& packed) { pack(weight, packed, weight); }

void pack(const View& weight, const Quantized& packed) {
  for (std::int64_t batch = 0; batch < packed.batches; ++batch) {
    std::fill_n(packed.superblock_at(batch, 0, 0), packed.bytes() / 4, 0);
  }
  View padded = weight;
  padded.rows = packed.superblocks_down() * Superblock::rows;
  padded.cols = packed.superblocks_across() * Superblock::cols;
  packed.visit_elements([&]<class T, int Size>() {
    for_each_corner(padded, 1, packed.scale_cols, [&](std::int64_t batch, std::int64_t row, std::int64_t first) {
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
        packed.levels_at(batch, row, col).write(levels, scale.bits);
      }
    });
  });
}

template <class Format>
double dot(const Format& weight, const View& x, std::int64_t batch, std::int64_t token, std::int64_t feature) {
  double sum = 0;
  weight.visit_elements([&]<class T, int Size>() {
    for (std::int64_t col = 0; col < weight.cols; col += Size) {
      const auto [values, nibble] = weight.template group<T, Size>(batch, feature, col / Size);
      for (int slot = 0; slot < Size / 2; ++slot) {
        const std::int64_t k = col + kept_position(weight.pattern, nibble, slot);
        if (k < weight.cols) sum += widen<double>(values[slot]) * x.load<double>(batch, token, k);
      }
    }
  });
  return sum;
}

}  // namespace

void prune(const View& weight, const View& pruned, Pattern pattern, PruneMethod method) {
  visit_group(weight.type, pattern, [&]<class T, int Size>() {
    const int rows = method == PruneMethod::tile ? Size : 1;
    for_each_corner(weight, rows, Size, [&](std::int64_t batch, std::int64_t row, std::int64_t col) {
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
    for_each_corner(weight, 1, Size, [&](std::int64_t batch, std::int64_t row, std::int64_t col) {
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
  visit_format(packed, [&](const auto& format) { pack(weight, format); });
}

void to_dense(const PackedView& packed, const View& weight) {
  visit_format(packed, [&](const auto& format) {
    format.visit_elements([&]<class T, int Size>() {
      for_each_corner(weight, 1, Size, [&](std::int64_t batch, std::int64_t row, std::int64_t col) {
        const auto [values, nibble] = format.template group<T, Size>(batch, row, col / Size);
        T group[Size];
        expand_group(values, nibble, group);
        write_group(weight, batch, row, col, group, ~0U);
      });
    });
  });
}

void pack_both_ways(const TwoWayPacking& call) {
  const PackedView& shape = call.packed;
  const std::int64_t size = shape.rows * shape.cols;
  std::vector<float> room(2 * shape.batches * size);
  const View weight{room.data(), shape.type, shape.batches, shape.rows, shape.cols, size, shape.cols, 1};
  View pattern = weight;
  if (call.mask.is_present()) {
    pattern.data = room.data() + shape.batches * size;
    for_each_corner(weight, 1, 1, [&](auto... at) {
      const bool is_kept = call.mask.load<float>(at...) != 0;
      store_real(weight.data, weight.type, weight.offset(at...), is_kept ? call.weight.load<float>(at...) : 0);
      store_real(pattern.data, weight.type, weight.offset(at...), is_kept ? 1.0 : 0.0);
    });
  } else {
    to_dense(call.source, weight);
  }
  const auto is_spoiled = [](const View& values, const View& kept, const TwoFour& packed) {
    const bool is_overfull = first_bad_group(kept, Pattern::two_of_four) != no_bad_group;
    if (packed.data == nullptr) return is_overfull;
    pack(values, packed, kept);
    if (is_overfull) {
      for_each_corner(values, 1, static_cast<int>(values.cols),
                      [&](auto batch, auto row, auto) { spoil_row(packed, batch, row); });
    }
    return is_overfull;
  };
  *call.overfull = is_spoiled(weight, pattern, call.packed) ? SPMUL_OVERFULL_ROW : 0;
  if (is_spoiled(weight.transposed(), pattern.transposed(), call.transposed)) *call.overfull |= SPMUL_OVERFULL_COLUMN;
}

void apply_mask(const View& weight, const View& mask, const View& masked) {
  visit_weight_type(weight.type, [&]<class T>() {
    for_each_corner(weight, 1, 1, [&](auto... at) {
      masked.at<T>(at...) = mask.load<float>(at...) != 0 ? weight.at<T>(at...) : T{};
    });
  });
}

void multiply(const Product& product) {
  const View& out = product.out;
  const Epilogue& epilogue = product.epilogue;
  visit_format(product.weight, [&](const auto& weight) {
    for_each_corner(out, 1, 1, [&](std::int64_t batch, std::int64_t token, std::int64_t feature) {
      const auto store = [&](double value) {
        store_real(out.data, out.type, out.offset(batch, token, feature), value);
      };
      if (product.is_grouped()) {
        if (token >= product.end_of(out.batches - 1)) return store(0);
        if (token >= product.end_of(batch) || (batch > 0 && token < product.end_of(batch - 1))) return;
      }
      const double up = epilogue.is_gated() ? dot(weight, product.x, batch, token, epilogue.up_rows + feature) : 0;
      store(epilogue.apply(dot(weight, product.x, batch, token, feature), up, batch, token, feature));
    });
  });
}

}  // namespace spmul::reference
