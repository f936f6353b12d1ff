#include "model/tensor.h"

#include "backends/cpu/matrix.h"
#include "bindings/bindings.h"
#include "formats/format.h"

namespace bellpull {
namespace {

// The core's threads must be able to drop a codebook or a file without the GIL.
struct CodebookHandle {
  std::shared_ptr<const Codebook> book;
};

struct FileHandle {
  std::shared_ptr<const formats::File> file;
};

}  // namespace

void bind_tensor(nb::module_& m) {
  nb::enum_<TensorType> types(m, "TensorType");
  for (const formats::Format& format : formats::all_formats())
    types.value(format.name, format.type);
  nb::class_<CodebookHandle>(m, "Codebook")
      .def(
          "__init__",
          [](CodebookHandle* self, const std::array<int8_t, 16>& levels, const nb::bytes& grid) {
            const auto* codes = static_cast<const uint8_t*>(grid.data());
            new (self) CodebookHandle{
                std::make_shared<Codebook>(Codebook{levels, {codes, codes + grid.size()}})};
          },
          "levels"_a, "grid"_a);
  nb::class_<FileHandle>(m, "File")
      .def(
          "__init__",
          [](FileHandle* self, const std::string& path) {
            new (self) FileHandle{std::make_shared<formats::File>(path)};
          },
          "path"_a)
      .def_prop_ro("fd", [](const FileHandle& self) { return self.file->fd(); })
      .def("check_unchanged", [](const FileHandle& self) { self.file->check_unchanged(); });
  nb::class_<TensorSource>(m, "TensorSource")
      .def(
          "__init__",
          [](TensorSource* self, const FileHandle& file, int64_t offset, TensorType type, int rows,
             int columns, TensorType held_as, int paired_rows, int row_step, int column_step,
             const FileHandle* scales_file, int64_t scales_offset, const CodebookHandle* book,
             float factor) {
            new (self)
                TensorSource{file.file,     offset,
                             type,          rows,
                             columns,       held_as,
                             paired_rows,   row_step,
                             column_step,   scales_file != nullptr ? scales_file->file : nullptr,
                             scales_offset, book != nullptr ? book->book : nullptr,
                             factor};
          },
          "file"_a, "offset"_a, "type"_a, "rows"_a, "columns"_a, "held_as"_a, "paired_rows"_a = 0,
          "row_step"_a = 1, "column_step"_a = 1, "scales_file"_a.none() = nb::none(),
          "scales_offset"_a = 0, "codebook"_a.none() = nb::none(), "factor"_a = 1);
  m.def("held_bytes", nb::overload_cast<TensorType, int64_t, int>(&cpu::TiledMatrix::bytes_of),
        "type"_a, "rows"_a, "columns"_a);
}

}  // namespace bellpull
