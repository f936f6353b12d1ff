#pragma once

namespace bellpull {

// What reads some activations. A back end that holds them in two forms need only write those.
struct Readers {
  bool matmuls = false;
  bool others = false;

  void operator|=(const Readers& more) {
    matmuls |= more.matmuls;
    others |= more.others;
  }
};

inline constexpr Readers kAllReaders{true, true};

}  // namespace bellpull
