#pragma once

#include "core/general/backend.hpp"

namespace spmul::api {

/// A back end with the place where it runs.
struct Engine {
  const general::Backend& backend;
  general::Context context;

  /// `offered` may be empty.
  static Engine on(Queue queue, const Allocator& offered);

  void cast(const View& from, const View& to, bool conjugate) const;
};

/// Half-precision numbers that go on to be scaled or widened are kept in fp32, so that they are rounded only once.
constexpr Type unrounded(Type type) { return general::is_half(type) ? Type::fp32 : type; }

/// A row-major matrix that lasts for one call.
struct Temporary {
  general::Buffer buffer;
  View view;

  Temporary() = default;
  Temporary(const Engine& engine, Type type, std::int64_t rows, std::int64_t cols)
      : buffer(engine.context, rows * cols, size_of(type)),
        view(general::row_major_view(buffer.data(), type, rows, cols)) {}

  /// `source` itself, or a converted copy.
  Temporary(const Engine& engine, const View& source, Type type, bool conjugate) : view(source) {
    if (source.type == type && !conjugate) return;
    *this = Temporary(engine, type, source.rows, source.cols);
    engine.cast(source, view, conjugate);
  }
};

}  // namespace spmul::api
