// The product for a few tokens, which is bound by memory: the weight streams through the registers once.
//
// Every processor shuffles quickly within 128 bits. So each 128 bits of a vector hold 16 bytes of x, and against them
// the 8 bytes of kept values from each row of a pair. In fp32:
//
//   x         x0    x1    x2    x3        one group
//   picked    x[i]  x[j]  x[k]  x[l]      shuffled by the four values' positions
//   values    a0    a1    b0    b1        of rows a and b
//
// A Method says how such vectors are multiplied:
//   Staged, Sum        the types that x is copied to and that a lane sums in
//   load(elements)     a vector of Staged
//   pick(bits)         turns each lane's low positions into a shuffle's control
//   accumulate(sum, x, picks, values)
//   x_offset           the bits that staging flips in each word of x; dot(sum, x, values) takes their share out again
#pragma once

#include "cpu/simd/epilogue.hpp"

namespace spmul::cpu::SPMUL_TARGET {

/// The method for every type. Over one window, a lane's int8 products sum to at most 2^23, so they too are exact.
struct FloatMethod {
  using Staged = float;
  using Sum = Floats;
  static constexpr std::uint32_t x_offset = 0;

  template <class T>
  static Words load(const T* elements) {
    return as_words(load_floats(elements));
  }
  static Words pick(Words bits) { return bits; }
  static Floats accumulate(Floats sum, Words x, Words picks, Words values) {
    return multiply_add(shuffle_floats(as_floats(x), picks), as_floats(values), sum);
  }
};

template <class T, class Method>
class Narrow {
 public:
  static constexpr int most_tokens = 64;

  static void multiply(const Product& product, const Tile& tile) {
    Words x[x_bytes / sizeof(Words)];
    Sums sums(tile, Sums::Along::features);

    const int passes = ceil_div(tile.tokens, register_tokens), pass_tokens = ceil_div(tile.tokens, passes);
    const int depth = std::min(depth_for(pass_tokens), Window::most_cols_of(product.weight));
    Window window(product.weight, tile, depth);
    for (std::int64_t col = 0; col < product.weight.cols; col += depth) {
      for (int token = 0; token < tile.tokens; token += pass_tokens) {
        const int tokens = std::min(pass_tokens, tile.tokens - token);
        for (int t = 0; t < tokens; ++t) {
          const T* row = &product.x.at<T>(tile.batch, tile.first_token + token + t, col);
          stage(row, product.x.col_stride, window.cols_from(col), x + 2 * t, 2 * tokens);
        }
        for (int feature = 0; feature < tile.features; feature += Window::rows) {
          window.move_to(feature, col);
          for (int row = 0; row < std::min(Window::pair_distance, window.rows_inside()); ++row) {
            window.prefetch_next_positions(Window::pair_distance);
            multiply_quartet(Quartet(window, row), window.kept(), x, tokens, sums.at(token, feature + row),
                             sums.stride());
          }
        }
      }
    }
    sums.finish(product);
  }

 private:
  using Sum = typename Method::Sum;
  static constexpr int lane_values = 4 / sizeof(typename Method::Staged), vector_values = lanes * lane_values;
  static constexpr int register_tokens = registers / 4;  // A token has two sums, and sums get half of the registers.
  static constexpr int x_bytes = 65536;                  // Of the stack.

  /// Memory is fastest in long runs, even though x must then come from L2. More than four tokens would ask too much of
  /// L2, so their x is kept small enough for L1.
  static int depth_for(int pass_tokens) {
    constexpr int multiple = std::max(Window::col_multiple, 2 * vector_values);
    const int bytes = pass_tokens <= 4 ? x_bytes : x_bytes / 2;
    const int cols = bytes / pass_tokens / static_cast<int>(sizeof(typename Method::Staged));
    return cols / multiple * multiple;
  }

  /// Two pairs of rows. Each of the four is a long run of memory, which the next quartet's row carries on.
  struct Quartet {
    const T* values[4];
    const std::uint32_t* positions[2];
    std::int64_t to_next;  ///< In bytes.

    Quartet(const Window& window, int row)
        : positions{window.positions(row), window.positions(row + 2 * Window::pair_distance)},
          to_next(window.values(row + 1 < Window::pair_distance ? row + 1 : Window::rows) - window.values(row)) {
      for (int r = 0; r < 4; ++r)
        values[r] = reinterpret_cast<const T*>(window.values(row + r * Window::pair_distance));
    }
  };

  /// Which word of a pair's positions, and which bit of it, each lane starts at. A vector from each row is interleaved
  /// into two halves: the first takes the low 8 bytes of every 16.
  struct Places {
    std::uint32_t word[2][lanes]{}, bit[2][lanes]{};

    constexpr Places() {
      for (int half = 0; half < 2; ++half) {
        for (int lane = 0; lane < lanes; ++lane) {
          const int value = (lane / 4 * 4 + 2 * half + lane % 2) * lane_values;
          word[half][lane] = value / Window::word_values;
          bit[half][lane] = 2 * (value % Window::word_values) + 16 * (lane / 2 % 2);
        }
      }
    }
  };
  static constexpr Places places{};

  /// Copies one token's x, so that the inner loop sees no stride, no ragged end and no conversion.
  [[gnu::noinline]] static void stage(const T* x, std::int64_t step, int cols, Words* staged, int stride) {
    for (int col = 0; col < cols; col += 2 * vector_values, staged += stride) {
      T padded[2 * vector_values];
      const T* run = contiguous(x + col * step, step, cols - col, padded);
      const Words first = Method::load(run) ^ Method::x_offset;
      const Words second = Method::load(run + vector_values) ^ Method::x_offset;
      staged[0] = even_quads(first, second);
      staged[1] = odd_quads(first, second);
    }
  }

  /// Adds a pair's lanes, which go a a b b, to the totals of its rows.
  static void add_lanes(Sum sum, std::uint32_t* totals) {
    using Lane = std::conditional_t<std::is_integral_v<T>, std::uint32_t, float>;
    using Quad [[gnu::vector_size(16)]] = Lane;
    Quad quads[lanes / 4];
    if constexpr (std::is_integral_v<T> && std::is_same_v<Sum, Floats>) {
      store(quads, to_words(sum));
    } else {
      store(quads, sum);
    }
    for (int i = 1; i < lanes / 4; ++i) quads[0] += quads[i];
    for (int r = 0; r < 2; ++r, totals += Window::pair_distance) {
      store(totals, load<Lane>(totals) + (quads[0][2 * r] + quads[0][2 * r + 1]));
    }
  }

  template <int Tokens>
  static void multiply_vectors(const Quartet& quartet, int vectors, const Words* x, std::uint32_t* totals, int stride) {
    Sum sums[Tokens][2]{}, offsets[2]{};
    for (std::ptrdiff_t v = 0; v < vectors; ++v, x += 2 * Tokens) {
#pragma GCC unroll 2
      for (int pair = 0; pair < 2; ++pair) {
        const T* a = quartet.values[2 * pair] + v * vector_values;
        const T* b = quartet.values[2 * pair + 1] + v * vector_values;
        prefetch<Cache::second>(a, quartet.to_next);
        prefetch<Cache::second>(b, quartet.to_next);
        const Words row_a = Method::load(a), row_b = Method::load(b);
        const std::uint32_t* words = quartet.positions[pair] + v * (vector_values / Window::word_values);
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          const Words values = half == 0 ? interleave_low_pairs(row_a, row_b) : interleave_high_pairs(row_a, row_b);
          const Words picks = Method::pick(gather_words(words, places.word[half]) >> load<Words>(places.bit[half]));
#pragma GCC unroll 16
          for (int t = 0; t < Tokens; ++t) {
            sums[t][pair] = Method::accumulate(sums[t][pair], x[2 * t + half], picks, values);
          }
          if constexpr (Method::x_offset != 0) {
            offsets[pair] = Method::dot(offsets[pair], Words{} + Method::x_offset, values);
          }
        }
      }
    }
#pragma GCC unroll 16
    for (int t = 0; t < Tokens; ++t, totals += stride) {
      add_lanes(sums[t][0] - offsets[0], totals);
      add_lanes(sums[t][1] - offsets[1], totals + 2 * Window::pair_distance);
    }
  }

  template <int... Fewer>
  static constexpr auto loops(std::integer_sequence<int, Fewer...>) {
    return std::array{multiply_vectors<Fewer + 1>...};
  }

  static void multiply_quartet(Quartet quartet, int kept, const Words* x, int tokens, std::uint32_t* totals,
                               int stride) {
    static constexpr auto by_tokens = loops(std::make_integer_sequence<int, register_tokens>{});
    const int vectors = kept / vector_values, whole = vectors * vector_values;
    by_tokens[tokens - 1](quartet, vectors, x, totals, stride);
    if (whole == kept) return;
    T padded[4][vector_values];
    for (int r = 0; r < 4; ++r) quartet.values[r] = contiguous(quartet.values[r] + whole, 1, kept - whole, padded[r]);
    for (const std::uint32_t*& words : quartet.positions) words += whole / Window::word_values;
    by_tokens[tokens - 1](quartet, 1, x + 2 * tokens * vectors, totals, stride);
  }
};

template <class T, class Method>
constexpr TileKernel narrow_kernel_of(const char* description) {
  return {description, Narrow<T, Method>::multiply, Narrow<T, Method>::most_tokens};
}

inline TileKernel narrow_kernel(Type type) {
  return visit_weight_type(type, []<class T>() { return narrow_kernel_of<T, FloatMethod>("narrow in fp32"); });
}

}  // namespace spmul::cpu::SPMUL_TARGET
