// Between XLA's buffers, whose rows may end in the middle of a vector, and padded scratch memory.
#include <vector>

#include "vectors.h"

// Some rows of one of XLA's buffers.
struct Rows {
  enum Edge { WHOLE, OVERHANGS_THE_ROW, OVERHANGS_THE_BUFFER };
  template <Edge EDGE>
  using Is = std::integral_constant<Edge, EDGE>;

  float* data;
  long rows, width;
  decltype(Vector{} < 0.f) in_last;  // the lanes of a row's last vector that belong to it

  Rows(const float* data, long rows, long width) : data(const_cast<float*>(data)), rows(rows), width(width) {
    static const float counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    in_last = load(counting) < float(width % LANES);
  }

  // `work(row, column, edge)` for each vector of these rows, in order.
  template <class Work>
  INLINE void each(long first, long end, Work work) const {
    const long whole = width / LANES * LANES, last_safe = rows * width - LANES - whole;
    for (long i = first; i < end; i++) {
      for (long j = 0; j < whole; j += LANES) work(i, j, Is<WHOLE>());
      if (whole == width) continue;
      if (i * width <= last_safe) work(i, whole, Is<OVERHANGS_THE_ROW>());
      else work(i, whole, Is<OVERHANGS_THE_BUFFER>());
    }
  }

  // With zeros beyond the row.
  INLINE Vector get(long row, long column, Edge edge) const {
    const float* at = data + row * width + column;
    if (edge != OVERHANGS_THE_BUFFER) return edge == WHOLE ? load(at) : in_last ? load(at) : Vector{};
    float last[LANES] = {};
    std::copy_n(at, width - column, last);
    return load(last);
  }

  // The next row will overwrite what overhangs.
  INLINE void put(long row, long column, Vector x, Edge edge) const {
    float *at = data + row * width + column, last[LANES];
    if (edge != OVERHANGS_THE_BUFFER) return store(at, x);
    store(last, x);
    std::copy_n(last, width - column, at);
  }
};

static void copy(float* to, Matrix from, long rows, long width) {
  Rows target(to, rows, width);
  target.each(0, rows, [=](long i, long j, auto edge) { target.put(i, j, load(from[i] + j), edge); });
}

// Memory that a thread keeps from call to call.
struct Scratch {
  std::vector<Vector> vectors;

  // Long rows lie an odd number of cache lines apart, or they would compete for a few places there.
  Matrix matrix(long rows, long width) {
    long stride = width < 128 ? padded(width) : ((width + 15) / 16 | 1) * 16;
    vectors.resize(std::max<size_t>(vectors.size(), rows * stride / LANES));
    return {reinterpret_cast<float*>(vectors.data()), stride};
  }

  Matrix zeros(long rows, long width) {
    Matrix made = matrix(rows, width);
    std::fill_n(made.data, rows * made.stride, 0.f);
    return made;
  }

  Matrix copy_of(const float* from, long rows, long width) {
    Matrix made = matrix(rows, width);
    Rows source(from, rows, width);
    source.each(0, rows, [=](long i, long j, auto edge) { store(made[i] + j, source.get(i, j, edge)); });
    return made;
  }

  // A copy only if it needs padding.
  Matrix view_of(const float* from, long rows, long width) {
    return width % LANES ? copy_of(from, rows, width) : Matrix{const_cast<float*>(from), width};
  }

  Matrix transposed(const float* from, long rows, long width) {
    Matrix made = matrix(width, rows);
    for (long j = 0; j < width; j++) store(made[j] + padded(rows) - LANES, Vector{});
    transpose(made, {const_cast<float*>(from), width}, rows, width);
    return made;
  }
};
