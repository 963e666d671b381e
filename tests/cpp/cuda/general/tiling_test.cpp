// The division of a product among a GPU's blocks, which needs no GPU.
#include "cuda/general/tiling.hpp"

#include "support/matrix.hpp"

namespace spmul::general::device {
namespace {

TEST(GeneralTiling, TilesCoverTheMatrixAndFitSharedMemory) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    const int rows = random.pick({1, 2, 50, 5000}), usual = random.pick({0, 3, 300, 2500});
    std::vector<std::int64_t> offsets{0};
    for (int row = 0; row < rows; ++row) {
      offsets.push_back(offsets.back() + (random.one_in(rows) ? 1'000'000 : random.between(0, usual)));
    }
    const Csr matrix{Type::fp32, rows, 1'000'000, offsets.back(), offsets.data()};
    const int spacing = cut_spacing(matrix, random.pick({1, 46, 132}));

    Cut begin = find_cut(matrix, spacing, 0);
    ASSERT_TRUE(begin.position == 0 && begin.row == 0 && !begin.splits_row);
    for (std::int64_t tile = 0; tile < count_tiles(matrix, spacing); ++tile) {
      const Cut end = find_cut(matrix, spacing, tile + 1);
      ASSERT_TRUE(end.position >= begin.position && end.position - begin.position <= most_tile_entries);
      ASSERT_TRUE(end.row >= begin.row && end.row - begin.row <= longest_spacing);
      ASSERT_EQ(end.splits_row, end.position > offsets[end.row]);
      ASSERT_TRUE(!end.splits_row || matrix.length(end.row) > most_tile_entries - spacing);
      ASSERT_EQ(finishes_split_row(matrix, spacing, tile, begin), begin.splits_row && end.row > begin.row);
      begin = end;
    }
    ASSERT_TRUE(begin.position == matrix.entries && begin.row == rows);
  }
}

}  // namespace
}  // namespace spmul::general::device
