#include "model/tensor.h"

#include "backends/cpu/matrix.h"
#include "bindings/bindings.h"
#include "formats/format.h"
#include "formats/unpacker.h"
#include "model/require.h"

namespace bellpull {
namespace {

using formats::Packing;

// The core's threads must be able to drop a codebook or a file without the GIL.
struct CodebookHandle {
  std::shared_ptr<const Codebook> book;
};

struct FileHandle {
  std::shared_ptr<const formats::File> file;
};

void bind_packing(nb::module_& m) {
  using formats::Axis, formats::ColumnGroups, formats::Element, formats::PackedPart,
      formats::Selection;
  nb::enum_<Element>(m, "PackedElement")
      .value("U4", Element::U4)
      .value("U8", Element::U8)
      .value("I8", Element::I8)
      .value("F8_E4M3", Element::F8_E4M3)
      .value("F8_E5M2", Element::F8_E5M2)
      .value("F8_E8M0", Element::F8_E8M0)
      .value("F16", Element::F16)
      .value("BF16", Element::BF16)
      .value("F32", Element::F32);
  nb::class_<Axis>(m, "PackedAxis")
      .def(nb::init<int64_t, int, int, bool>(), "stride"_a, "block"_a, "per_word"_a,
           "interleaved"_a);
  nb::class_<Selection>(m, "PackedSelection")
      .def(nb::init<int64_t, int64_t>(), "first"_a, "step"_a);
  nb::class_<PackedPart>(m, "PackedPart")
      .def(
          "__init__",
          [](PackedPart* self, const FileHandle& file, int64_t offset, Element element, Axis rows,
             Axis columns, uint32_t added_to_words) {
            new (self) PackedPart{file.file, offset, element, rows, columns, added_to_words};
          },
          "file"_a, "offset"_a, "element"_a, "rows"_a, "columns"_a, "added_to_words"_a);
  nb::class_<ColumnGroups>(m, "ColumnGroups")
      .def(
          "__init__",
          [](ColumnGroups* self, const FileHandle& file, int64_t offset, int count) {
            new (self) ColumnGroups{file.file, offset, count};
          },
          "file"_a, "offset"_a, "count"_a);
  nb::class_<Packing>(m, "Packing")
      .def(nb::init<PackedPart, PackedPart, std::optional<PackedPart>, std::optional<ColumnGroups>,
                    Selection, Selection, bool>(),
           "codes"_a, "scales"_a, "zeros"_a.none(), "groups"_a.none(), "rows"_a, "columns"_a,
           "transposed"_a);
}

nb::bytes unpack(const Packing& packing, int rows, int columns) {
  require(rows > 0 && columns > 0, "a matrix has no weights");
  TensorSource source;
  source.rows = rows;
  source.columns = columns;
  source.packing = std::make_shared<Packing>(packing);
  std::vector<uint8_t> floats(sizeof(float) * rows * columns);
  formats::Unpacker(source).read(0, rows, floats.data());
  return to_bytes(floats);
}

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
  bind_packing(m);
  m.def("unpack", unpack, "packing"_a, "rows"_a, "columns"_a);
  nb::class_<TensorSource>(m, "TensorSource")
      .def(
          "__init__",
          [](TensorSource* self, const FileHandle& file, int64_t offset, TensorType type, int rows,
             int columns, TensorType held_as, int paired_rows, int row_step, int column_step,
             const FileHandle* scales_file, int64_t scales_offset, const CodebookHandle* book,
             float factor, const Packing* packing, const TensorSource* inner,
             bool transposes_inner) {
            new (self)
                TensorSource{file.file,     offset,
                             type,          rows,
                             columns,       held_as,
                             paired_rows,   row_step,
                             column_step,   scales_file != nullptr ? scales_file->file : nullptr,
                             scales_offset, book != nullptr ? book->book : nullptr,
                             factor};
            if (packing != nullptr) self->packing = std::make_shared<Packing>(*packing);
            if (inner != nullptr) self->inner = std::make_shared<TensorSource>(*inner);
            self->transposes_inner = transposes_inner;
          },
          "file"_a, "offset"_a, "type"_a, "rows"_a, "columns"_a, "held_as"_a, "paired_rows"_a = 0,
          "row_step"_a = 1, "column_step"_a = 1, "scales_file"_a.none() = nb::none(),
          "scales_offset"_a = 0, "codebook"_a.none() = nb::none(), "factor"_a = 1,
          "packing"_a.none() = nb::none(), "inner"_a.none() = nb::none(),
          "transposes_inner"_a = false);
  m.def("held_bytes", nb::overload_cast<TensorType, int64_t, int>(&cpu::TiledMatrix::bytes_of),
        "type"_a, "rows"_a, "columns"_a);
}

}  // namespace bellpull
