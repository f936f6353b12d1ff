#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "model/backend.h"
#include "model/mixture.h"
#include "runtime/stage.h"

namespace bellpull {

// Layers [first, end) of a transformer decoder, with their weights and their share of the cache.
class Decoder final : public Stage {
 public:
  // `on_loaded` is called after each matrix, and may throw to give up.
  Decoder(std::unique_ptr<Backend> backend, const ModelSpec& spec, int first, int end, int pages,
          int expert_slots, const std::function<void(const TensorSource&)>& on_loaded);

  void receive(Window& window) override;
  void run(Window& window) override;
  [[nodiscard]] int64_t cpu_ns() const override { return backend_->cpu_ns(); }

 private:
  struct Layer {
    std::unique_ptr<Rows> attention_norm, mlp_norm;
    std::shared_ptr<Matrix> query, key, value, output;
    std::array<std::shared_ptr<Matrix>, kMlpParts> mlp;  // unless it has experts
  };

  void check(const Window& window) const;
  void attend(int index);
  void finish_layer(int index, Window& window);
  void keep_rows(std::span<const int> rows, std::unique_ptr<Rows>& of, std::unique_ptr<Rows>& via);
  void draw(Window& window, std::span<const int> rows);

  std::unique_ptr<Backend> backend_;
  int vocabulary_;
  int pages_;
  float epsilon_;
  float embedding_scale_;
  std::shared_ptr<Matrix> embedding_;  // first stage only
  std::shared_ptr<Matrix> head_;       // last stage only
  std::unique_ptr<Rows> final_norm_;
  std::vector<Layer> layers_;
  std::unique_ptr<Mixture> mixture_;
  std::unique_ptr<KvCache> cache_;
  std::unique_ptr<Rows> residual_, normed_, queries_, keys_, values_, attended_, hidden_, logits_;
};

}  // namespace bellpull
