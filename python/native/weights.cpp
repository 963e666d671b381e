// Binds the calls that prune, check, compress and expand 2:4 weights.
#include "weights.hpp"

#include "module.hpp"
#include "slices.hpp"
#include "spmul/quantize.hpp"

namespace spmul::python {
namespace {

Packed layout_of(Type type, const Axes& shape, int pattern, int bits = 0, int group_size = 0) {
  if (shape.size() < 2 || std::ranges::min(shape) < 0) {
    fail(Status::argument, "weight is ", shape, "; expected [out, in], or [..., out, in] for a batch");
  }
  Packed layout{.type = type,
                .rows = shape[-2],
                .cols = shape[-1],
                .pattern = static_cast<Pattern>(pattern),
                .bits = bits,
                .group_size = group_size};
  layout.bytes = packed_bytes(layout);
  return layout;
}

std::int64_t total_bytes(const Packed& layout, const Axes& shape) {
  auto bytes = static_cast<std::int64_t>(layout.bytes);
  for (const std::int64_t size : shape.without_last(2)) {
    if (__builtin_mul_overflow(bytes, size, &bytes))
      fail(Status::argument, "weight is ", shape, ", which is too large");
  }
  return bytes;
}

Array dense_weight(nb::handle object, int pattern) {
  Array weight = Array::input(object, "weight");
  layout_of(weight.type, weight.shape, pattern);
  return weight;
}

/// Calls visit(slice of a, slice of b, the number of its first batch) without the interpreter's lock.
template <class Visit>
void for_each_slice(Strided a, Strided b, Visit visit) {
  if (a.is_empty()) return;
  std::array operands{&a, &b};
  const Slices slices(operands, 2);
  const Unlocked released;
  for (std::int64_t i = 0; i < slices.count(); ++i) {
    const Strided part = slices.slice(a, i);
    visit(part, slices.slice(b, i), i * part.shape[0]);
  }
}

/// The weight's bytes with two inner axes, as its dense form has.
Strided bytes_as_matrices(Weight& weight) {
  Strided bytes = weight.bytes();
  bytes.insert_axis(1);
  return bytes;
}

nb::object pruned_copy(nb::handle object, int pattern, int method) {
  const Array weight = dense_weight(object, pattern);
  const Array pruned = weight.empty_beside(weight.shape, weight.type, "pruned");
  const PruneOptions options{static_cast<Pattern>(pattern), static_cast<PruneMethod>(method), weight.stream()};
  for_each_slice(weight, pruned, [&](auto& from, auto&& to, auto) { prune(from.matrix(), to.matrix(), options); });
  return pruned.object;
}

bool has_pattern(nb::handle object, int pattern) {
  const Array weight = dense_weight(object, pattern);
  const PruneOptions options{.pattern = static_cast<Pattern>(pattern), .stream = weight.stream()};
  bool answer = true;
  for_each_slice(weight, weight,
                 [&](auto& part, auto&&, auto) { answer = answer && is_pruned(part.matrix(), options); });
  return answer;
}

/// spmul::compress reads a weight twice, so that a failure leaves the buffer as it was. A new buffer needs no such
/// care, so a tensor is checked while it is packed. False if that could not be done, or if a group is bad.
bool compress_in_one_pass(Weight& weight, const Array& dense) {
  if (dense.library->exchange == nullptr || dense.ndim() > 3 || dense.is_empty()) return false;
  if (dense.device.kind == SPMUL_CUDA) {
    // Fetching the status takes as long as reading this much again.
    constexpr std::ptrdiff_t least_bytes = 40'000'000;
    const auto [first, end] = dense.extent();
    if (end - first < least_bytes || nb::cast<bool>(dense.library->call("is_capturing"))) return false;
  }
  const Array is_bad = dense.empty_beside({}, Type::int32, "status");
  const PatternStatus status{reinterpret_cast<std::int32_t*>(is_bad.data), nullptr};
  const Stream stream = dense.stream();
  for_each_slice(dense, bytes_as_matrices(weight), [&](auto& from, auto&& to, auto) {
    compress_async(from.matrix(), weight.packed(to), status, stream);
  });
  return nb::cast<int>(in_python([&] { return is_bad.object.attr("item")(); })) == 0;  // This waits for the stream.
}

void compress_into(Weight& weight, nb::handle object, bool checks) {
  const Array dense = Array::input(object, "weight");
  if (dense.shape != weight.shape()) fail(Status::argument, "weight is ", dense.shape, "; expected ", weight.shape());
  if (checks && compress_in_one_pass(weight, dense)) return;
  const Stream stream = dense.stream();
  for_each_slice(dense, bytes_as_matrices(weight), [&](auto& from, auto&& to, std::int64_t first_batch) {
    if (!checks) return compress_async(from.matrix(), weight.packed(to), {}, stream);
    try {
      compress(from.matrix(), weight.packed(to), stream);
    } catch (const PatternError& error) {
      if (first_batch == 0) throw;
      Position at = error.position();
      at.batch += first_batch;
      throw PatternError("from batch " + std::to_string(first_batch) + " on, " + error.what(), at);
    }
  });
}

nb::object expand(Weight& weight) {
  const Array dense = weight.buffer().empty_beside(weight.shape(), weight.type(), "weight");
  const Stream stream = dense.stream();
  for_each_slice(dense, bytes_as_matrices(weight),
                 [&](auto& to, auto&& from, auto) { to_dense(weight.packed(from), to.matrix(), stream); });
  weight.record_stream(dense, stream);
  return dense.object;
}

/// Calls convert(weight, levels, scales) for each slice of a quantized weight.
template <class Convert>
void with_levels(Weight& weight, Strided levels, Strided scales, Convert convert) {
  const Axes batches = weight.shape().without_last(2);
  if (levels.shape != weight.shape() || scales.ndim() != levels.ndim() || scales.shape.without_last(2) != batches) {
    fail(Status::argument, "levels is ", levels.shape, " and scales is ", scales.shape, ", but the weight is ",
         weight.shape());
  }
  if (levels.is_empty()) return;
  Strided bytes = bytes_as_matrices(weight);
  std::array operands{&levels, &scales, &bytes};
  const Slices slices(operands, 2);
  const Unlocked released;
  for (std::int64_t i = 0; i < slices.count(); ++i) {
    convert(weight.packed(slices.slice(bytes, i)), slices.slice(levels, i).matrix(), slices.slice(scales, i).matrix());
  }
}

void write_levels(Weight& weight, nb::handle levels, nb::handle scales) {
  const Array steps = Array::input(levels, "levels"), factors = Array::input(scales, "scales");
  with_levels(weight, steps, factors, [](const Packed& to, const Dense& l, const Dense& s) { from_levels(l, s, to); });
}

nb::tuple read_levels(Weight& weight) {
  Axes shape = weight.shape();
  const Array levels = weight.buffer().empty_beside(shape, Type::int8, "levels");
  const std::int64_t cols = shape[-1], size = weight.group_size();
  shape[-1] = size == 0 ? std::min<std::int64_t>(cols, 1) : (cols + size - 1) / size;
  const Array scales = weight.buffer().empty_beside(shape, weight.type(), "scales");
  with_levels(weight, levels, scales, to_levels);
  return nb::make_tuple(levels.object, scales.object);
}

}  // namespace

Weight::Weight(nb::handle buffer, int type, nb::handle shape, int pattern, int bits, int group_size,
               bool records_streams)
    : buffer_(Array::input(buffer, "the weight's buffer")),
      shape_(shape),
      layout_(layout_of(static_cast<Type>(type), shape_, pattern, bits, group_size)),
      total_bytes_(total_bytes(layout_, shape_)),
      records_streams_(records_streams) {
  this->buffer();
}

const Array& Weight::buffer() {
  buffer_.refresh();
  if (buffer_.type != Type::uint8 || buffer_.ndim() != 1 || buffer_.shape[0] != total_bytes_ ||
      (total_bytes_ > 0 && buffer_.strides[0] != 1)) {
    fail(Status::argument, buffer_.name, " is ", buffer_.shape, "; expected ", total_bytes_,
         " contiguous uint8 values");
  }
  return buffer_;
}

void Weight::record_stream(const Array& beside, Stream current) {
  if (!records_streams_ || buffer_.device.kind != SPMUL_CUDA) return;
  const Stream stream = beside.library == buffer_.library ? current : buffer_.stream();
  if (stream == last_recorded_) return;
  buffer_.library->call("record_stream", buffer_.object);
  last_recorded_ = stream;
}

Strided Weight::bytes() {
  Strided view = buffer();
  view.name = "weight";
  view.shape = view.strides = shape_.without_last(1);
  view.shape[-1] = static_cast<std::int64_t>(layout_.bytes);
  view.strides[-1] = 1;
  for (int axis = view.ndim() - 1; axis > 0; --axis) view.strides[axis - 1] = view.strides[axis] * view.shape[axis];
  return view;
}

Packed Weight::packed(const Strided& batch) const {
  Packed view = layout_;
  view.data = batch.data;
  view.device = batch.device;
  view.batch_bytes = batch.strides[0];
  view.batches = view.batch_bytes == 0 && layout_.bytes > 0 ? 1 : batch.shape[0];
  view.bytes += (view.batches - 1) * view.batch_bytes;
  return view;
}

void bind_weights(nb::module_& module) {
  nb::class_<Weight>(module, "Weight")
      .def(nb::init<nb::handle, int, nb::handle, int, int, int, bool>(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg() = true)
      .def("compress", compress_into)
      .def("to_dense", expand)
      .def("write_levels", write_levels)
      .def("read_levels", read_levels);
  module.def("packed_bytes", [](int type, nb::handle sizes, int pattern, int bits, int group_size) {
    const Axes shape(sizes);
    return total_bytes(layout_of(static_cast<Type>(type), shape, pattern, bits, group_size), shape);
  });
  module.def("prune", pruned_copy);
  module.def("is_pruned", has_pattern);
}

}  // namespace spmul::python
