// Reads launches from standard input, and writes back the buffers that they may change. host.rs is the other end.
// Each buffer is an allocation of exactly its size, so AddressSanitizer sees any step outside it.

#include <tuple>
#include <type_traits>

namespace launcher {

enum Kind { READ, WRITE, NULL_POINTER, INT, FLOAT };

struct Request {
  unsigned kernel, threads, arguments;
  Index grid;
};

struct Argument {
  unsigned kind, element_bytes, bytes;
};

struct Buffer {
  Argument argument;
  void* data;
};

static Request request;
static Buffer buffers[32];
static unsigned received;

static void receive(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) _Exit(0);
}

template <class T>
static T next_argument() {
  auto& [argument, data] = buffers[received++];
  receive(&argument, sizeof argument);
  receive(data = malloc(argument.bytes), argument.bytes);
  if constexpr (std::is_pointer_v<T>) {
    typedef std::remove_pointer_t<T> Element;
    if (argument.kind == NULL_POINTER) return nullptr;
    if (argument.kind != (std::is_const_v<Element> ? READ : WRITE) || argument.element_bytes != sizeof(Element)) {
      fail("a tensor does not match its parameter");
    }
    return static_cast<T>(data);
  } else {
    static_assert(std::is_same_v<T, int> || std::is_same_v<T, float>);
    if (argument.kind != (std::is_same_v<T, int> ? INT : FLOAT)) fail("a scalar does not match its parameter");
    return *static_cast<T*>(data);
  }
}

template <class... Parameters>
static void launch(void (*kernel)(Parameters...), unsigned most_threads) {
  if (request.arguments != sizeof...(Parameters)) fail("the number of arguments is wrong");
  auto [x, y, z] = gridDim = request.grid;
  blockDim = {request.threads, 1, 1};
  bool is_valid = x && y && z && y < 65536 && z < 65536 && blockDim.x && blockDim.x <= most_threads;
  if (!is_valid || blockDim.x % emulation::LANES) fail("a GPU would refuse this grid or block");

  static void (*current)(Parameters...);
  static std::tuple<Parameters...> arguments;
  received = 0;
  current = kernel;
  arguments = std::tuple<Parameters...>{next_argument<Parameters>()...};
  emulation::kernel = [] { std::apply(current, arguments); };
  emulation::run_grid();

  for (unsigned index = 0; index < received; index++) {
    auto [argument, data] = buffers[index];
    if (argument.kind == WRITE) fwrite(data, 1, argument.bytes, stdout);
    free(data);
  }
  fflush(stdout);
}

}  // namespace launcher

int main() {
  for (;;) {
    launcher::receive(&launcher::request, sizeof launcher::request);
    unsigned number = 0;
#define LAUNCH_IF_REQUESTED(name, most_threads) \
  if (number++ == launcher::request.kernel) launcher::launch(name, most_threads);
    FOR_EACH_KERNEL(LAUNCH_IF_REQUESTED)
  }
}
