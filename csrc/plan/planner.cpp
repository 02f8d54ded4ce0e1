// The planner's loop over the entries. columns.cpp tests for the usual ones, and what the others
// need lives in shapes.cpp, layout.cpp and overlap.cpp.
#include "plan/planner.h"

#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <utility>

#include "plan/cells.h"
#include "plan/columns.h"
#include "plan/dtypes.h"
#include "plan/errors.h"
#include "plan/layout.h"
#include "plan/lower.h"
#include "plan/overlap.h"
#include "plan/shapes.h"
#include "plan/tensors.h"

namespace foreach {
namespace {

using Form = Argument::Form;
using Role = Graph::Parameter::Role;

bool mixes_types(c10::ArrayRef<c10::Scalar> numbers) {
  return std::ranges::any_of(numbers, [&](const c10::Scalar& number) {
    return number.type() != numbers[0].type() || number.isSymbolic();
  });
}

class Planner {
 public:
  explicit Planner(const Call& call)
      : call_(call),
        graph_(call.graph),
        signature_(call.arguments.size(), *native_dtype(c10::get_default_dtype_as_scalartype())),
        watch_(graph_.written.size() * call.entries,
               graph_.written.empty() ? 0 : graph_.used.size() * call.entries) {
    for (int a : graph_.used) {
      const Argument& argument = call.arguments[a];
      const Graph::Parameter& parameter = graph_.parameters[a];
      if (argument.form == Form::List)
        columns_.push_back(
            {argument.tensors, a, parameter.role == Role::Scalar, parameter.written});
      if (argument.form == Form::Numbers) vary_ |= mixes_types(argument.numbers);
    }
    // The ports come first, in the program's order. This insertion sort allocates nothing.
    for (auto column = columns_.begin(); column != columns_.end(); ++column) {
      if (!column->scalar) std::rotate(columns_.begin() + given_++, column, column + 1);
    }
  }

  PlannedCall run() && {
    plan_.rows.reserve(call_.entries);
    plan_.data.reserve(call_.entries * (graph_.used.size() + graph_.outputs));
    if (graph_.gather == Graph::Gather::None) {
      planned_.results.assign(graph_.outputs, std::vector<at::TensorBase>(call_.entries));
    } else {
      planned_.gathered.resize(call_.entries);
    }
    while (entry_ < call_.entries) {
      const bool is_dense = add_entry() && plan_.rows.back().layout < 0;
      ++entry_;
      if (is_dense && !vary_ && given_ > 0 && !graph_.dims && !graph_.format) add_usual_entries();
    }
    if (!graph_.written.empty() && watch_.suspicious()) resolve_sharing();
    return std::move(planned_);
  }

 private:
  // Goes on for as long as the entries are of the usual sort; see plan/columns.h.
  void add_usual_entries() {
    Found found[kMaxArguments];
    // Blocks start small, as a miss in a later list wastes the scans of the earlier ones.
    for (size_t block = 12;; block = Found::kMost) {
      size_t count = std::min(block, call_.entries - entry_);
      for (size_t c = 0; c < columns_.size(); ++c)
        count = scan(columns_[c], columns_[0], entry_, count, found[c]);
      if (count > 0) add_usual_rows(found, count);
      if (count < block) return;
    }
  }

  // They are like the last row, which has the current program.
  void add_usual_rows(const Found* found, size_t count) {
    const Program& program = *program_;
    const size_t first = entry_, start = plan_.data.size(), stride = data_of_a_row();
    char** const data = add_data(count);
    for (size_t c = 0; c < given_; ++c) {
      for (size_t i = 0; i < count; ++i) data[i * stride + c] = found[c].addresses[i];
    }
    for (size_t c = 0; c < columns_.size(); ++c) watch(columns_[c], {found[c].storages, count});
    const size_t last_cells = plan_.rows.back().cells;
    const size_t own_cells = program.reduces ? program.cells.size() : 0;
    if (own_cells && !cells_.varies()) cells_.repeat(count);
    const bool needs_more = stride > given_ || program.reduces || cells_.varies();
    for (size_t i = 0; i < count; ++i) {
      const c10::TensorImpl& lead = *columns_[0].tensors[first + i];
      Row& row = plan_.rows.emplace_back();  // copying one in would wait for its fields' stores
      row.program = &program;
      row.numel = lead.numel();
      row.entry = first + i;
      row.data = start + i * stride;
      row.cells = last_cells + (i + 1) * own_cells;
      row.repeats = true;
      if (!needs_more) continue;
      entry_ = first + i;
      for (size_t p = given_; p < program.ports.size(); ++p) {
        const Port& port = program.ports[p];
        data[i * stride + p] = address(*add_output(port, lead.sizes(), {}), port);
      }
      add_scalar_outputs(row, {});
      if (cells_.varies()) cells_.add(row);
    }
    entry_ = first + count;
  }

  size_t data_of_a_row() const { return program_->ports.size() + program_->scalar_outputs.size(); }

  char** add_data(size_t rows) {
    const size_t start = plan_.data.size();
    plan_.data.resize(start + rows * data_of_a_row());
    return plan_.data.data() + start;
  }

  // Any entry at all. Returns whether the kernels take it.
  bool add_entry() {
    const char* obstacle = meet_entry() ? nullptr : read_types();
    if (obstacle) {
      program_ = nullptr;
      check_foreign_shapes();
    } else {
      obstacle = add_row();
    }
    if (obstacle) planned_.handed.push_back({entry_, obstacle});
    for (const Column& column : columns_) {
      const c10::TensorImpl& tensor = *column.tensors[entry_];
      if (is_plain(tensor)) watch(column, {&storage_of(tensor)});
    }
    return !obstacle;
  }

  void watch(const Column& column, StorageWatch::Storages storages) {
    if (column.written) {
      watch_.write(storages);
    } else if (!column.scalar && !graph_.written.empty()) {
      watch_.read(storages);
    }
  }

  // Checks the entry's destinations. Returns whether the current program still serves.
  bool meet_entry() {
    bool known = program_ && !vary_;
    for (Column& column : columns_) {
      const c10::TensorImpl& tensor = *column.tensors[entry_];
      const Column::Kind kind(tensor);
      known &= kind == std::exchange(column.kind, kind);
      if (!column.written) continue;
      if (check_destination(call_, column.argument, entry_) != SelfOverlap::No) {
        overlapping_ = entry_;
        known = false;
      }
      if (is_plain(tensor)) storage_of(tensor).mutable_data();  // see Note [Copy on write]
    }
    return known;
  }

  // Brings the signature up to date. Returns why the kernels cannot take the entry, if so.
  [[gnu::noinline]] const char* read_types() {
    if (!graph_.native) return kNoKernels;
    for (int a : graph_.used) {
      const Argument& argument = call_.arguments[a];
      Type type{DType::F64, Category::Number, true};
      std::optional<DType> dtype;
      if (argument.holds_numbers()) {
        if (argument.form == Form::Number && program_) continue;
        const c10::Scalar& number = argument.number(entry_);
        if (!number.isSymbolic()) dtype = native_dtype(number.type());
      } else {
        c10::TensorImpl* tensor = argument.tensor(entry_);
        if (!is_plain(*tensor)) return why_not_plain(*tensor);
        if (!call_.subclasses.empty() && std::ranges::binary_search(call_.subclasses, tensor)) {
          return "a tensor subclass";
        }
        dtype = native_dtype(tensor->dtype().toScalarType());
        type.scalar = argument.form != Form::List || graph_.parameters[a].role == Role::Scalar;
        if (argument.form != Form::NumberTensor) {
          type.category =
              type.scalar || tensor->dim() == 0 ? Category::ZeroDim : Category::Dimensioned;
        }
      }
      if (!dtype) return kNoKernels;
      type.dtype = *dtype;
      if (signature_.set(a, type)) program_ = nullptr;
    }
    return overlapping_ == entry_ ? "its destination may overlap itself" : nullptr;
  }

  [[gnu::noinline]] void check_foreign_shapes() const {
    for (int a : graph_.used) {
      if (call_.arguments[a].form != Form::List) continue;
      const c10::TensorImpl& tensor = *call_.arguments[a].tensors[entry_];
      if (tensor.has_symbolic_sizes_strides() || tensor.is_nested()) return;
    }
    entry_shape(call_, entry_);
  }

  const char* add_row() {
    if (!program_) choose_program();
    const Program& program = *program_;
    c10::TensorImpl* ports[kMaxArguments];
    const size_t given = given_;
    for (size_t p = 0; p < given; ++p) ports[p] = columns_[p].tensors[entry_];
    Row& row = plan_.rows.emplace_back(
        Row{.program = &program, .entry = entry_, .data = plan_.data.size()});
    c10::DimVector reduced_shape;
    if (given > 0 && !graph_.dims && !graph_.format &&
        are_dense_alike({ports, given}, program.row_major)) {
      row.numel = ports[0]->numel();
      if (given < program.ports.size()) {
        const bool contiguous = ports[0]->is_contiguous();
        add_outputs(ports, ports[0]->sizes(),
                    contiguous ? c10::IntArrayRef() : ports[0]->strides());
      }
    } else if (const char* obstacle =
                   lay_out(row, {ports, program.ports.size()}, given, reduced_shape)) {
      plan_.rows.pop_back();
      return obstacle;
    }
    char** const data = add_data(1);
    for (size_t p = 0; p < program.ports.size(); ++p)
      data[p] = address(*ports[p], program.ports[p]);
    add_scalar_outputs(row, reduced_shape);
    cells_.add(row);
    return nullptr;
  }

  [[gnu::always_inline]] void add_scalar_outputs(Row& row, c10::IntArrayRef reduced_shape) {
    if (row.numel == 0 && program_->reduces && !graph_.dims) check_empty_reduction(call_, entry_);
    char** data = plan_.data.data() + row.data + program_->ports.size();
    for (const ScalarPort& scalar : program_->scalar_outputs)
      *data++ = scalar_destination(scalar.port, reduced_shape);
  }

  void choose_program() {
    program_ = &program_for(graph_, signature_, entry_);
    cells_.set_program(*program_);
  }

  // The general case: any strides, broadcasting, and reductions over some dimensions.
  [[gnu::noinline]] const char* lay_out(Row& row, std::span<c10::TensorImpl*> ports, size_t given,
                                        c10::DimVector& reduced_shape) {
    const auto [sizes, obstacle] = entry_shape(call_, entry_);
    if (obstacle) return obstacle;
    row.numel = c10::multiply_integers(sizes);
    WalkOrder order{.row_major = program_->row_major,
                    .free = !program_->reduces && !program_->draws};
    c10::SmallVector<c10::TensorImpl*, 8> shaping;
    for (size_t p = 0; p < given; ++p) {
      const int argument = program_->ports[p].index;
      if (graph_.parameters[argument].written) order.lead = p;
      const auto shapes = [&](const Graph::Sink& sink) {
        return graph_.nodes[sink.node].shape & only(argument);
      };
      if (std::ranges::any_of(graph_.sinks, shapes)) shaping.push_back(ports[p]);
    }
    if (given < ports.size()) {
      order.lead = given;
      add_outputs(ports.data(), sizes,
                  graph_.format ? format_strides(sizes) : result_strides(shaping));
    }
    if (graph_.dims) {
      order.reduced = reduced_dims(call_, entry_, sizes.size());
      for (size_t d = 0; d < sizes.size(); ++d) {
        const bool reduced = order.reduced >> d & 1;
        if (reduced && sizes[d] == 0) check_empty_reduction(call_, entry_);
        if (!reduced || graph_.keepdim) reduced_shape.push_back(reduced ? 1 : sizes[d]);
      }
      row.groups = c10::multiply_integers(reduced_shape);
    }
    c10::SmallVector<Strides, 4> strides;
    for (const c10::TensorImpl* port : ports) strides.push_back(strides_of(*port, sizes.size()));
    set_layout(plan_, row, strides, sizes, order);
    return nullptr;
  }

  c10::DimVector format_strides(c10::IntArrayRef sizes) const {
    if (graph_.format == c10::MemoryFormat::Contiguous) return {};
    const size_t rank = graph_.format == c10::MemoryFormat::ChannelsLast ? 4 : 5;
    if (sizes.size() != rank) {
      fail(graph_.name, "that memory format needs ", rank, " dimensions, and ",
           call_.label(0, entry_), " has ", sizes.size());
    }
    return c10::DimVector(rank == 4 ? c10::get_channels_last_strides_2d(sizes)
                                    : c10::get_channels_last_strides_3d(sizes));
  }

  c10::TensorImpl* add_output(const Port& port, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
    at::TensorBase& output = planned_.results[port.index][entry_];
    output = allocate(sizes, strides, port.dtype);
    return output.unsafeGetTensorImpl();
  }

  void add_outputs(c10::TensorImpl** ports, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
    for (size_t p = 0; p < program_->ports.size(); ++p) {
      if (program_->ports[p].fresh) ports[p] = add_output(program_->ports[p], sizes, strides);
    }
  }

  char* scalar_destination(const Port& port, c10::IntArrayRef sizes) {
    if (!port.fresh) return address(*call_.arguments[port.index].tensors[entry_], port);
    if (!planned_.gathered.empty()) return reinterpret_cast<char*>(&planned_.gathered[entry_]);
    return address(*add_output(port, sizes, {}), port);
  }

  char* address(const c10::TensorImpl& tensor, const Port& port) const {
    return address_of(tensor, size_of(port.dtype), [&](const auto&... why) {
      fail(graph_.name, call_.label(port.index, entry_), why...);
    });
  }

  // Note [Copy on write]
  // Such a storage moves when it is first asked for memory to write. If an earlier entry reads it,
  // it appears twice and the call comes here, where all addresses are taken again.
  [[gnu::noinline]] void resolve_sharing() {
    for (const Row& row : plan_.rows) {
      entry_ = row.entry;
      for (size_t p = 0; p < given_; ++p)
        plan_.data[row.data + p] = address(*columns_[p].tensors[entry_], row.program->ports[p]);
    }
    const std::vector<Sharing> sharing = find_sharing(call_, plan_);
    // Scalars have been read already, so an entry cannot see what an earlier one writes to them.
    const bool writes_scalars = std::ranges::any_of(
        graph_.written, [&](int a) { return graph_.parameters[a].role == Role::Scalar; });
    std::vector<Row> kept;
    for (size_t r = 0; r < sharing.size(); ++r) {
      const Row& row = plan_.rows[r];
      if (sharing[r] == Sharing::WithinEntry) {
        planned_.handed.push_back({row.entry, "its tensors share memory with each other"});
      } else if (sharing[r] == Sharing::AcrossEntries && writes_scalars) {
        planned_.handed.push_back({row.entry, "it shares memory with another entry"});
      } else {
        kept.emplace_back(row).repeats = false;  // the row before may be gone
        if (sharing[r] == Sharing::None) continue;
        planned_.ordered.resize(call_.entries);
        planned_.ordered[row.entry] = true;
      }
    }
    plan_.rows = std::move(kept);
    std::ranges::sort(planned_.handed, {}, &HandedEntry::entry);
  }

  const Call& call_;
  const Graph& graph_;
  PlannedCall planned_;
  Plan& plan_ = planned_.plan;
  Signature signature_;
  const Program* program_ = nullptr;  // for signature_, or null if that has changed
  c10::SmallVector<Column, 8> columns_;
  size_t given_ = 0;  // how many of them are ports
  CellReader cells_{call_, plan_};
  bool vary_ = !call_.subclasses.empty();  // entries may differ in more than columns_ shows
  StorageWatch watch_;
  size_t overlapping_ = -1;  // the last entry whose destination may overlap itself
  size_t entry_ = 0;
};

}  // namespace

PlannedCall plan_call(const Call& call) { return Planner(call).run(); }

}  // namespace foreach
