#include "model/masks.h"

#include <utility>

namespace bellpull {

using Clock = std::chrono::steady_clock;

void MaskInbox::put(Masks masks) {
  const std::scoped_lock lock(mutex_);
  latest_ = std::make_shared<Masks>(std::move(masks));
  changed_.notify_one();
}

void MaskInbox::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_one();
}

std::shared_ptr<const Masks> MaskInbox::wait(int position, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  auto has_come = [&] { return latest_ && latest_->position == position; };
  changed_.wait_until(lock, deadline, [&] { return closed_ || has_come(); });
  return has_come() ? latest_ : nullptr;
}

void await_masks(Window& window, std::span<Output> outputs, int vocabulary) {
  using std::chrono::nanoseconds;
  constexpr auto kLongestWait = std::chrono::milliseconds(10);
  for (Output& output : outputs) {
    if (output.mask_inbox == nullptr) continue;
    const auto began = Clock::now();
    const auto masks = output.mask_inbox->wait(
        output.masks_position, began + kLongestWait - nanoseconds(window.mask_wait_ns));
    window.mask_wait_ns += nanoseconds(Clock::now() - began).count();
    const size_t index = output.position - output.masks_position;
    output.lacks_mask = !masks || index >= masks->bits.size() ||
                        std::cmp_less(masks->bits[index].tokens, vocabulary);
    if (!output.lacks_mask) output.allowed = {masks, &masks->bits[index].words};
  }
}

}  // namespace bellpull
