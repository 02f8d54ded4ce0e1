// The planner's loop over the entries. It is on every call's path, so the usual case comes first
// and the rest lives in shapes.cpp, layout.cpp and overlap.cpp.
#include "plan/planner.h"

#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>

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

bool has_concrete_strides(const c10::TensorImpl& tensor) {
  return !tensor.has_symbolic_sizes_strides() && !tensor.is_nested() &&
         tensor.layout() == c10::kStrided;
}

bool mixes_types(c10::ArrayRef<c10::Scalar> numbers) {
  return std::ranges::any_of(numbers, [&](const c10::Scalar& number) {
    return number.type() != numbers[0].type() || number.isSymbolic();
  });
}

// A long list's tensors are not in the cache, and each is a chain of dependent misses.
constexpr size_t kAhead = 6;
void look_ahead(c10::TensorImpl* const* tensors) {
  prefetch_fields(tensors[2 * kAhead]);
  prefetch_fields(tensors[kAhead]->unsafe_storage().unsafeGetStorageImpl());
}

class Planner {
 public:
  explicit Planner(const Call& call)
      : call_(call),
        graph_(call.graph),
        signature_(call.arguments.size(), *native_dtype(c10::get_default_dtype_as_scalartype())),
        watch_(graph_.written.size() * call.entries) {
    for (int a : graph_.used) {
      const Argument& argument = call.arguments[a];
      if (argument.form == Form::List) lists_.push_back({argument.tensors.data()});
      if (argument.form == Form::Numbers) vary_ |= mixes_types(argument.numbers);
    }
  }

  [[gnu::flatten]] PlannedCall run() && {
    plan_.rows.reserve(call_.entries);
    plan_.data.reserve(call_.entries * (graph_.used.size() + graph_.outputs));
    if (graph_.gather == Graph::Gather::None) {
      planned_.results.assign(graph_.outputs, std::vector<at::TensorBase>(call_.entries));
    } else {
      planned_.gathered.resize(call_.entries);
    }
    for (int argument : graph_.written) prepare_destinations(argument);
    for (entry_ = 0; entry_ < call_.entries; ++entry_) {
      const char* obstacle = has_known_types() ? nullptr : read_types();
      if (obstacle) {
        program_ = nullptr;
        check_foreign_shapes();
      } else {
        obstacle = add_row();
      }
      if (obstacle) planned_.handed.push_back({entry_, obstacle});
    }
    if (!graph_.written.empty() && watch_.suspicious()) resolve_sharing();
    return std::move(planned_);
  }

 private:
  // A list, and what its tensor in the last entry was like.
  struct List {
    c10::TensorImpl* const* tensors;
    c10::DispatchKeySet keys;
    caffe2::TypeMeta dtype;
    bool zero_dim;
  };

  // A port of the current program that is an argument.
  struct Given {
    c10::TensorImpl* const* tensors;
    bool watched;  // it is only read, by a call that writes
  };

  // Whether the entry is like the one before in all that decides its program. It usually is.
  bool has_known_types() {
    const bool looks_ahead = entry_ + 2 * kAhead < call_.entries;
    bool known = program_ && !vary_;
    for (List& list : lists_) {
      if (looks_ahead) look_ahead(list.tensors + entry_);
      const c10::TensorImpl& tensor = *list.tensors[entry_];
      const List now{list.tensors, tensor.key_set(), tensor.dtype(),
                     is_plain(tensor) && tensor.dim() == 0};
      if (now.keys == list.keys && now.dtype == list.dtype && now.zero_dim == list.zero_dim)
        continue;
      list = now;
      known = false;
    }
    return known;
  }

  // Comes before any address is taken, because a copy-on-write storage moves when it is claimed.
  void prepare_destinations(int argument) {
    const auto& tensors = call_.arguments[argument].tensors;
    for (size_t entry = 0; entry < tensors.size(); ++entry) {
      if (entry + 2 * kAhead < tensors.size()) look_ahead(tensors.data() + entry);
      const c10::TensorImpl& tensor = *tensors[entry];
      const bool plain = is_plain(tensor);
      if (!tensor.version_counter().enabled() && !c10::InferenceMode::is_enabled()) {
        fail(graph_.name, call_.label(argument, entry),
             " is an inference tensor, which cannot be written outside inference mode");
      }
      if ((plain || has_concrete_strides(tensor)) && !tensor.is_non_overlapping_and_dense()) {
        const SelfOverlap overlap = self_overlap(tensor);
        if (overlap == SelfOverlap::Yes && !graph_.fills) {
          fail(graph_.name, call_.label(argument, entry), " overlaps itself (shape ",
               shape_text(tensor.sizes()), ", strides ", shape_text(tensor.strides()),
               "), so it cannot be written; clone it first");
        }
        if (overlap != SelfOverlap::No) overlapping_.push_back(entry);
        vary_ |= overlap != SelfOverlap::No;
      }
      if (!plain) continue;
      storage_of(tensor).mutable_data();
      watch_.write(storage_of(tensor));
    }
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
    if (!overlapping_.empty() && std::ranges::count(overlapping_, entry_)) {
      return "its destination may overlap itself";
    }
    return nullptr;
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
    const size_t given = given_.size();
    for (size_t p = 0; p < given; ++p) ports[p] = given_[p].tensors[entry_];
    Row& row = plan_.rows.emplace_back(&program, 1, 1, entry_, plan_.data.size(), 0, -1, false);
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
    if (row.numel == 0 && program.reduces && !graph_.dims) check_empty_reduction(call_, entry_);

    for (size_t p = 0; p < program.ports.size(); ++p) {
      plan_.data.push_back(address(*ports[p], program.ports[p]));
      if (p < given && given_[p].watched) watch_.read(storage_of(*ports[p]));
    }
    for (const ScalarPort& scalar : program.scalar_outputs) {
      plan_.data.push_back(scalar_destination(scalar.port, reduced_shape));
    }
    add_cells(row);
    return nullptr;
  }

  [[gnu::noinline]] void choose_program() {
    program_ = &program_for(graph_, signature_, entry_);
    given_.clear();
    for (const Port& port : program_->ports) {
      if (port.fresh) continue;
      const bool watched = !graph_.written.empty() && !graph_.parameters[port.index].written;
      given_.push_back({call_.arguments[port.index].tensors.data(), watched});
    }
    own_scalars_.clear();
    for (const ScalarPort& scalar : program_->scalar_inputs) {
      const Argument& argument = call_.arguments[scalar.port.index];
      const bool each = argument.form == Form::List || argument.form == Form::Numbers;
      if (each || (argument.form != Form::Number && argument.tensors[0]->dim() > 0))
        own_scalars_.push_back(scalar);
    }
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

  Word read_scalar(const Port& port) const {
    const Argument& argument = call_.arguments[port.index];
    if (argument.holds_numbers()) {
      const c10::Scalar& number = argument.number(entry_);
      return port.dtype == DType::F64 ? std::bit_cast<Word>(number.toDouble()) : number.toLong();
    }
    const c10::TensorImpl& tensor = *argument.tensor(entry_);
    const int64_t step = tensor.dim() ? tensor.strides()[0] * size_of(port.dtype) : 0;
    Word word = 0;
    copy_scalar(&word, address(tensor, port) + entry_ * step, port.dtype);
    return word;
  }

  // Reads the entry's scalars. An entry with those of the last one shares its cells, so that the
  // scalar stage usually runs once for the whole list.
  void add_cells(Row& row) {
    const Program& program = *program_;
    const Row* last = &row == plan_.rows.data() ? nullptr : &row - 1;
    const auto is_as_before = [&](const ScalarPort& scalar) {
      return read_scalar(scalar.port) == plan_.cells[last->cells + scalar.cell];
    };
    row.repeats =
        last && last->program == &program && std::ranges::all_of(own_scalars_, is_as_before);
    if (!row.repeats) return read_cells(row);
    row.cells = last->cells;
    if (!program.reduces) return;
    row.cells = plan_.cells.size();  // a reduction's result needs a cell of its own
    for (size_t c = 0; c < program.cells.size(); ++c)
      plan_.cells.push_back(plan_.cells[last->cells + c]);
  }

  [[gnu::noinline]] void read_cells(Row& row) {
    const Program& program = *program_;
    for (const NumberCheck& check : program.checks) {
      const Argument& argument = call_.arguments[check.argument];
      if (!argument.holds_numbers()) continue;
      const double value = argument.number(entry_).toDouble();
      if (!(value >= check.lowest && value <= check.highest)) {
        fail(graph_.name, call_.label(check.argument, entry_), " is ", value, ", ",
             check.complaint);
      }
    }
    row.cells = plan_.cells.size();
    if (program.reduces && row.cells == 0)
      plan_.cells.reserve(call_.entries * program.cells.size());
    plan_.cells.insert(plan_.cells.end(), program.cells.begin(), program.cells.end());
    for (const auto& [port, cell] : program.scalar_inputs)
      plan_.cells[row.cells + cell] = read_scalar(port);
  }

  [[gnu::noinline]] void resolve_sharing() {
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
  c10::SmallVector<List, 8> lists_;
  c10::SmallVector<Given, 8> given_;
  c10::SmallVector<ScalarPort, 4> own_scalars_;  // the program's that have a value for each entry
  bool vary_ = !call_.subclasses.empty();        // entries may differ in more than lists_ shows
  StorageWatch watch_;
  std::vector<size_t> overlapping_;  // entries whose destination may overlap itself
  size_t entry_ = 0;
};

}  // namespace

PlannedCall plan_call(const Call& call) { return Planner(call).run(); }

}  // namespace foreach
