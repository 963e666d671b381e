// The instructions of AMX. Each of its eight registers is a matrix of 16 rows of up to 64 bytes.
//
// They are assembly because GCC's intrinsics do not tell the compiler what memory they touch.
#pragma once

namespace spmul::cpu::amx {

inline constexpr int rows = 16, row_bytes = 64;

/// Lets the thread use the registers while it lives. Releasing them spares each context switch 8 KiB.
class Registers {
 public:
  /// The rows of registers 0 to 5 have `width` bytes.
  explicit Registers(int width = row_bytes) {
    struct alignas(64) Shapes {
      std::uint8_t palette = 1, reserved[15]{};
      std::uint16_t bytes[16]{64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t heights[16]{16, 16, 16, 16, 16, 16, 16, 16};
    };
    Shapes shapes;
    std::fill_n(shapes.bytes, 6, static_cast<std::uint16_t>(width));
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  ~Registers() { asm volatile("tilerelease"); }
  Registers(const Registers&) = delete;
  Registers& operator=(const Registers&) = delete;
};

template <int To>
void load(const void* first, std::int64_t stride = row_bytes) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(first), "r"(stride), "i"(To) : "memory");
}

/// The same for rows that should not push others out of the first-level cache.
template <int To>
void stream(const void* first, std::int64_t stride = row_bytes) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(first), "r"(stride), "i"(To) : "memory");
}

template <int From>
void store(void* first, std::int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(first), "r"(stride), "i"(From) : "memory");
}

/// Adds the dot product of word k of A's row m and word n of B's row k, for each k, to word n of row m of Sums.
/// T is the type of A. Words hold bf16, whose subnormals count as zeros, or else bytes, which are signed in B.
template <class T, int Sums, int A, int B>
void multiply() {
  if constexpr (std::is_same_v<T, Bf16>) {  // NOLINT(bugprone-branch-clone): it does not read assembly.
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
  } else if constexpr (std::is_signed_v<T>) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
  } else {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
  }
}

}  // namespace spmul::cpu::amx
