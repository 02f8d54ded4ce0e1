// Finds memory that a call both writes and uses elsewhere.
#pragma once

#include "core/plan.h"
#include "plan/call.h"

namespace foreach {

// The cheap test, which every writing call takes: do the written storages appear only once?
class StorageWatch {
 public:
  explicit StorageWatch(size_t writes);

  // Give it every written storage before any that is read.
  void write(const c10::StorageImpl& storage) { *find(storage) = &storage; }
  void read(const c10::StorageImpl& storage) { find(storage); }

  bool suspicious() const { return suspicious_; }

 private:
  const c10::StorageImpl** find(const c10::StorageImpl& storage) {
    // A storage that cannot be resized borrows its memory (NumPy, DLPack), maybe from another.
    suspicious_ |= !storage.resizable();
    // Neighbours in the heap stay neighbours here, so a long list's table is read in order.
    const auto address = reinterpret_cast<uintptr_t>(&storage);
    size_t at = (address / 64 + ((address >> 16) * 0x9e3779b97f4a7c15 >> 32)) & (table_.size() - 1);
    for (; table_[at]; at = (at + 1) & (table_.size() - 1)) {
      if (table_[at] != &storage) continue;
      suspicious_ = true;
      break;
    }
    return &table_[at];
  }

  c10::SmallVector<const c10::StorageImpl*, 128> table_;
  bool suspicious_ = false;
};

enum class Sharing : uint8_t {
  None,
  AcrossEntries,  // it must run after earlier entries that share, and before later ones
  WithinEntry,    // its own tensors interleave, so the result depends on the order of the walk
};

// The exact test, by address, with a result for each row. Raises where PyTorch would.
std::vector<Sharing> find_sharing(const Call& call, const Plan& plan);

enum class SelfOverlap { No, Yes, Maybe };
SelfOverlap self_overlap(const c10::TensorImpl& tensor);

}  // namespace foreach
