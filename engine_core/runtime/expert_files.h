#pragma once

#include <future>
#include <map>
#include <span>
#include <thread>
#include <vector>

#include "formats/mapped_file.h"
#include "model/spec.h"
#include "runtime/doorbell.h"

namespace bellpull {

// The mapped files of one stage's experts, and the loader thread that brings them in from the disk.
//
// A thread that meets a missing page reads a little and waits. The loader instead asks for several
// experts at once, which keeps the disk's queue full.
class ExpertFiles {
 public:
  explicit ExpertFiles(std::span<const MoESpec> layers);
  ~ExpertFiles();

  // Where the source's file is mapped, or null.
  [[nodiscard]] const uint8_t* mapped(const TensorSource& source) const;
  // Throws unless all that was read of these experts is what their files had when they were opened.
  void check(std::span<const ExpertSpec* const> experts) const;
  // Says that these experts are held elsewhere now, so that the page cache keeps others instead.
  void let_go(std::span<const ExpertSpec* const> experts) const;
  // The experts must outlive this object.
  std::future<ExpertFetch> start_reading(std::vector<const ExpertSpec*> experts);

 private:
  using ReadTask = std::packaged_task<ExpertFetch()>;

  // Calls use(file, offset, bytes) for each of the experts' matrices that is mapped.
  template <class Use>
  void for_extents(std::span<const ExpertSpec* const> experts, const Use& use) const;

  std::map<const formats::File*, formats::MappedFile> files_;
  Doorbell<ReadTask> doorbell_;
  std::thread loader_;
};

}  // namespace bellpull
