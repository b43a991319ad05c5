// Arithmetic in the vector types of GCC and Clang, so that one source serves every processor.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

// A product holds ROWS × COLUMNS vectors in registers, of which there are 32 or 16.
#if defined(__AVX512F__)
constexpr long LANES = 16, COLUMNS = 4;
#elif defined(__AVX__)
constexpr long LANES = 8, COLUMNS = 2;
#elif defined(__aarch64__)
constexpr long LANES = 4, COLUMNS = 4;
#else
constexpr long LANES = 4, COLUMNS = 2;
#endif
constexpr long ROWS = 6;
constexpr long DEPTH = 256;  // terms summed in one pass, so that the right factor stays in cache

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef float Four __attribute__((vector_size(16)));
#define INLINE inline __attribute__((always_inline))
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (long i = 0; i < count; i++)

INLINE long padded(long width) { return (width + LANES - 1) / LANES * LANES; }
INLINE Vector filled(float x) { return x - Vector{}; }

// Not `memcpy`, which may change anything, so that each pointer would be read again after it.
typedef Vector Unaligned __attribute__((aligned(4)));
INLINE Vector load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
INLINE void store(float* to, Vector x) { *reinterpret_cast<Unaligned*>(to) = x; }

INLINE float total(Vector x) {
  Four quarters[LANES / 4];
  memcpy(quarters, &x, sizeof x);
  UNROLLED(i, LANES / 4 - 1) quarters[0] += quarters[i + 1];
  Four halves = quarters[0] + Four{quarters[0][2], quarters[0][3], quarters[0][0], quarters[0][1]};
  return halves[0] + halves[1];
}

// A ratio of polynomials, fitted on [0, 8]. Its error is below float32's rounding. NaN stays NaN.
INLINE Vector tanh_of(Vector x) {
  x = x > 8.f ? filled(8.f) : x;
  x = x < -8.f ? filled(-8.f) : x;
  Vector s = x * x;
  Vector above = 0.00357069564f + s * (2.18796617e-5f + s * 1.52091221e-8f);
  Vector below = 0.0261610175f + s * (0.000340981068f + s * 8.51385495e-7f);
  return x * (1.f + s * (0.134437409f + s * above)) / (1.f + s * (0.467770687f + s * below));
}

// Exactly 0 or 1 far out, where it may be multiplied by a large number.
INLINE Vector sigmoid_of(Vector x) {
  Vector y = 0.5f + 0.5f * tanh_of(0.5f * x);
  return x > 16.f ? filled(1.f) : x < -16.f ? Vector{} : y;
}

// Covers [at, end) with `work(at, size)`. Each size is MOST or a halving of it, and a constant.
template <long MOST, class Work>
INLINE void in_blocks(long at, long end, Work work) {
  for (; at + MOST <= end; at += MOST) work(at, std::integral_constant<long, MOST>());
  if constexpr (MOST > 1) in_blocks<MOST == ROWS ? 4 : MOST / 2>(at, end, work);
}

// Rows that begin `stride` floats apart.
struct Matrix {
  float* data;
  long stride;
  float* operator[](long row) const { return data + row * stride; }
};

// sum[n] += the rows of a[m, n].
static void add_rows(float* sum, Matrix a, long m, long n) {
  in_blocks<8>(0, n / LANES, [&](long column, auto columns) {
    constexpr long C = decltype(columns)::value;
    Vector sums[C] = {};
    for (long i = 0; i < m; i++) UNROLLED(j, C) sums[j] += load(a[i] + (column + j) * LANES);
    UNROLLED(j, C) store(sum + (column + j) * LANES, load(sum + (column + j) * LANES) + sums[j]);
  });
}

// c[m, n] = start + a[m, k] · b[k, n], where a's strides are `across` and `along`, and n is padded.
static void product(Matrix c, Matrix start, const float* a, long across, long along, Matrix b,
                    long m, long n, long k) {
  for (long first = 0; first < k; first += DEPTH, start = c)
    in_blocks<COLUMNS>(0, n / LANES, [&](long column, auto columns) {
      constexpr long C = decltype(columns)::value;
      // With a single column, it takes more rows to keep the multipliers busy.
      in_blocks<C == 1 ? 8 : ROWS>(0, m, [&](long row, auto rows) {
        constexpr long R = decltype(rows)::value;
        Vector sums[R][C];
        UNROLLED(i, R) UNROLLED(j, C) sums[i][j] = load(start[row + i] + (column + j) * LANES);
        const float *left = a + row * across + first * along, *right = b[first] + column * LANES;
        for (long terms = std::min(DEPTH, k - first); terms--; left += along, right += b.stride)
          UNROLLED(i, R) UNROLLED(j, C) sums[i][j] += left[i * across] * load(right + j * LANES);
        UNROLLED(i, R) UNROLLED(j, C) store(c[row + i] + (column + j) * LANES, sums[i][j]);
      });
    });
}

// c[m, n] = start[n] + a[m, k] · b[n, k] transposed, for an n too small to fill a vector.
static void thin_product(Matrix c, const float* start, Matrix a, Matrix b, long m, long n, long k) {
  in_blocks<4>(0, m, [&](long row, auto rows) {
    constexpr long R = decltype(rows)::value;
    for (long j = 0; j < n; j++) {
      Vector sums[R] = {};
      for (long at = 0; at < k; at += LANES)
        UNROLLED(i, R) sums[i] += load(a[row + i] + at) * load(b[j] + at);
      UNROLLED(i, R) c[row + i][j] = start[j] + total(sums[i]);
    }
  });
}

// to[n, m] = from[m, n] transposed, in squares of four.
static void transpose(Matrix to, Matrix from, long m, long n) {
  for (long i = 0; i + 4 <= m; i += 4)
    for (long j = 0; j + 4 <= n; j += 4) {
      Four rows[4];
      UNROLLED(r, 4) memcpy(&rows[r], from[i + r] + j, 16);
      UNROLLED(pass, 2) {
        Four a = rows[0], b = rows[1], c = rows[2], d = rows[3];
        rows[0] = SHUFFLE(a, c, 0, 4, 1, 5), rows[1] = SHUFFLE(a, c, 2, 6, 3, 7);
        rows[2] = SHUFFLE(b, d, 0, 4, 1, 5), rows[3] = SHUFFLE(b, d, 2, 6, 3, 7);
      }
      UNROLLED(r, 4) memcpy(to[j + r] + i, &rows[r], 16);
    }
  for (long j = 0; j < n; j++)
    for (long i = j < n / 4 * 4 ? m / 4 * 4 : 0; i < m; i++) to[j][i] = from[i][j];
}

// Lists the places in x[k] that aren't zero, and returns how many there are. Branches on the
// numbers would be mispredicted, so a table gives the places in each eight.
template <class T>
static long find_nonzero(const T* x, long k, uint8_t* __restrict flags, uint16_t* __restrict places) {
  typedef uint16_t Eight __attribute__((vector_size(16)));
  static const struct Table {
    Eight places[256] = {};
    uint8_t counts[256] = {};
    Table() {
      for (int bits = 0; bits < 256; bits++)
        for (int i = 0; i < 8; i++)
          if (bits >> i & 1) places[bits][counts[bits]++] = i;
    }
  } table;
  for (long i = 0; i < k; i++) flags[i] = x[i] != 0;
  memset(flags + k, 0, 8);
  long count = 0;
  Eight first = {};
  for (long i = 0; i < k; i += 8, first += 8) {
    uint64_t bytes;
    memcpy(&bytes, flags + i, 8);
    uint64_t bits = bytes * 0x0102040810204080 >> 56;  // gathers each byte's lowest bit
    Eight found = first + table.places[bits];
    memcpy(places + count, &found, sizeof found);
    count += table.counts[bits];
  }
  return count;
}

// y[n] = start[n] + x · w, for an x that is zero but at `places`.
template <class T>
static void sparse_product(float* y, const float* start, const T* x, const uint16_t* places, long count,
                           Matrix w, long n) {
  in_blocks<8>(0, n / LANES, [&](long column, auto columns) {
    constexpr long C = decltype(columns)::value;
    Vector sums[C];
    UNROLLED(j, C) sums[j] = load(start + (column + j) * LANES);
    for (long i = 0; i < count; i++) {
      const float value = x[places[i]], *row = w[places[i]] + column * LANES;
      UNROLLED(j, C) sums[j] += value * load(row + j * LANES);
    }
    UNROLLED(j, C) store(y + (column + j) * LANES, sums[j]);
  });
}

// w[k, n] += the outer product of such an x and y[n].
template <class T>
static void add_sparse_outer(Matrix w, const T* x, const uint16_t* places, long count, const float* y,
                             long n) {
  in_blocks<8>(0, n / LANES, [&](long column, auto columns) {
    constexpr long C = decltype(columns)::value;
    Vector ys[C];
    UNROLLED(j, C) ys[j] = load(y + (column + j) * LANES);
    for (long i = 0; i < count; i++) {
      float value = x[places[i]], *row = w[places[i]] + column * LANES;
      UNROLLED(j, C) store(row + j * LANES, load(row + j * LANES) + value * ys[j]);
    }
  });
}
