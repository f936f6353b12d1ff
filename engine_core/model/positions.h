// Where a sequence's tokens lie, for attention, once some of them are the patches of an image.
#pragma once

#include <algorithm>
#include <array>
#include <span>

namespace bellpull {

// See Grid in schemas/bellpull_schemas/window.py.
struct Grid {
  int position = 0;
  int height = 0;
  int width = 0;
  int block = 1;

  [[nodiscard]] int end() const { return position + (height * width); }
};

inline constexpr int kRopeAxes = 3;  // time, height and width
using RopePosition = std::array<int, kRopeAxes>;

// Multimodal RoPE. A grid's tokens count rows and columns from where it begins, and the text after
// it goes on from its longer side.
inline RopePosition rope_position(std::span<const Grid> grids, int position) {
  int saved = 0;
  for (const Grid& grid : grids) {
    if (position < grid.position) break;
    if (position < grid.end()) {
      const int start = grid.position - saved;
      const int block = (position - grid.position) / (grid.block * grid.block);
      const int within = (position - grid.position) % (grid.block * grid.block);
      const int across = grid.width / grid.block;
      return {start, start + (block / across * grid.block) + (within / grid.block),
              start + (block % across * grid.block) + (within % grid.block)};
    }
    saved += (grid.height * grid.width) - std::max(grid.height, grid.width);
  }
  return {position - saved, position - saved, position - saved};
}

// The position after the grid that has this token, or else after the token.
inline int end_of_grid(std::span<const Grid> grids, int position) {
  for (const Grid& grid : grids) {
    if (grid.position <= position && position < grid.end()) return grid.end();
  }
  return position + 1;
}

}  // namespace bellpull
