// The loops around the random ops, which also need to know where their tile lies.
#include "cpu/kernels/parts.h"
#include "ops/op.h"
#include "ops/random.h"

namespace foreach::kernels {
namespace {

using simd::F32, simd::U32;

constexpr int kLanes = simd::kLanes<F32>;

void noise(const Instruction& ins, char* const* slots, Span span) {
  const ops::Stream stream(simd::load<uint64_t>(slots[ins.in[0]]), span.start);
  auto* const out = reinterpret_cast<float*>(slots[ins.out]);
  for (int64_t at = 0; at < span.count; at += kLanes)
    simd::store(out + at, ops::noise(stream.words(at)));
}

template <class Format>
void dither(const Instruction& ins, char* const* slots, Span span) {
  const ops::Stream stream(simd::load<uint64_t>(slots[ins.in[1]]), span.start);
  const auto* const in = reinterpret_cast<const float*>(slots[ins.in[0]]);
  auto* __restrict const out = reinterpret_cast<Format*>(slots[ins.out]);
  for (int64_t block = 0; block < span.count; block += kBlock) {
    uint16_t random[kBlock];
    float rounded[kBlock];
    for (int i = 0; i < kBlock; i += 2 * kLanes) simd::store(random + i, stream.halves(block + i));
    for (int i = 0; i < kBlock; i += kLanes) {
      simd::store(rounded + i, ops::dither(simd::load<F32>(in + block + i),
                                           simd::load_uint16(random + i), Format{}));
    }
    for (int i = 0; i < kBlock; ++i) out[block + i] = Format::narrow(rounded[i]);
  }
}

template <DType... types>
void add_dither(OpKernels& kernels) {
  ((kernels.elementwise[index_of(types)] = dither<formats::Storage<types>>), ...);
}

}  // namespace

void add_noise(KernelLibrary& library) {
  library.ops[op_index("noise")].elementwise[index_of(DType::F32)] = noise;
  add_dither<DType::BF16, DType::F16, DType::E4M3, DType::E5M2>(library.ops[op_index("dither")]);
}

}  // namespace foreach::kernels
