#include "scratch.hpp"

namespace spmul::python {

Scratch::Scratch(const Array& beside, const Axes& shape) {
  // PyTorch allocates through DLPack in a third of the time that it takes from Python, which also has its errors.
  if (const dlpack::ExchangeApi* exchange = beside.library->exchange) {
    const dlpack::DeviceType kind = beside.device.kind == SPMUL_CUDA ? dlpack::cuda : dlpack::cpu;
    const dlpack::DataType bytes{dlpack::unsigned_integer, 8, 1};
    dlpack::Tensor like{nullptr, kind, beside.device.index, shape.size(), bytes, shape.begin(), nullptr, 0};
    dlpack::OwnedTensor* made = nullptr;
    if (exchange->allocate(&like, &made, nullptr, [](void*, const char*, const char*) {}) == 0) {
      tensor_.reset(made);
      data_ = static_cast<std::byte*>(made->tensor.data) + made->tensor.byte_offset;
      return;
    }
  }
  const Array array = beside.empty_beside(shape, Type::uint8, "scratch");
  array_ = array.object;
  data_ = array.data;
}

}  // namespace spmul::python
