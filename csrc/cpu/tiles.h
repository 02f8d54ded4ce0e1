// Runs one pass over a range of an entry's elements, tile by tile, on the calling thread.
#pragma once

#include "core/plan.h"

namespace foreach {

// The least number of elements in a tile.
inline constexpr int64_t kTile = 256;

// Threads meet at multiples of this, so tiles lie the same way for any thread count.
inline constexpr int64_t kChunk = 2048;

// Larger tiles spend less on calls, but a pass's tiles should fit the L1 cache together.
inline int tile_for(const Pass& pass) {
  constexpr int kCacheBytes = 16 << 10;
  int bytes = pass.buffers * pass.widest, tile = kChunk;
  for (const Pass::Access& access : pass.accesses) bytes += 3 * access.size;  // with its neighbours
  while (pass.code.size() > 1 && tile > kTile && tile * bytes > kCacheBytes) tile /= 2;
  return tile;
}

class TileRunner {
 public:
  // Sets the pass and its constants. It costs nothing if they are those of the last call.
  void bind(const Program& program, const Pass& pass, const Word* cells);

  // `data` holds the address of each port's first element. A null `layout` means dense.
  void run(char* const* data, const Layout* layout, int64_t begin, int64_t end, Partial* partials);

  // Elements of dense ports.
  struct Stretch {
    char* const* data = nullptr;
    int64_t begin = 0, end = 0;
  };

  // Says what follows the next `run`, with the same pass, so that it can be prefetched.
  void expect(Stretch next) { next_ = next; }

 private:
  void run_dense(char* const* data, int64_t begin, int64_t end);
  void copy(char* const* data, const Layout& layout, Span span) const;
  void run_panels(char* const* data, const Layout& layout, Span span);
  void run_buffered(char* const* data, const Layout* layout, Span tile);
  char* port_buffer(int port) const { return port_buffers_ + port * buffer_bytes_; }

  const Program* program_ = nullptr;
  const Pass* pass_ = nullptr;
  const Word* cells_ = nullptr;
  Stretch next_;
  char** slots_ = nullptr;
  char* port_buffers_ = nullptr;
  int64_t buffer_bytes_ = 0;
};

}  // namespace foreach
