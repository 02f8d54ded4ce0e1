// A panel of lines is packed into a buffer and widened, normalised there, and stored.
#include "cpu/lines.h"

#include <algorithm>
#include <vector>

#include "cpu/library.h"
#include "cpu/split.h"

namespace foreach {
namespace {

constexpr int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// How a job falls into panels. That follows from its shape alone, and so do the bits of its result.
struct Panels {
  explicit Panels(const LineJob& job) {
    constexpr int64_t kElements = 4096, kFewLines = 12;
    const bool last = job.inner == 1;
    lines = last ? job.outer : job.inner;
    across = job.length < 2 * kBlock || (!last && lines >= kFewLines);
    const int64_t fit = kElements / job.length;
    each = across ? std::max(fit / kBlock, int64_t{1}) * kBlock : std::max<int64_t>(fit, 1);
    in_slab = (lines + each - 1) / each;
    count = in_slab * (last ? 1 : job.outer);
  }

  int64_t lines;  // in a slab, where they are evenly spaced
  int64_t each, in_slab, count;
  bool across;
};

class LineRunner {
 public:
  explicit LineRunner(const LineKernels& line_kernels) : line_kernels_(line_kernels) {}

  void run(const LineJob& job, int64_t first, int64_t last) {
    const Panels panels(job);
    const DType compute = compute_type(job.dtype);
    const int64_t size = size_of(job.dtype), padded = round_up(job.length, kBlock);
    const int64_t line_stride = (job.inner == 1 ? job.length : 1) * size;
    const int64_t element_stride = job.inner * size;
    const auto copy = kernels().movers[size].copy;

    Lines lines{.length = job.length, .across = panels.across, .epsilon = job.epsilon};
    if (job.weights) {
      char* stored = stored_.room(padded, job.weight_dtype);
      std::memcpy(stored, job.weights, job.length * size_of(job.weight_dtype));
      lines.weights =
          convert(weights_.room(padded, compute), compute, stored, job.weight_dtype, padded);
    }
    for (int64_t panel = first; panel < last; ++panel) {
      const int64_t line = panel % panels.in_slab * panels.each;
      const int64_t offset =
          panel / panels.in_slab * job.length * element_stride + line * line_stride;
      lines.count = std::min(panels.each, panels.lines - line);
      const auto [columns, rows] =
          lines.across ? std::pair(lines.count, job.length) : std::pair(job.length, lines.count);
      const auto tensor = [&](char* data) {
        return lines.across ? Plane{data + offset, line_stride, element_stride}
                            : Plane{data + offset, element_stride, line_stride};
      };
      lines.pitch = round_up(columns, kBlock);
      const int64_t elements = lines.pitch * rows;
      lines.data = values_.room(elements, compute);
      const bool narrow = job.dtype != compute;
      const Plane packed{narrow ? stored_.room(elements, job.dtype) : lines.data, size,
                         lines.pitch * size};

      copy(packed, tensor(job.from), columns, rows);
      if (narrow) convert(lines.data, compute, packed.data, job.dtype, elements);
      line_kernels_[index_of(compute)](lines);
      if (narrow) convert(packed.data, job.dtype, lines.data, compute, elements);
      copy(tensor(job.to), packed, columns, rows);
    }
  }

 private:
  class Buffer {
   public:
    char* room(int64_t elements, DType dtype) {
      cells_.resize(std::max<size_t>(cells_.size(), elements * size_of(dtype) / kCellBytes + 1));
      return cells_[0].bytes;
    }

   private:
    std::vector<Cell> cells_;
  };

  static char* convert(char* to, DType to_type, char* from, DType from_type, int64_t count) {
    char* slots[] = {to, from};
    kernels().convert[index_of(from_type)][index_of(to_type)]({.out = 0, .in = {1}}, slots,
                                                              {0, count});
    return to;
  }

  const LineKernels& line_kernels_;
  Buffer values_, stored_, weights_;
};

}  // namespace

int run_lines(const LineKernels& kernels, std::span<const LineJob> jobs) {
  constexpr int64_t kCost = 12;
  Split split(jobs.size());
  for (const LineJob& job : jobs) {
    split.add(Panels(job).count, job.outer * job.length * job.inner * kCost);
  }
  return split.run([&](Split::Position from, Split::Position to) {
    LineRunner runner(kernels);
    split.each(from, to,
               [&](size_t j, int64_t first, int64_t last) { runner.run(jobs[j], first, last); });
  });
}

}  // namespace foreach
