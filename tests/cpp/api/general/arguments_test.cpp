// What the front door refuses.
#include <algorithm>
#include <limits>
#include <map>

#include "api/general/entries.hpp"
#include "support/fuzz.hpp"

namespace spmul::test {
namespace {

template <class T>
Buffer buffer_of(Device device, const std::vector<T>& values) {
  return {device, std::as_bytes(std::span(values))};
}

class GeneralArguments : public DeviceTest {
 protected:
  Device device = GetParam();
  const Entries entries{3, 4, {{0, 1, 1}, {0, 3, 2}, {2, 0, 3}}};

  /// A 3 x 4 matrix of ones.
  [[nodiscard]] SparseMatrix create(spmul::Layout layout, int base, const std::vector<std::int64_t>& rows,
                                    const std::vector<std::int64_t>& cols) const {
    const std::size_t count = layout == spmul::Layout::csc ? rows.size() : cols.size();
    const Buffer r = buffer_of(device, rows), c = buffer_of(device, cols),
                 v = buffer_of(device, std::vector(count, 1.F));
    return SparseMatrix(SparseArrays{layout,
                                     Type::fp32,
                                     Type::int64,
                                     base,
                                     device,
                                     3,
                                     4,
                                     static_cast<std::int64_t>(count),
                                     {r.data(), r.size()},
                                     {c.data(), c.size()},
                                     {v.data(), v.size()}});
  }
};

TEST_P(GeneralArguments, TheFirstBadIndexIsNamed) {
  using enum spmul::Layout;
  const struct {
    spmul::Layout layout;
    int base;
    std::vector<std::int64_t> rows, cols;
    const char* message;
  } cases[] = {
      {csr, 0, {0, 1, 2, 3}, {0, 4, 9}, "col_indices[1] is 4; expected an index from 0 to 3"},
      {csr, 0, {0, 1, 2, 3}, {0, 1, -1}, "col_indices[2] is -1"},
      {csr, 0, {0, 1, 2, 3}, {1LL << 32, 1, 2}, "col_indices[0] is 4294967296"},
      {csr, 0, {0, 2, 1, 3}, {0, 1, 9}, "row_indices[2] is 1, after 2"},
      {csr, 0, {1, 1, 2, 3}, {0, 1, 2}, "expected the first pointer to be 0"},
      {csr, 0, {0, 1, 2, 2}, {0, 1, 2}, "row_indices[3] is 2; expected pointers that end at 3"},
      {csr, 0, {0, 1LL << 60, 2, 3}, {2, 1, 0}, "row_indices[1] is 1152921504606846976"},
      {csc, 1, {1, 0}, {1, 2, 3, 3, 3}, "row_indices[1] is 0; expected an index from 1 to 3"},
      {coo, 1, {1, 4}, {1, 1}, "row_indices[1] is 4"},
  };
  for (const auto& bad : cases) {
    EXPECT_TRUE(
        is_refused(Status::argument, bad.message, [&] { (void)create(bad.layout, bad.base, bad.rows, bad.cols); }));
  }
}

TEST_P(GeneralArguments, TooManyEntriesAreRefusedUnread) {
  const Arrays arrays(device, Type::fp32, entries, {spmul::Layout::coo});
  const Matrix b = make_dense(device, Type::fp32, identity(4)), d = make_dense(device, Type::fp32, entries);
  SparseArrays vast = arrays.view();
  vast.entries = (1LL << 48) + 1;
  for (Array* array : {&vast.row_indices, &vast.col_indices, &vast.values}) array->bytes = SIZE_MAX;
  EXPECT_TRUE(is_refused(Status::argument, "2^48", [&] { (void)SparseMatrix(vast); }));
  EXPECT_TRUE(is_refused(Status::argument, "2^48", [&] { multiply_arrays(vast, b.dense(), d.dense()); }));
}

/// Overwrites one element of an array of indices.
void damage_index(const SparseArrays& arrays, const Buffer& indices, Random& random) {
  const int width = size_of(arrays.index_type), count = static_cast<int>(indices.size()) / width;
  if (count == 0) return;
  const auto index = random.one_in(4)
                         ? random.pick<std::int64_t>({INT32_MIN, INT32_MAX, 1LL << 32, INT64_MIN, INT64_MAX})
                         : random.between(-1, 9);
  indices.write(std::as_bytes(std::span(&index, 1)).first(width),
                std::size_t{1} * width * random.between(0, count - 1));
}

bool indices_are_valid(const SparseArrays& arrays, const Buffer& indices, std::int64_t size, bool are_pointers) {
  const Bytes bytes = indices.read();
  std::vector<std::int64_t> found(bytes.size() / size_of(arrays.index_type));
  for (std::size_t i = 0; i < found.size(); ++i) found[i] = load_real<std::int64_t>(bytes.data(), arrays.index_type, i);
  const int base = arrays.index_base;
  if (are_pointers) return std::ranges::is_sorted(found) && found[0] == base && found.back() == base + arrays.entries;
  return std::ranges::all_of(found, [&](std::int64_t index) { return index >= base && index < base + size; });
}

TEST_P(GeneralArguments, DamagedIndicesAreAcceptedOnlyIfStillValid) {
  int accepted = 0, refused = 0;
  fuzz(500, [&](int seed) {
    Random random(seed);
    const Shape shape{random.between(0, 8), random.between(0, 8)};
    const Entries sound = random_entries(random, Type::int32, shape, [&](auto) { return random.between(0, 3); });
    const Arrays arrays(device, Type::int32, sound, Format::pick(random));
    const SparseArrays& view = arrays.view();
    for (int changes = random.between(1, 2); changes > 0; --changes) {
      damage_index(view, random.one_in(2) ? arrays.row_indices() : arrays.col_indices(), random);
    }
    const Entries x = full({shape.cols, random.pick({1, 3})}, [&] { return small_number(random, Type::int32); });
    const Matrix b = make_dense(device, Type::int32, x), d = make_dense(device, Type::int32, {shape.rows, x.cols});
    const auto multiply_in_place = [&] { multiply_arrays(view, b.dense(), d.dense()); };
    if (indices_are_valid(view, arrays.row_indices(), shape.rows, view.layout == spmul::Layout::csr) &&
        indices_are_valid(view, arrays.col_indices(), shape.cols, view.layout == spmul::Layout::csc)) {
      ++accepted;
      EXPECT_TRUE(holds(SparseMatrix(view), arrays.read(), Format::pick(random)));
      multiply_in_place();
      EXPECT_TRUE(holds(d, arrays.read() * x));
    } else {
      ++refused;
      EXPECT_TRUE(is_refused(Status::argument, "_indices[", [&] { (void)SparseMatrix(view); }));
      EXPECT_TRUE(is_refused(Status::argument, "_indices[", multiply_in_place));
    }
  });
  EXPECT_GT(std::min(accepted, refused), 50);
}

TEST_P(GeneralArguments, ABadIndexLeavesAVectorsResultAlone) {
  Random random(1);
  const Shape shape{9, 7};
  const Entries before = full({shape.rows, 1}, [] { return 5; });
  const Matrix b = make_dense(device, Type::int32, full({shape.cols, 1}, [] { return 1; }));
  const Matrix d = make_dense(device, Type::int32, before);
  int refused = 0;
  for (int trial = 0; trial < 400; ++trial) {
    const int longest = random.pick({2, 12});
    const Entries sound = random_entries(random, Type::int32, shape, [&](auto) { return random.between(1, longest); });
    const Arrays arrays(device, Type::int32, sound, Format::pick(random));
    const SparseArrays& view = arrays.view();
    damage_index(view, random.one_in(2) ? arrays.row_indices() : arrays.col_indices(), random);
    if (indices_are_valid(view, arrays.row_indices(), shape.rows, view.layout == spmul::Layout::csr) &&
        indices_are_valid(view, arrays.col_indices(), shape.cols, view.layout == spmul::Layout::csc)) {
      continue;
    }
    ++refused;
    EXPECT_TRUE(is_refused(Status::argument, "_indices[", [&] { multiply_arrays(view, b.dense(), d.dense()); }));
    ASSERT_TRUE(holds(d, before)) << trial;
  }
  EXPECT_GT(refused, 100);
}

TEST_P(GeneralArguments, ABadProductWritesNothing) {
  const SparseMatrix a = make_sparse(device, Type::fp32, entries);
  const Matrix b = make_dense(device, Type::fp32, identity(4)), d = make_dense(device, Type::fp32, entries);
  const Matrix integers = make_dense(device, Type::int32, entries);
  Dense short_d = d.dense(), within_b = b.dense();
  --short_d.bytes;
  within_b.rows = 3;
  const auto refuses = [&](Status status, const char* text, const Operand& left, const Dense& out,
                           const GeneralOptions& options = {}) {
    return is_refused(status, text, [&] { multiply(left, b.dense(), out, options); });
  };
  EXPECT_TRUE(refuses(Status::argument, "expected b to have 3 rows", a.transposed(), d.dense()));
  EXPECT_TRUE(refuses(Status::argument, "d is [4, 3]; expected [3, 4]", a, d.dense().transposed()));
  EXPECT_TRUE(refuses(Status::argument, "d needs 48 bytes", a, short_d));
  EXPECT_TRUE(refuses(Status::argument, "d overlaps b", a, within_b));
  EXPECT_TRUE(refuses(Status::argument, "both dense", integers.dense(), d.dense()));
  EXPECT_TRUE(refuses(Status::argument, "c is [4, 4]", a, d.dense(), {.beta = 1, .c = b.dense()}));
  EXPECT_TRUE(refuses(Status::type, "cannot hold fp32", a, integers.dense()));
  EXPECT_TRUE(refuses(Status::type, "cannot hold complex64", a, d.dense(), {.alpha = Number(0, 1)}));
  EXPECT_TRUE(refuses(Status::type, "no lower a kind", a, d.dense(), {.compute_type = Type::int64}));
  EXPECT_TRUE(holds(d, entries));
  EXPECT_TRUE(holds(integers, entries));
}

/// Overwrites numbers in the arguments, though never the pointers or the sizes of their buffers, which must be trusted.
class Damage {
 public:
  explicit Damage(int seed) : random_(seed) {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (maybe_replace(fields), ...);
  }

  void operator()(spmul_dense& m) {
    (*this)(m.type, m.rows, m.cols, m.row_stride, m.col_stride, m.batches);
    if (m.row_stride < 0 || m.col_stride < 0) m.bytes = 1;  // No memory lies before the first element.
  }

 private:
  template <class Field>
  void maybe_replace(Field& field) {
    using Limits = std::numeric_limits<Field>;
    if (!random_.one_in(14)) return;
    field = random_.one_in(3) ? random_.pick<Field>({Limits::min(), Limits::max(), Limits::max() / 2 + 1, INT32_MAX})
                              : static_cast<Field>(random_.between(-2, 18));
  }

  Random random_;
};

TEST_P(GeneralArguments, FuzzedCallsSucceedOrSayWhy) {
  const Arrays source(device, Type::fp32, entries), target(device, Type::fp32, entries);
  const SparseMatrix sound(source.view());
  const Matrix x = make_dense(device, Type::fp32, identity(4)), y = make_dense(device, Type::fp32, entries);
  const Matrix z = make_dense(device, Type::fp32, entries), lent = make_dense(device, Type::fp32, {1, 3, {{0, 1, 5}}});
  const Matrix samples = make_dense(device, Type::fp32, {3, 1});
  const std::array<double, 2> scalar{2, 1};
  std::map<std::string_view, std::array<int, 2>> outcomes;
  const auto check = [&](std::string_view function, spmul_status status) {
    ++outcomes[function][status == SPMUL_SUCCESS ? 1 : 0];
    EXPECT_TRUE(status == SPMUL_SUCCESS || status == SPMUL_ERROR_ARGUMENT || status == SPMUL_ERROR_TYPE)
        << spmul_last_error();
  };
  fuzz(2000, [&](int seed) {
    Damage damage(seed);
    const auto damaged = [&](const Matrix& matrix) {
      spmul_dense dense = *detail::to_c(matrix.dense()).value;
      damage(dense);
      return dense;
    };
    spmul_sparse_arrays in = *detail::to_c(source.view()).value, out = *detail::to_c(target.view()).value;
    for (auto* m : {&in, &out}) damage(m->layout, m->type, m->index_type, m->index_base, m->rows, m->cols, m->entries);
    const spmul_dense a = damaged(z), b = damaged(x), d = damaged(y), values = damaged(lent), found = damaged(samples);
    std::array<spmul_sparse*, 5> made{};
    check("create", spmul_sparse_create(&in, nullptr, made.data()));
    check("from_dense", spmul_sparse_from_dense(&b, nullptr, &made[1]));
    const spmul_sparse* pattern = made[0] != nullptr ? made[0] : sound.handle();
    check("with_values", spmul_sparse_with_values(pattern, &values, nullptr, &made[2]));

    spmul_operand left{made[2] != nullptr && seed % 7 < 3 ? made[2] : pattern}, dense_left{nullptr, &a};
    spmul_operand right = seed % 2 == 0 ? spmul_operand{nullptr, &b} : spmul_operand{made[1]};
    spmul_general_options options{sizeof(options), {scalar.data(), SPMUL_FP64}};
    if (seed % 3 == 0) options = {sizeof(options), {}, {scalar.data(), SPMUL_FP64}, {sound.handle()}};
    if (seed % 3 == 1) options = {.struct_size = sizeof(options), .semiring = seed / 3 % 5};
    if (seed % 4 == 1) options.mask = pattern;
    spmul_add_options sum{sizeof(sum), {scalar.data(), SPMUL_FP64}, {scalar.data(), SPMUL_INT8}};
    damage(left.operation, dense_left.operation, right.operation, options.c.operation, options.struct_size,
           options.alpha.type, options.beta.type, options.compute_type, options.result_type, options.scratch_bytes,
           options.semiring, options.one_off, sum.struct_size, sum.alpha.type, sum.beta.type, sum.result_type);
    std::array<char, 9> text{};
    spmul_type promoted = 0;
    check("multiply", spmul_general_multiply(&left, &right, &d, &options));
    check("explain", spmul_general_explain(&left, &right, &d, &options, text.data(), text.size()));
    check("to_sparse", spmul_general_multiply_to_sparse(&left, &right, &options, &made[3]));
    check("arrays", spmul_general_multiply_arrays(&in, &b, &d, nullptr));
    check("sddmm", spmul_general_sddmm(pattern, seed % 2 == 0 ? &dense_left : &left, &right, &found, nullptr));
    check("add", spmul_sparse_add(left.sparse, made[3], &sum, &made[4]));
    check("export", spmul_sparse_export(left.sparse, &out, nullptr));
    check("get_values", spmul_sparse_get_values(left.sparse, &found, nullptr));
    check("to_dense", spmul_sparse_to_dense(left.sparse, &d, nullptr));
    check("promote", spmul_promote_with_scalar(in.type, sum.alpha.type, &promoted));
    for (spmul_sparse* matrix : made) spmul_sparse_destroy(matrix);
  });
  for (const auto& [function, counts] : outcomes) EXPECT_GT(std::ranges::min(counts), 50) << function;
  EXPECT_TRUE(holds(sound, entries));
}

INSTANTIATE_TEST_SUITE_P(Cpu, GeneralArguments, testing::Values(host));
INSTANTIATE_TEST_SUITE_P(Gpu, GeneralArguments, testing::Values(gpu()));

TEST(GeneralPointers, NullIsAnError) {
  const SparseMatrix a = make_sparse(host, Type::fp32, identity(2));
  const spmul_operand operand{a.handle()}, neither{};
  spmul_sparse* made = nullptr;
  for (const spmul_status status :
       {spmul_sparse_create(nullptr, nullptr, &made), spmul_sparse_from_dense(nullptr, nullptr, &made),
        spmul_sparse_view(nullptr, SPMUL_AS_IS, &made), spmul_sparse_view(a.handle(), SPMUL_AS_IS, nullptr),
        spmul_sparse_get_info(a.handle(), nullptr), spmul_sparse_export(a.handle(), nullptr, nullptr),
        spmul_sparse_to_dense(a.handle(), nullptr, nullptr), spmul_promote_types(SPMUL_BOOL, SPMUL_BOOL, nullptr),
        spmul_sparse_with_values(a.handle(), nullptr, nullptr, &made),
        spmul_sparse_get_values(a.handle(), nullptr, nullptr), spmul_sparse_add(nullptr, a.handle(), nullptr, &made),
        spmul_general_multiply_arrays(nullptr, nullptr, nullptr, nullptr),
        spmul_general_sddmm(a.handle(), &operand, &operand, nullptr, nullptr),
        spmul_general_multiply(&operand, &operand, nullptr, nullptr),
        spmul_general_multiply_to_sparse(&operand, &neither, nullptr, &made),
        spmul_general_multiply_to_sparse(&operand, &operand, nullptr, nullptr)}) {
    EXPECT_EQ(status, SPMUL_ERROR_ARGUMENT);
  }
  EXPECT_EQ(made, nullptr);
  spmul_sparse_destroy(nullptr);
}

}  // namespace
}  // namespace spmul::test
