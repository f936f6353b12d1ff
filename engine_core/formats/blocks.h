// All the decoders of blocks.
#pragma once

#include "formats/grid_blocks.h"
#include "formats/k_blocks.h"
#include "formats/simple_blocks.h"

namespace bellpull::formats {

template <class... Blocks>
struct BlockList {};

using AllBlocks =
    BlockList<blocks::Q8_0, blocks::Q5_1, blocks::Q5_0, blocks::Q4_1, blocks::Q4_0, blocks::Q6_K,
              blocks::Q5_K, blocks::Q4_K, blocks::Q3_K, blocks::Q2_K, blocks::IQ4_NL,
              blocks::IQ4_XS, blocks::IQ3_S, blocks::IQ3_XXS, blocks::IQ2_S, blocks::IQ2_XS,
              blocks::IQ2_XXS, blocks::IQ1_M, blocks::IQ1_S, blocks::MXFP4, blocks::NVFP4,
              blocks::TQ2_0, blocks::TQ1_0>;

// Those for which Format::is_compact holds.
using CompactBlocks = BlockList<blocks::Q3_K, blocks::Q2_K, blocks::IQ3_S, blocks::IQ3_XXS,
                                blocks::IQ2_S, blocks::IQ2_XS, blocks::IQ2_XXS, blocks::IQ1_M,
                                blocks::IQ1_S, blocks::TQ2_0, blocks::TQ1_0>;

template <class Use, class First, class... Rest>
BELLPULL_SHARED auto with_block_of(BlockList<First, Rest...> /*list*/, TensorType type,
                                   const Use& use) {
  if constexpr (sizeof...(Rest) > 0) {
    if (type != First::kFormat.type) return with_block_of(BlockList<Rest...>{}, type, use);
  }
  return use(First{});
}

// Calls `use` with the decoder of a quantised type.
template <class Use>
BELLPULL_SHARED auto with_block(TensorType type, const Use& use) {
  return with_block_of(AllBlocks{}, type, use);
}

}  // namespace bellpull::formats
