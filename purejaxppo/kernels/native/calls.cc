// The calls that XLA makes: their buffers, the members of any `vmap`, and threads.
#include <map>
#include <shared_mutex>

#include "layer.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Result = ffi::Result<Floats>;

constexpr long LEAST_WORK = 1 << 14;  // vectors of work that are worth handing to another thread

// Every buffer is [*members, rows, columns]. Where the members share it, that axis has length 1.
struct Call {
  ffi::Span<const int64_t> shape;  // of y
  long members = 1, rows, inputs, width, threads, parts;

  Call(ffi::Span<const int64_t> y, ffi::AnyBuffer x, long cores)
      : shape(y), rows(y[y.size() - 2]), inputs(x.dimensions().back()), width(y.back()) {
    for (size_t axis = 0; axis + 2 < y.size(); axis++) members *= y[axis];
    // An output costs about 16 terms more, to activate and to store.
    threads = std::clamp(members * rows * (inputs + 16) * padded(width) / LANES / LEAST_WORK, 1L, cores);
    parts = std::clamp(threads / std::max(members, 1L), 1L, std::max(rows / (4 * ROWS), 1L));
  }

  long first_row(long part) const { return rows * part / parts; }

  // A member's matrix, from some row on. An empty buffer gives null.
  template <class T = float, class Buffer>
  T* at(const Buffer& buffer, long member, long row = 0) const {
    auto own = buffer.dimensions();
    long offset = row * own.back(), stride = own[own.size() - 2] * own.back();
    for (long axis = shape.size() - 3; axis >= 0; member /= shape[axis], stride *= own[axis--])
      offset += member % shape[axis] % own[axis] * stride;
    return stride ? static_cast<T*>(buffer.untyped_data()) + offset : nullptr;
  }

  // `work(member, part, a number of x's type)` for all.
  template <class Work>
  void run(ffi::AnyBuffer x, Work work) const {
    Helpers::run(members * parts, threads, [&](long i) {
      if (x.element_type() == ffi::U8) work(i / parts, i % parts, uint8_t());
      else work(i / parts, i % parts, float());
    });
  }

  template <class T>
  Layer<T> layer(long member, long part, long activation, ffi::AnyBuffer x, Floats kernel,
                 Floats vectors, Floats y, Floats sums, Floats inverse_std) const {
    long top = first_row(part);
    bool has_norm = vectors.dimensions()[shape.size() - 2] == 3;
    return {Activation(activation), first_row(part + 1) - top, inputs, width, at<T>(x, member, top),
            at(kernel, member), at(vectors, member), has_norm, at(y, member, top),
            at(sums, member, top), at(inverse_std, member, top)};
  }
};

static ffi::Error forward(int64_t activation, int64_t cores,
                          ffi::AnyBuffer x, Floats kernel, Floats vectors,
                          Result y, Result sums, Result inverse_std) {
  Call call(y->dimensions(), x, cores);
  call.run(x, [&](long member, long part, auto number) {
    call.layer<decltype(number)>(member, part, activation, x, kernel, vectors, *y, *sums, *inverse_std)
        .forward();
  });
  return ffi::Error::Success();
}

static ffi::Error backward(int64_t activation, int64_t cores,
                           ffi::AnyBuffer x, Floats kernel, Floats vectors, Floats by_y, Floats y,
                           Floats sums, Floats inverse_std,
                           Result by_x, Result by_kernel, Result by_vectors) {
  std::vector<int64_t> shape(by_kernel->dimensions().begin(), by_kernel->dimensions().end());
  shape[shape.size() - 2] = y.dimensions()[shape.size() - 2];
  Call call(shape, x, cores);
  // Each part but the first sums apart. They are added in order, so timing changes no result.
  const long kernel_size = call.inputs * call.width, others = call.parts - 1;
  const long size = kernel_size + by_vectors->dimensions()[shape.size() - 2] * call.width;
  static thread_local Scratch scratch;
  Matrix apart = scratch.matrix(call.members * others, size);
  call.run(x, [&](long member, long part, auto number) {
    float* own = part ? apart[member * others + part - 1] : nullptr;
    call.layer<decltype(number)>(member, part, activation, x, kernel, vectors, y, sums, inverse_std)
        .backward(call.at(by_y, member, call.first_row(part)),
                  call.at(*by_x, member, call.first_row(part)),
                  own ? own : call.at(*by_kernel, member),
                  own ? own + kernel_size : call.at(*by_vectors, member));
  });
  for (long i = 0; i < call.members * others; i++) {
    float *first = call.at(*by_kernel, i / others), *second = call.at(*by_vectors, i / others);
    for (long j = 0; j < kernel_size; j++) first[j] += apart[i][j];
    for (long j = kernel_size; j < size; j++) second[j - kernel_size] += apart[i][j];
  }
  return ffi::Error::Success();
}

static auto with_layer() {
  return ffi::Ffi::Bind().Attr<int64_t>("activation").Attr<int64_t>("cores")
      .Arg<ffi::AnyBuffer>().Arg<Floats>().Arg<Floats>();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(Forward, forward, with_layer().Ret<Floats>().Ret<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(Backward, backward,
                              with_layer().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Ret<Floats>().Ret<Floats>().Ret<Floats>());

// Generated steps are libraries of their own, without XLA's headers, which are slow to compile.
using Generated = void (*)(void* const* in, void* const* out, long rows, long row);
static std::map<std::string, Generated, std::less<>> generated;
static std::shared_mutex of_generated;

extern "C" void remember(const char* name, Generated function) {
  std::unique_lock lock(of_generated);
  generated[name] = function;
}

static ffi::Error step(std::string_view name, int64_t rows, ffi::RemainingArgs given,
                       ffi::RemainingRets results) {
  std::shared_lock lock(of_generated);
  auto found = generated.find(name);
  if (found == generated.end()) return ffi::Error::Internal("This step was traced in another process.");
  std::vector<void*> in(given.size()), out(results.size());
  for (size_t i = 0; i < in.size(); i++) in[i] = given.get<ffi::AnyBuffer>(i)->untyped_data();
  for (size_t i = 0; i < out.size(); i++) out[i] = (*results.get<ffi::AnyBuffer>(i))->untyped_data();
  for (long row = 0; row < rows; row += LANES) found->second(in.data(), out.data(), rows, row);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(Step, step,
                              ffi::Ffi::Bind().Attr<std::string_view>("name").Attr<int64_t>("rows")
                                  .RemainingArgs().RemainingRets());
