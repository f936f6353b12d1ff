#pragma once

#include <cstdint>
#include <ctime>

namespace bellpull {

// The default is the clock of Python's time.monotonic_ns().
inline int64_t now_ns(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time{};
  clock_gettime(clock, &time);
  return (time.tv_sec * 1'000'000'000LL) + time.tv_nsec;
}

}  // namespace bellpull
