// The tile kernels of the random ops, which also need to know where their tile lies.
#include "cpu/kernels/packs.h"
#include "cpu/kernels/parts.h"
#include "ops/op.h"

namespace foreach::kernels {
namespace {

// The result is float32 noise, or else its first input, dithered.
template <DType type>
[[gnu::flatten]] void draw(const Instruction& ins, char* const* slots, Span span) {
  const ops::Stream stream(slots[ins.in[ins.arity - 1]], span.start);
  char *const in = slots[ins.in[0]], *const out = slots[ins.out];
  for (int64_t at = 0; at < span.count; at += kPack) {
    if constexpr (type == DType::F32) {
      store(out, at, noise(stream, at));
    } else {
      store(out, at, dither<type>(load<DType::F32>(in, at), stream, at));
    }
  }
}

template <DType... types>
void add(OpKernels& kernels) {
  ((kernels.elementwise[index_of(types)] = draw<types>), ...);
}

}  // namespace

void add_noise(KernelLibrary& library) {
  add<DType::F32>(library.ops[op_index("noise")]);
  add<DType::BF16, DType::F16, DType::E4M3, DType::E5M2>(library.ops[op_index("dither")]);
}

}  // namespace foreach::kernels
