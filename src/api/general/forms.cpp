#include "api/general/forms.hpp"

#include <utility>

namespace spmul::api {

Forms::~Forms() {
  for (const Form* form = newest_; form != nullptr;) delete std::exchange(form, form->older);
}

const Forms::Form* Forms::find(const Key& key) const {
  const Form* form = newest_;
  while (form != nullptr && form->key != key) form = form->older;
  return form;
}

std::size_t Forms::bytes() const {
  std::size_t total = 0;
  for (const Form* form = newest_; form != nullptr; form = form->older) {
    total += form->values.bytes() + (form->analysis ? form->analysis->bytes() : 0);
    if (const auto& matrix = form->matrix) total += matrix->bytes();
  }
  return total;
}

const Forms::Form& Forms::add(const Engine& engine, std::unique_ptr<Form> form) {
  engine.backend.wait(engine.context.queue);
  if (auto& matrix = form->matrix) matrix->forget_stream();
  form->values.forget_stream();
  form->older = newest_;
  return *(newest_ = form.release());
}

}  // namespace spmul::api
