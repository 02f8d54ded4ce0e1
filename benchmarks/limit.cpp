// The memory limit: trivial threaded loops that move an op's bytes through flat buffers.
#include <cstdint>

using Words = uint32_t* __restrict;

// Reads one buffer, as a norm does.
extern "C" uint32_t move_1(int64_t n, int threads, Words a) {
  uint32_t seen = 0;
#pragma omp parallel for simd num_threads(threads) reduction(^ : seen)
  for (int64_t i = 0; i < n; ++i) seen ^= a[i];
  return seen;
}

// Reads two and writes one back, as add_ does.
extern "C" void move_2(int64_t n, int threads, Words a, Words b) {
#pragma omp parallel for simd num_threads(threads)
  for (int64_t i = 0; i < n; ++i) a[i] += b[i];
}

// Reads three and writes two back, as SGD with momentum does.
extern "C" void move_3(int64_t n, int threads, Words a, Words b, Words c) {
#pragma omp parallel for simd num_threads(threads)
  for (int64_t i = 0; i < n; ++i) a[i] += b[i], c[i] += b[i];
}

// Reads four and writes three back, as AdamW does.
extern "C" void move_4(int64_t n, int threads, Words a, Words b, Words c, Words d) {
#pragma omp parallel for simd num_threads(threads)
  for (int64_t i = 0; i < n; ++i) a[i] += b[i], c[i] += b[i], d[i] += b[i];
}

// Reads five and writes four back, as AdamW does with amsgrad.
extern "C" void move_5(int64_t n, int threads, Words a, Words b, Words c, Words d, Words e) {
#pragma omp parallel for simd num_threads(threads)
  for (int64_t i = 0; i < n; ++i) a[i] += b[i], c[i] += b[i], d[i] += b[i], e[i] += b[i];
}

// Reads six and writes five back, as Adan does.
extern "C" void move_6(int64_t n, int threads, Words a, Words b, Words c, Words d, Words e,
                       Words f) {
#pragma omp parallel for simd num_threads(threads)
  for (int64_t i = 0; i < n; ++i)
    a[i] += b[i], c[i] += b[i], d[i] += b[i], e[i] += b[i], f[i] += b[i];
}
