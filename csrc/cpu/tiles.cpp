// The tile loop: points each slot at a tensor or a buffer, and calls the pass's kernels.
#include "cpu/tiles.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/prefetch.h"
#include "cpu/library.h"
#include "cpu/streaming.h"
#include "cpu/strided.h"

namespace foreach {
namespace {

constexpr int64_t kLine = sizeof(Cell), kTilesAhead = 3;

// Memory that a thread keeps between calls. Its size depends on codes, never on tensors.
char* scratch(size_t bytes) {
  thread_local std::vector<Cell> lines;
  if (lines.size() * kLine < bytes) lines.resize(bytes / kLine + 1);
  return lines.data()->bytes;
}

void splat(Word word, int size, char* cell) {
  for (int bits = 8 * size; bits < 64; bits *= 2)
    word = (word & ((Word{1} << bits) - 1)) | word << bits;
  std::fill_n(reinterpret_cast<Word*>(cell), kCellBytes / sizeof(Word), word);
}

}  // namespace

void TileRunner::set_pass(const Code& code, const Pass& pass) {
  const size_t ports = code.ports.size(), constants = pass.constants.size();
  code_ = &code;
  pass_ = &pass;
  cells_ = nullptr;
  lone_ = pass.instructions.size() == 1;
  buffer_bytes_ = pass.tile * pass.widest + kLine;  // the extra line spreads them over cache sets
  const size_t first_buffer = ports + constants + pass.reductions.size();
  const size_t slot_bytes = (first_buffer + pass.buffers) * sizeof(char*);
  char* next =
      scratch(constants * kCellBytes + (pass.buffers + ports) * buffer_bytes_ + slot_bytes);
  const auto take = [&](size_t bytes) { return std::exchange(next, next + bytes); };
  char* const constant_cells = take(constants * kCellBytes);
  char* const buffers = take(pass.buffers * buffer_bytes_);
  port_buffers_ = take(ports * buffer_bytes_);
  slots_ = reinterpret_cast<char**>(take(slot_bytes));
  partial_slots_ = slots_ + ports + constants;
  for (size_t c = 0; c < constants; ++c) slots_[ports + c] = constant_cells + c * kCellBytes;
  for (int b = 0; b < pass.buffers; ++b) slots_[first_buffer + b] = buffers + b * buffer_bytes_;
}

void TileRunner::set_constants(const Word* cells) {
  char** slot = slots_ + code_->ports.size();
  for (const auto [cell, size] : pass_->constants) {
    if (!cells_ || cells[cell] != cells_[cell]) splat(cells[cell], size, *slot);
    ++slot;
  }
  cells_ = cells;
}

void TileRunner::run_any(char* const* data, const Layout* layout, int64_t begin, int64_t end) {
  if (layout && pass_->copies) return copy(data, *layout, {begin, end - begin});
  if (layout && layout->transposes) return run_panels(data, *layout, {begin, end - begin});
  if (!layout) {
    const int64_t whole = begin + (end - begin) / kBlock * kBlock;
    run_dense(data, std::exchange(begin, whole), whole);
  }
  for (const int64_t tile = pass_->tile; begin < end; begin += tile) {
    run_buffered(data, layout, {begin, std::min(tile, end - begin)});
  }
}

void TileRunner::run_dense(char* const* data, int64_t begin, int64_t end) {
  const Pass& pass = *pass_;
  const int64_t instructions = pass.instructions.size(), tile = pass.tile;
  if (lone_) return run_lone(data, begin, end);
  for (int64_t at = begin; at < end; at += tile) {
    const Span span{at, std::min(tile, end - at)};
    point_at(data, at);
    // Memory would idle while later instructions work in L1. So each asks for its share of a tile
    // that is still to come, in this stretch or the next, to be brought as far as L2.
    const bool is_here = at + kTilesAhead * tile < end;
    const Stretch later = is_here ? Stretch{data, 0, end} : next_;
    const int64_t first = later.begin + at + kTilesAhead * tile - (is_here ? 0 : end);
    const int64_t count = pass.fetches ? 0 : std::min(tile, later.end - first);
    const Pass::Access* ahead = pass.accesses.data();
    int64_t due = 0;
    for (const Instruction& ins : pass.instructions) {
      for (due += count > 0 ? pass.accesses.size() : 0; due > 0; due -= instructions, ++ahead) {
        prefetch<kL2>(later.data[ahead->port] + ahead->offset(first), ahead->offset(count));
      }
      ins.kernel(ins, slots_, span);
    }
  }
}

// A lone instruction needs no buffer, so its tiles can be long. The hardware follows it unaided.
void TileRunner::run_lone(char* const* data, int64_t begin, int64_t end) {
  Instruction ins = pass_->instructions[0];
  ins.streams = streams_ && streaming::suits(*pass_, data, {begin, end - begin});
  for (int64_t at = begin, count; at < end; at += count) {
    count = std::min({kLongTile, end - at, kStreamLength - at % kStreamLength});
    run_tile(ins, data, {at, count});
  }
  if (ins.streams) streaming::finish();
}

void TileRunner::copy(char* const* data, const Layout& layout, Span span) const {
  const int size = pass_->accesses[0].size;
  const Instruction& ins = pass_->instructions[0];
  const StridedPort to{layout, ins.out, data[ins.out], size},
      from{layout, ins.in[0], data[ins.in[0]], size};
  const auto move = kernels().movers[size].copy;
  each_block(layout, span, [&](const Block& block) {
    move(to.plane(block), from.plane(block), block.columns, block.rows);
  });
}

// A tile along one port's memory would take one element from each cache line of another's. So
// every port is packed into a square panel, which the pass then runs over as a dense entry.
void TileRunner::run_panels(char* const* data, const Layout& layout, Span span) {
  constexpr int64_t kSide = 64, kPanel = kSide * kSide;
  thread_local std::vector<Cell> memory;
  const size_t panel_lines = kPanel * pass_->widest / kLine;
  memory.resize(std::max(memory.size(), code_->ports.size() * panel_lines));
  char* panels[kMaxArguments];
  for (const Pass::Access& access : pass_->accesses) {
    panels[access.port] = memory[access.port * panel_lines].bytes;
  }
  each_block(layout, span, [&](const Block& block) {
    const int64_t width = std::min(block.columns, kPanel / std::min(block.rows, kSide));
    const int64_t height = kPanel / width;
    for (int64_t top = 0; top < block.rows; top += height) {
      for (int64_t left = 0; left < block.columns; left += width) {
        const int64_t columns = std::min(width, block.columns - left);
        const int64_t rows = std::min(height, block.rows - top);
        const auto exchange = [&](bool loads) {
          for (const auto [port, size, reads, writes, packed] : pass_->accesses) {
            if (!(loads ? reads : writes)) continue;
            Plane tensor = StridedPort{layout, port, data[port], size}.plane(block);
            tensor.data += top * tensor.pitch + left * tensor.step;
            const Plane panel{panels[port], size, columns * size};
            kernels().movers[size].copy(loads ? panel : tensor, loads ? tensor : panel, columns,
                                        rows);
          }
        };
        exchange(true);
        run_dense(panels, 0, (rows * columns + kBlock - 1) / kBlock * kBlock);
        exchange(false);
      }
    }
  });
}

void TileRunner::run_buffered(char* const* data, const Layout* layout, Span tile) {
  const bool whole = tile.count % kBlock == 0;  // see Note [Whole blocks]
  for (const Pass::Access& access : pass_->accesses) {
    const auto [port, size, reads, writes, packed] = access;
    const bool dense = !layout || layout->is_dense(port);
    char* const in_place = data[port] + access.offset(tile.start);
    slots_[port] = packed || (dense && whole) ? in_place : port_buffer(port);
    if (!reads || slots_[port] == in_place) continue;
    if (dense) {
      std::memcpy(slots_[port], in_place, tile.count * size);
    } else {
      StridedPort{*layout, port, data[port], size}.gather(tile, slots_[port]);
    }
  }
  for (const Instruction& ins : pass_->instructions) ins.kernel(ins, slots_, tile);
  for (const auto [port, size, reads, writes, packed] : pass_->accesses) {
    if (!writes || slots_[port] != port_buffer(port)) continue;
    if (!layout || layout->is_dense(port)) {
      std::memcpy(data[port] + tile.start * size, slots_[port], tile.count * size);
    } else {
      StridedPort{*layout, port, data[port], size}.scatter(tile, slots_[port]);
    }
  }
}

}  // namespace foreach
