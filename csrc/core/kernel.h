// The interface between the executor and the kernel libraries, one for each instruction set.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/dtype.h"

namespace foreach {

// Note [Whole blocks]
// Elementwise kernels have no tail loop: they round their count up to whole vectors. The executor
// points them at a tensor only for a multiple of kBlock elements, and passes what is left through
// padded buffers. So one piece of code computes every element, wherever it lies. Padding holds
// stale values, which is why no kernel may trap on any input.
inline constexpr int64_t kBlock = 32;

// A scalar input is one vector of copies of its value, of the widest vector size.
inline constexpr int kCellBytes = 64;

inline constexpr int kMaxInputs = 16;

// Consecutive elements of one entry, in the order that the plan visits them.
struct Span {
  int64_t start;
  int64_t count;
};

struct Instruction;
using Kernel = void (*)(const Instruction&, char* const* slots, Span);

// One kernel call. `out` and `in` index a table of pointers that the executor fills for each tile.
struct Instruction {
  Kernel kernel = nullptr;
  uint16_t out = 0;
  uint16_t in[kMaxInputs] = {};
  uint8_t arity = 0;
  uint16_t scalars = 0;  // bit k: input k is a scalar

  constexpr bool is_scalar(int k) const { return (scalars >> k) & 1; }
};

// A reduction over some of an entry's elements. Each reducer gives the fields its own meaning.
struct Partial {
  double value = 0;
  double extra = 0;
  int64_t integer = 0;
  int64_t count = 0;  // of elements; zero marks a partial that has seen nothing
};

// Eight bytes that hold one scalar, in their low bytes, in the type that the program says.
using Word = uint64_t;

inline void copy_scalar(void* to, const void* from, DType type) {
  // Constant sizes compile to one move each.
  switch (size_of(type)) {
    case 1: std::memcpy(to, from, 1); break;
    case 2: std::memcpy(to, from, 2); break;
    case 4: std::memcpy(to, from, 4); break;
    default: std::memcpy(to, from, 8);
  }
}

struct Reducer {
  Kernel accumulate = nullptr;  // folds a tile into the Partial in its `out` slot
  void (*merge)(Partial& total, const Partial& next, double parameter) = nullptr;
  Word (*finish)(const Partial&, double parameter) = nullptr;  // a double or an int64_t
};

struct OpKernels {
  Kernel elementwise[kComputeTypes] = {};
  Kernel bfloat16 = nullptr;  // reads and writes bfloat16 directly; its scalars are float32
  Reducer reducer[kComputeTypes] = {};
};

struct RecipeKernels {
  Kernel float32 = nullptr;
  Kernel bfloat16 = nullptr;
};

inline constexpr int kMaxOps = 192, kMaxRecipes = 32;

struct KernelLibrary {
  OpKernels ops[kMaxOps];                 // in the order of ops/table.def
  RecipeKernels recipes[kMaxRecipes];     // in the order of ops/recipes.h
  Kernel convert[kDTypes][kDTypes] = {};  // [from][to]: equal types, or either a compute type
  Kernel noise = nullptr;                 // uniform float32 in [0, 1), from a key and a position
  Kernel dither_bfloat16 = nullptr;       // rounds float32 stochastically, with such noise
};

}  // namespace foreach
