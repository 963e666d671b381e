#include "cuda/general/tensor_cores/backend.hpp"
#include "cuda/general/operations.hpp"
#include "cuda/runtime.hpp"

namespace spmul::cuda {
namespace {

using namespace general;

template <class Operation, class... Arguments>
auto on_its_gpu(Operation operation, const Context& context, const Arguments&... arguments) {
  const DeviceScope scope(context.queue);
  return operation(context, arguments...);
}

class GeneralBackend final : public Backend {
 public:
  [[nodiscard]] OwnedCsr import_arrays(const Context& context, const ForeignArrays& arrays) const override {
    return on_its_gpu(device::import_arrays, context, arrays);
  }
  void export_indices(const Context& context, const Csr& matrix, const ForeignArrays& arrays) const override {
    on_its_gpu(device::export_indices, context, matrix, arrays);
  }
  [[nodiscard]] OwnedCsr from_dense(const Context& context, const View& dense) const override {
    return on_its_gpu(device::from_dense, context, dense);
  }
  void to_dense(const Context& context, const Csr& matrix, const View& dense, Factor background) const override {
    on_its_gpu(device::to_dense, context, matrix, dense, background);
  }
  [[nodiscard]] OwnedCsr transpose(const Context& context, const Csr& matrix) const override {
    return on_its_gpu(device::transpose, context, matrix);
  }
  void permute(const Context& context, const Permutation& order, Type type, const void* from, void* to) const override {
    on_its_gpu(device::permute, context, order, type, from, to);
  }
  [[nodiscard]] OwnedCsr add(const Context& context, const Csr& a, const Csr& b) const override {
    return on_its_gpu(device::add, context, a, b, Algebra{});
  }
  [[nodiscard]] OwnedCsr select(const Context& context, const Csr& matrix, std::int64_t* flags) const override {
    return on_its_gpu(device::select, context, matrix, flags);
  }
  void combine(const Context& context, const Combination& combination) const override {
    on_its_gpu(device::combine, context, combination);
  }
  [[nodiscard]] std::unique_ptr<Analysis> analyse(const Context& context, const Csr& matrix) const override {
    return on_its_gpu(device::analyse, context, matrix);
  }
  void multiply_dense(const Context& context, const Csr& a, const Analysis* analysis, const View& b,
                      const Scaling& scaling, const Algebra& algebra) const override {
    on_its_gpu(device::multiply_dense, context, a, *analysis, b, scaling, algebra);
  }
  [[nodiscard]] SparseResult multiply_sparse(const Context& context, const SparseProduct& product) const override {
    return on_its_gpu(device::multiply_sparse, context, product);
  }
  [[nodiscard]] Buffer multiply_again(const Context& context, const SparseProduct& product, const Csr& pattern,
                                      const Analysis* plan) const override {
    return on_its_gpu(device::multiply_again, context, product, pattern, *plan);
  }
  void sample_dense(const Context& context, const Sampling<View>& sampling, const Analysis* analysis) const override {
    on_its_gpu(device::sample_dense, context, sampling, *analysis);
  }
  void sample_sparse(const Context& context, const Sampling<Csr>& sampling, const Algebra& algebra,
                     std::int64_t* flags) const override {
    on_its_gpu(device::sample_sparse, context, sampling, algebra, flags);
  }
  [[nodiscard]] const PackedBackend* packed() const override { return &device::bitmap::backend(); }

  [[nodiscard]] Allocator allocator(const Allocator& offered) const override {
    return offered.allocate != nullptr ? offered : device::pool_allocator();
  }
  void require_can_wait(Queue queue, const char* operation) const override {
    const DeviceScope scope(queue);
    require_not_capturing(queue, operation);
  }
  void wait(Queue queue) const override {
    const DeviceScope scope(queue);
    device::wait(queue);
  }
  [[nodiscard]] std::unique_ptr<PendingWork> track_work() const override { return device::track_work(); }
};

}  // namespace

const general::Backend& general_backend() {
  static const GeneralBackend backend;
  return backend;
}

}  // namespace spmul::cuda
