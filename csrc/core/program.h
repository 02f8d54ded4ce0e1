// A program: the kernel calls that compute one list entry of given dtypes.
#pragma once

#include <vector>

#include "core/kernel.h"

namespace foreach {

// A program has at most this many arguments and outputs together, so a set of them is one word.
inline constexpr int kMaxArguments = 64;

// A tensor that a program streams through, element by element.
struct Port {
  DType dtype;
  bool fresh;  // a new output, not an argument
  int index;   // of the argument, or of the output
};

// A scalar that a program reads from an argument, or stores in a tensor of one element.
struct ScalarPort {
  Port port;
  int cell;
};

// One sweep over an entry's elements.
// Its slots are, in order: the program's ports, constants, reductions, then tile buffers.
struct Pass {
  struct Access {
    int port;
    int size;  // of an element
    bool reads;
    bool writes;
  };
  struct Constant {
    int cell;
    int size;
  };
  struct Reduction {
    const Reducer* reducer;
    int parameter;  // the cell of its float64 parameter, or -1
    int result;     // the cell that receives it
    DType type;     // of the result: F64 or I64
  };

  std::vector<Instruction> code;
  std::vector<Access> accesses;
  std::vector<Constant> constants;
  std::vector<Reduction> reductions;
  int buffers = 0;
  bool copies = false;  // its one instruction moves a port to another of the same dtype
  int tile = 0;         // how many elements each instruction takes at a time
  int widest = 1;       // the largest element size in any slot
  int bytes = 0;        // of all its ports, for each element
  int cost = 0;         // for each element, in the unit of kRowCost
};

// Work on an entry's scalars, before the pass of the same index or after the last. Slots are cells.
struct ScalarStage {
  std::vector<Instruction> code;
  std::vector<int> divisors;  // int64 cells in which a zero means a division by zero
};

// A range that a Python number must lie in, because PyTorch refuses it otherwise.
struct NumberCheck {
  int argument;
  double lowest;
  double highest;
  const char* complaint;
};

struct Program {
  std::vector<Port> ports;
  std::vector<ScalarPort> scalar_inputs;  // these take the first cells, in order
  std::vector<ScalarPort> scalar_outputs;
  std::vector<Pass> passes;
  std::vector<ScalarStage> stages;  // one more than there are passes
  std::vector<NumberCheck> checks;
  std::vector<DType> result_types;  // of the outputs, as the caller sees them
  std::vector<Word> cells;          // as they start: literals, and zeros
  bool reduces = false;
  bool divides_integers = false;
  bool draws = false;      // it uses random numbers, which follow the order of the walk
  bool row_major = false;  // the result depends on each element's logical position
};

}  // namespace foreach
