// Binds the calls that pack a weight under a mask, and transpose it. Each takes single matrices.
#include "spmul/training.hpp"

#include "module.hpp"
#include "weights.hpp"

namespace spmul::python {
namespace {

Packed whole(Weight& weight) {
  Strided bytes = weight.bytes();
  if (bytes.ndim() != 1) fail(Status::argument, "weight is ", weight.shape(), "; expected [out, in]");
  bytes.insert_axis(1);
  return weight.packed(bytes);
}

/// Calls pack(packed, transposed, overfull, stream), and returns `overfull` as an array on the weight's device.
template <class Pack>
nb::object with_outputs(Weight& packed, Weight* transposed, Pack pack) {
  const Array overfull = packed.buffer().empty_beside({}, Type::int32, "overfull");
  const Packed first = whole(packed);
  const std::optional<Packed> second = transposed != nullptr ? std::optional(whole(*transposed)) : std::nullopt;
  const Stream stream = overfull.stream();
  {
    const Unlocked released;
    pack(first, second, reinterpret_cast<std::int32_t*>(overfull.data), stream);
  }
  return overfull.object;
}

nb::object pack_masked(nb::handle weight, nb::handle mask, Weight& packed, Weight* transposed) {
  const Array values = Array::input(weight, "weight"), kept = Array::input(mask, "mask");
  return with_outputs(packed, transposed,
                      [&](auto... outputs) { compress_masked(values.matrix(), kept.matrix(), outputs...); });
}

nb::object pack_transpose(Weight& packed, Weight* transposed) { return with_outputs(packed, transposed, transpose); }

void write_masked(nb::handle weight, nb::handle mask, nb::handle out) {
  const Array values = Array::input(weight, "weight"), kept = Array::input(mask, "mask");
  const Array masked = Array::output(out, "out");
  const Stream stream = masked.stream();
  const Unlocked released;
  apply_mask(values.matrix(), kept.matrix(), masked.matrix(), stream);
}

}  // namespace

void bind_training(nb::module_& module) {
  module.def("compress_masked", pack_masked, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("transpose", pack_transpose, nb::arg(), nb::arg().none());
  module.def("apply_mask", write_masked);
}

}  // namespace spmul::python
