// What a generated physics step is written in. Each number is a vector over environments.
#include <cmath>

#include "vectors.h"

typedef Vector float32;
typedef decltype(Vector{} < 0.f) int32;  // also a truth value, as -1 or 0

template <class T>
INLINE T read(const void* from, long at) {
  return (T)load(static_cast<const float*>(from) + at);
}
template <class T>
INLINE T read_shared(const void* from, long at) {
  return (T)(static_cast<const int32_t*>(from)[at] + int32{});
}
template <class T>
INLINE void write(void* to, long at, T x) {
  store(static_cast<float*>(to) + at, (Vector)x);
}

constexpr int32_t SIGN = INT32_MIN;
INLINE Vector abs_of(Vector x) { return (Vector)((int32)x & ~SIGN); }
INLINE int32 abs_of(int32 x) { return x < 0 ? -x : x; }

// As in XLA, a NaN on either side is the result.
template <class T>
INLINE T max_of(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T>
INLINE T min_of(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T>
INLINE T sign_of(T x) { return x > 0 ? T{} + 1 : x < 0 ? T{} - 1 : x; }

#define BY_LANE(name, call) \
  static __attribute__((noinline)) Vector name(Vector x, Vector y = Vector{}) { \
    for (long i = 0; i < LANES; i++) x[i] = call; \
    return x; \
  }
BY_LANE(sqrt_of, sqrtf(x[i]))
BY_LANE(floor_of, floorf(x[i]))
BY_LANE(exp_of, expf(x[i]))
BY_LANE(log_of, logf(x[i]))
BY_LANE(pow_of, powf(x[i], y[i]))
BY_LANE(exact_tanh_of, tanhf(x[i]))
BY_LANE(far_sine, y[i] ? cosf(x[i]) : sinf(x[i]))

// sin(x + turns · π/2). The C library's would take longer than all the rest of a step.
static __attribute__((noinline)) Vector sine(Vector x, int turns) {
  if (!(total(abs_of(x)) < 8192.f)) return far_sine(x, filled(turns));
  int32 quarters = __builtin_convertvector(x * 0.636619772f + (x < 0.f ? -0.5f : 0.5f), int32);
  Vector n = __builtin_convertvector(quarters, Vector);
  x = x - n * 1.5703125f - n * 4.83751297e-4f - n * 7.54978995e-8f;  // π/2, in exact parts
  Vector s = x * x;  // Taylor's series, within π/4 of 0
  Vector odd = x + x * s * (-1 / 6.f + s * (1 / 120.f + s * (-1 / 5040.f + s * (1 / 362880.f))));
  Vector even = 1.f + s * (-0.5f + s * (1 / 24.f + s * (-1 / 720.f + s * (1 / 40320.f))));
  quarters += turns;
  Vector y = (quarters & 1) != 0 ? even : odd;
  return (quarters & 2) != 0 ? -y : y;
}

static __attribute__((noinline)) Vector atan2_of(Vector y, Vector x) {
  constexpr float PI = 3.14159265f;
  Vector up = abs_of(y), across = abs_of(x), low = min_of(up, across), high = max_of(up, across);
  Vector t = high == 0.f ? Vector{} : low == high ? filled(1.f) : low / high;
  int32 is_far = t > 0.41421356f;  // Taylor's series is summed within tan(π/8) of 0
  t = is_far ? (t - 1.f) / (t + 1.f) : t;
  Vector s = t * t, sum = {};
  UNROLLED(i, 8) sum = s * (sum + (i % 2 ? -1.f : 1.f) / (17 - 2 * i));
  Vector angle = t + t * sum + (is_far ? filled(PI / 4) : Vector{});
  angle = up > across ? PI / 2 - angle : angle;
  angle = (int32)x < 0 ? PI - angle : angle;
  return (Vector)((int32)angle | ((int32)y & SIGN));
}

INLINE Vector other_leg(Vector x) { return sqrt_of((1.f - x) * (1.f + x)); }
