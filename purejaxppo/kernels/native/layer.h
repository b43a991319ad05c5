// y = activation(layer_norm(x · kernel + bias)) and its gradients, for some rows on one thread.
#include <cmath>
#include <vector>

#include "memory.h"

constexpr long TILE = 96;  // rows whose sums stay in cache from the product to the activation
constexpr float NORM_EPSILON = 1e-6f, GELU_SCALE = 1.5957691216f, GELU_CUBIC = 0.044715f;

enum Activation { LINEAR, TANH, RELU, LEAKY_RELU, ELU, SILU, GELU };  // as in __init__.py

INLINE Vector activate(Activation kind, Vector x) {
  switch (kind) {
    case TANH: return tanh_of(x);
    case RELU: return x < 0.f ? Vector{} : x;
    case LEAKY_RELU: return x < 0.f ? 0.01f * x : x;
    case ELU: {
      Vector half = tanh_of(0.5f * x);
      return x > 0.f ? x : 2.f * half / (1.f - half);
    }
    case SILU: return x * sigmoid_of(x);
    case GELU: return x * sigmoid_of(GELU_SCALE * (x + GELU_CUBIC * x * x * x));
    default: return x;
  }
}

// The gradient before the activation, from that after it. Only the last two read its input x.
INLINE Vector pull_back(Activation kind, Vector grad, Vector x, Vector y) {
  switch (kind) {
    case TANH: return grad - grad * y * y;
    case RELU: return y > 0.f ? grad : Vector{};
    case LEAKY_RELU: return y < 0.f ? 0.01f * grad : grad;
    case ELU: return y > 0.f ? grad : grad * (y + 1.f);
    case SILU: {
      Vector gate = sigmoid_of(x);
      return grad * (gate + y * (1.f - gate));
    }
    case GELU: {
      Vector gate = sigmoid_of(GELU_SCALE * (x + GELU_CUBIC * x * x * x));
      return grad * (gate + y * (1.f - gate) * GELU_SCALE * (1.f + 3 * GELU_CUBIC * x * x));
    }
    default: return grad;
  }
}

// Calls `work` with `kind` as a constant, so that no inner loop has to branch on it.
template <int KIND = GELU, class Work>
INLINE void specialised(Activation kind, Work work) {
  if (kind == KIND) work(std::integral_constant<Activation, Activation(KIND)>());
  else if constexpr (KIND > 0) specialised<KIND - 1>(kind, work);
}

template <class T>
struct Layer {
  Activation activation;
  long rows, inputs, width;
  const T* x;
  const float *kernel, *vectors;  // the bias, and with `norm`, its scale and shift
  bool norm;
  // What the backward pass reads. `sums` are normalised, if at all, but not yet scaled and shifted.
  float *y, *sums, *inverse_std;  // the last two may be null

  // A head has too few outputs to fill a vector, so its vectors lie along its inputs.
  bool is_thin() const { return 2 * width <= LANES && !norm && inputs > LANES; }

  void forward() const {
    static thread_local struct { Scratch kernel, vectors, tile, x; } scratch;
    const long n = padded(width);
    Matrix w = is_thin() ? scratch.kernel.transposed(kernel, inputs, width)
               : width >= 128 && rows >= TILE / 2 ? scratch.kernel.copy_of(kernel, inputs, width)
                                                  : scratch.kernel.view_of(kernel, inputs, width);
    Matrix v = scratch.vectors.view_of(vectors, norm ? 3 : 1, width), z = scratch.tile.matrix(TILE, width);
    Rows ys(y, rows, width);

    for (long top = 0; top < rows; top += TILE) {
      const long m = std::min(TILE, rows - top);
      with_inputs(
          top, m,
          [&](float* dense) {
            if (is_thin()) thin_product(z, v[0], scratch.x.view_of(dense, m, inputs), w, m, width, inputs);
            else product(z, {v[0], 0}, dense, inputs, 1, w, m, n, inputs);
          },
          [&](long i, auto... sparse) { sparse_product(z[i], v[0], sparse..., w, n); });
      for (long i = 0; norm && i < m; i++) {
        float inverse = normalise(z[i]);
        if (inverse_std) inverse_std[top + i] = inverse;
      }
      if (sums) copy(sums + top * width, z, m, width);
      specialised(activation, [=, norm = norm](auto kind) {
        ys.each(top, top + m, [=](long i, long j, auto edge) {
          Vector sum = load(z[i - top] + j);
          if (norm) sum = sum * load(v[1] + j) + load(v[2] + j);
          ys.put(i, j, activate(kind, sum), edge);
        });
      });
    }
  }

  // `by_vectors` is [bias, scale, shift]. `by_x` may be null.
  void backward(const float* by_y, float* by_x, float* by_kernel, float* by_vectors) const {
    static thread_local struct { Scratch kernel, vectors, dw, dv, dz, x, sums, zeros; } scratch;
    const long n = padded(width);
    Matrix dw = is_thin()       ? scratch.dw.matrix(width, inputs)
                : width % LANES ? scratch.dw.matrix(inputs, width)
                                : Matrix{by_kernel, width};
    memset(dw.data, 0, 4 * dw.stride * (is_thin() ? width : inputs));
    Matrix dv = scratch.dv.zeros(3, width), dz = scratch.dz.matrix(TILE, width);
    Matrix v = scratch.vectors.view_of(vectors, norm ? 3 : 1, width);
    Matrix flipped = scratch.kernel.transposed(kernel, inputs, by_x ? width : 0);
    Matrix zeros = {scratch.zeros.zeros(by_x ? 1 : 0, inputs).data, 0};
    Rows grads(by_y, rows, width), ys(y, rows, width);

    for (long top = 0; top < rows; top += TILE) {
      const long m = std::min(TILE, rows - top);
      Matrix kept = sums ? scratch.sums.view_of(sums + top * width, m, width) : Matrix{};
      specialised(activation, [=, norm = norm](auto kind) {
        grads.each(top, top + m, [=](long i, long j, auto edge) {
          Vector sum = kind >= SILU ? load(kept[i - top] + j) : Vector{};
          if (kind >= SILU && norm) sum = sum * load(v[1] + j) + load(v[2] + j);
          Vector output = kind == LINEAR ? Vector{} : ys.get(i, j, edge);
          store(dz[i - top] + j, pull_back(kind, grads.get(i, j, edge), sum, output));
        });
      });
      for (long i = 0; norm && i < m; i++) pull_back_norm(dz[i], kept[i], inverse_std[top + i], v[1], dv);
      add_rows(dv[0], dz, m, n);
      with_inputs(
          top, m,
          [&](float* dense) {
            if (!is_thin()) return product(dw, dw, dense, 1, inputs, dz, inputs, n, m);
            Matrix xs = scratch.x.view_of(dense, m, inputs);
            product(dw, dw, dz.data, 1, dz.stride, xs, width, padded(inputs), m);
          },
          [&](long i, auto... sparse) { add_sparse_outer(dw, sparse..., dz[i], n); });
      if (!by_x) continue;
      const bool is_ragged = inputs % LANES;
      Matrix dx = is_ragged ? scratch.x.matrix(m, inputs) : Matrix{by_x + top * inputs, inputs};
      product(dx, zeros, dz.data, dz.stride, 1, flipped, m, padded(inputs), width);
      if (is_ragged) copy(by_x + top * inputs, dx, m, inputs);
    }
    if (is_thin()) transpose({by_kernel, width}, dw, width, inputs);
    else if (width % LANES) copy(by_kernel, dw, inputs, width);
    copy(by_vectors, dv, norm ? 3 : 1, width);
  }

  // Grids of flags and one-hot parts are mostly zeros, which are skipped. A tile's first row decides.
  template <class Dense, class Sparse>
  void with_inputs(long top, long m, Dense dense, Sparse sparse) const {
    static thread_local struct {
      std::vector<uint8_t> flags;
      std::vector<uint16_t> places;
      std::vector<float> floats;
    } scratch;
    const T* first = x + top * inputs;
    const bool may_be_sparse = inputs >= 128 && inputs < 65536 && !is_thin();
    if (may_be_sparse) scratch.flags.resize(inputs + 8), scratch.places.resize(inputs + 8);
    auto find = [&] { return find_nonzero(first, inputs, scratch.flags.data(), scratch.places.data()); };
    if (may_be_sparse && 5 * find() < inputs) {
      for (long i = 0; i < m; i++, first += inputs) sparse(i, first, scratch.places.data(), find());
    } else if constexpr (std::is_same_v<T, float>) {
      dense(const_cast<float*>(first));
    } else {
      scratch.floats.assign(first, first + m * inputs);
      dense(scratch.floats.data());
    }
  }

  // As Flax's LayerNorm, in place. The padding must be zero.
  INLINE float normalise(float* z) const {
    Vector sum{}, squares{};
    for (long j = 0; j < width; j += LANES) sum += load(z + j), squares += load(z + j) * load(z + j);
    float mean = total(sum) / width, variance = std::max(total(squares) / width - mean * mean, 0.f);
    float inverse = 1 / std::sqrt(variance + NORM_EPSILON);
    for (long j = 0; j < width; j += LANES) store(z + j, (load(z + j) - mean) * inverse);
    return inverse;
  }

  INLINE void pull_back_norm(float* dz, const float* kept, float inverse, const float* scale, Matrix dv) const {
    Vector sum{}, along{};
    for (long j = 0; j < width; j += LANES) {
      Vector grad = load(dz + j), normal = load(kept + j);
      store(dv[1] + j, load(dv[1] + j) + grad * normal), store(dv[2] + j, load(dv[2] + j) + grad);
      grad *= load(scale + j);
      store(dz + j, grad), sum += grad, along += grad * normal;
    }
    float mean = total(sum) / width, slope = total(along) / width;
    for (long j = 0; j < width; j += LANES)
      store(dz + j, (load(dz + j) - mean - slope * load(kept + j)) * inverse);
  }
};
