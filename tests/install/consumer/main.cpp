#include <array>
#include <iostream>
#include <spmul/spmul.hpp>

int main() {
  std::array<float, 4> values{1, 2, 3, 4};
  const auto w = spmul::Dense::row_major(values.data(), sizeof(values), spmul::Type::fp32, 1, 4);
  spmul::prune(w, w);
  std::cout << values[0] << ' ' << values[1] << ' ' << values[2] << ' ' << values[3] << '\n';
}
