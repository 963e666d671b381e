#include "core/general/csr.hpp"

#include <iomanip>

#include "core/error.hpp"

namespace spmul::general {
namespace {

[[noreturn]] void fail_out_of_range(const Indices& indices, std::int64_t position, std::int64_t index,
                                    std::int64_t size) {
  const std::string found = concat(indices.name, "[", position, "] is ", index);
  require(size > 0, found, ", but that dimension has size 0");
  fail(Status::argument, found, "; expected an index from ", indices.base, " to ", size - 1 + indices.base);
}

}  // namespace

OwnedCsr::OwnedCsr(const Context& context, Type element_type, std::int64_t row_count, std::int64_t col_count)
    : type(element_type), rows(row_count), cols(col_count), offsets(context, rows + 1, sizeof(std::int64_t)) {}

void OwnedCsr::allocate_entries(const Context& context, std::int64_t count) {
  const double bytes = static_cast<double>(count) * (4 + size_of(type));
  const auto fail_to_fit = [&] {
    fail(Status::memory, "out of memory: a sparse matrix of ", count, " entries in ", type, " needs ", std::fixed,
         std::setprecision(2), bytes / 1e9, " GB, which is more than is free on ", context.queue.device);
  };
  // Untouched memory does not count as used, so the host must be asked about both arrays at once.
  constexpr double beyond_any_memory = 1e18;
  if (bytes > beyond_any_memory) fail_to_fit();
  if (context.queue.device.kind == SPMUL_CPU && !host_has_room(static_cast<std::size_t>(bytes))) fail_to_fit();
  try {
    columns = Buffer(context, count, sizeof(std::int32_t));
    values = Buffer(context, count, size_of(type));
  } catch (const Error& error) {
    if (error.status() == Status::memory) fail_to_fit();
    throw;
  }
  entries = count;
}

void ForeignArrays::fail_major(std::int64_t position, std::int64_t index, std::int64_t previous) const {
  if (!is_compressed) fail_out_of_range(major, position, index, rows);
  const std::string found = concat(major.name, "[", position, "] is ", index);
  require(position > 0 || index == major.base, found, "; expected the first pointer to be ", major.base);
  require(position == 0 || index >= previous, found, ", after ", previous, "; expected pointers that never fall");
  fail(Status::argument, found, "; expected pointers that end at ", entries + major.base, ", for ", entries,
       " entries");
}

void ForeignArrays::fail_minor(std::int64_t position, std::int64_t index) const {
  fail_out_of_range(minor, position, index, cols);
}

}  // namespace spmul::general
