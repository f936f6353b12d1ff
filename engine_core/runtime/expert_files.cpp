#include "runtime/expert_files.h"

#include <pthread.h>

#include <functional>
#include <set>
#include <stdexcept>
#include <utility>

#include "formats/format.h"
#include "formats/row_reader.h"
#include "runtime/clock.h"
#include "runtime/progress.h"

namespace bellpull {
namespace {

size_t extent_of(const TensorSource& source) {
  const size_t rows = (static_cast<size_t>(source.rows - 1) * source.row_step) + 1;
  return rows * formats::row_bytes(source.type, source.columns);
}

}  // namespace

ExpertFiles::ExpertFiles(std::span<const MoESpec> layers) {
  for (const MoESpec& layer : layers) {
    for (const ExpertSpec& expert : layer.experts) {
      for (const Linear& part : expert) {
        const TensorSource& source = part.source;
        formats::check(source);
        if (!formats::has_plain_rows(source)) continue;
        if (source.offset < 0 ||
            std::cmp_greater(source.offset + extent_of(source), source.file->size())) {
          throw std::runtime_error(source.file->path() + " is cut short");
        }
        files_.try_emplace(source.file.get(), source.file);
      }
    }
  }
  loader_ = std::thread([this, progress = Progress::of_this_thread()] {
    Progress::of_this_thread() = progress;
    pthread_setname_np(pthread_self(), "expert loader");
    while (const std::shared_ptr<ReadTask> task = doorbell_.answer()) (*task)();
  });
}

ExpertFiles::~ExpertFiles() {
  doorbell_.close();
  loader_.join();
}

const uint8_t* ExpertFiles::mapped(const TensorSource& source) const {
  return formats::has_plain_rows(source) ? files_.at(source.file.get()).data() : nullptr;
}

template <class Use>
void ExpertFiles::for_extents(std::span<const ExpertSpec* const> experts, const Use& use) const {
  for (const ExpertSpec* expert : experts) {
    for (const Linear& part : *expert) {
      if (formats::has_plain_rows(part.source))
        use(files_.at(part.source.file.get()), part.source.offset, extent_of(part.source));
    }
  }
}

void ExpertFiles::check(std::span<const ExpertSpec* const> experts) const {
  std::set<const formats::MappedFile*> used;
  for_extents(experts,
              [&](const formats::MappedFile& file, int64_t, size_t) { used.insert(&file); });
  for (const formats::MappedFile* file : used) file->check();
}

void ExpertFiles::let_go(std::span<const ExpertSpec* const> experts) const {
  for_extents(experts, std::mem_fn(&formats::MappedFile::let_go));
}

std::future<ExpertFetch> ExpertFiles::start_reading(std::vector<const ExpertSpec*> experts) {
  auto task = std::make_shared<ReadTask>([this, wanted = std::move(experts), rung = now_ns()] {
    const int64_t answered = now_ns();
    for_extents(wanted, std::mem_fn(&formats::MappedFile::read_ahead));
    for_extents(wanted, std::mem_fn(&formats::MappedFile::wait_for));
    return ExpertFetch{static_cast<int>(wanted.size()), rung, answered, now_ns()};
  });
  std::future<ExpertFetch> done = task->get_future();
  doorbell_.ring(std::move(task));
  return done;
}

}  // namespace bellpull
